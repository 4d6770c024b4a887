// The pool's blocks: a bar for the whole, a map, and a legend with counts.

import { drawMap, drawSwatch, mostCells, STATES, toCells, UNCOMMITTED } from "./cells.js";
import { byId, element, fillBar, setText } from "./dom.js";
import { counted, number, size } from "./format.js";

const map = byId("block-map");
const legend = STATES.map(({ id, name, meaning }) => {
  const [swatch, count] = [element("canvas", { ariaHidden: "true" }), element("b", { id: `blocks-${id}` }, "–")];
  return { swatch, count, item: element("li", { title: meaning }, swatch, `${name} `, count) };
});
byId("legend").append(...legend.map(({ item }) => item));

let latest = null;

export function showPool(cache, runs) {
  const counts = STATES.map(() => 0);
  for (const [state, count] of runs) counts[state] += count;
  const committed = counts.reduce((sum, count) => sum + count);
  counts[UNCOMMITTED] = Math.max(0, (cache.blocks ?? 0) - committed);

  const block = `${counted(cache.block_tokens, "token")} and ${size(cache.block_bytes)} each`;
  const blocks = cache.blocks === null ? "Unbounded" : counted(cache.blocks, "block");
  const recurrent = cache.state_bytes && `a sequence’s state takes ${number(cache.state_bytes / cache.block_bytes)}`;
  setText(byId("pool-size"), [blocks, block, recurrent].filter(Boolean).join(" · "));
  legend.forEach(({ count }, state) => setText(count, number(counts[state])));
  legend[UNCOMMITTED].item.hidden = cache.blocks === null;
  const part = (state) => ({ name: STATES[state].name, size: counts[state], colour: `var(--${STATES[state].id})` });
  fillBar(byId("pool-bar"), [3, 2, 1, 0, UNCOMMITTED].map(part));

  latest = { runs, committed, uncommitted: counts[UNCOMMITTED] };
  map.classList.remove("stale");
  redraw();
}

export function showPoolIsStale() {
  map.classList.add("stale");
  redraw();
}

function redraw() {
  legend.forEach(({ swatch }, state) => drawSwatch(swatch, state));
  const notes = latest && map.clientWidth ? drawBlocks(latest, map.clientWidth) : [];
  if (map.classList.contains("stale")) notes.unshift("The map is out of date until the worker answers.");
  setText(byId("map-note"), notes.join(" "));
}

// Returns what the reader needs to know to read the map.
function drawBlocks({ runs, committed, uncommitted }, width) {
  // In a large pool, blocks that were never touched would crowd out the ones worth seeing.
  const whole = committed + uncommitted <= mostCells(width);
  const blocks = whole ? committed + uncommitted : committed;
  const blocksPerCell = Math.max(1, Math.ceil(blocks / mostCells(width)));
  drawMap(map, toCells(whole ? [...runs, [UNCOMMITTED, uncommitted]] : runs, blocks, blocksPerCell), width);
  if (committed === 0) return ["No blocks are committed yet. The first request commits a slab."];
  return [
    !whole && uncommitted > 0 && `The bar is the whole pool, and the map is its ${counted(committed, "committed block")}.`,
    blocksPerCell > 1 && `A cell is ${number(blocksPerCell)} blocks, and shows the busiest of them.`,
  ].filter(Boolean);
}

addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
redraw();
