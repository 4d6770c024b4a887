// Where the memory goes.

import { byId, coloured, fillBar, setChildren, setText, term } from "./dom.js";
import { counted, size } from "./format.js";

const PART_COLOURS = ["#8a6fd6", "#d6679b", "#8492a6", "#b39a3d", "#4aa9c9", "#a9765a"];

function describeBudget({ directive, budget_bytes: bytes, blocks }) {
  if (bytes === null) return "The cache has no budget: it grows while memory is free.";
  const budget = `The cache’s budget is ${size(bytes)} (${directive === "auto" ? "auto" : "as set"})`;
  return blocks === null ? `${budget}, which is zero blocks, so it grows while memory is free.` : `${budget}.`;
}

export function showMemory({ memory, cache, stats, max_model_len: context }) {
  const parts = Object.entries(memory.parts).map(([name, bytes], index) => ({
    name: name[0].toUpperCase() + name.slice(1),
    size: bytes,
    colour: PART_COLOURS[index % PART_COLOURS.length],
  }));
  const blocks = cache.blocks ?? stats.slabs * cache.slab_blocks;
  parts.push(
    { name: "Attention reserve", size: cache.reserve_bytes, colour: "var(--text)" },
    { name: cache.blocks ? "KV blocks" : "KV blocks so far", size: blocks * cache.block_bytes, colour: "var(--used)" },
  );
  const spare = memory.available_bytes - parts.reduce((sum, part) => sum + part.size, 0);
  const rest = { name: spare < 0 ? "Over what is available" : "Spare", size: Math.abs(spare) };
  rest.colour = spare < 0 ? "var(--bad)" : "var(--uncommitted)";

  setText(byId("memory-available"), `${size(memory.available_bytes)} available at start-up`);
  fillBar(byId("memory-bar"), spare < 0 ? parts : [...parts, rest]);
  setChildren(byId("memory-parts"), [...parts, rest].map((part) => coloured(term(part.name, size(part.size)), part.colour)));
  setText(byId("memory-note"), `${describeBudget(cache)} The context is ${counted(context, "token")}.`);
}
