// Polls the server while the tab is visible, and hands what it says to each view.

import { showActivity } from "./activity.js";
import { ConnectionError, ServerError } from "./api.js";
import { byId, setText } from "./dom.js";
import { askForKey, hasKey } from "./key.js";
import { showMemory } from "./memory.js";
import { chooseModel, chosenModel } from "./options.js";
import { fetchBlocks, fetchOverview, isCurrent } from "./overview.js";
import { noteOutage, setUpPlayground } from "./playground.js";
import { showPool, showPoolIsStale } from "./pool.js";
import { showWarnings } from "./warnings.js";

const POLL_MS = 1000;
const RETRY_MS = 2000;
// By the state of one of several models. One that is loaded is as healthy as its worker.
const STATES = {
  unloaded: { text: "Not loaded", tone: "" },
  unloading: { text: "Not loaded", tone: "" },
  waiting: { text: "Waiting to load", tone: "warn" },
  loading: { text: "Loading", tone: "warn" },
  failed: { text: "Failed", tone: "bad" },
};

const main = document.querySelector("main");
let mapping = false;
let wake = null;

// A choice of another model cuts it short.
function sleep(ms) {
  return new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, ms);
  });
}

byId("model-choice").addEventListener("change", () => {
  showPoolIsStale();
  wake?.();
});

async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

function showHealth(text, tone, problem = "") {
  setText(byId("health"), text);
  byId("health").dataset.tone = tone;
  setText(byId("unreachable"), problem);
  byId("unreachable").hidden = !problem;
  byId("dashboard").classList.toggle("stale", Boolean(problem));
}

function show(overview) {
  main.hidden = false;
  byId("key-form").hidden = true;
  byId("forget-key").hidden = !hasKey();
  document.title = `${overview.model} · Octavo`;
  setText(byId("model"), overview.model);
  if (overview.state in STATES) showHealth(STATES[overview.state].text, STATES[overview.state].tone);
  else if (overview.healthy) showHealth("Healthy", "good");
  else showHealth("Restarting or stopping", "warn");
  showWarnings(overview.warnings);
  showActivity(overview);
  // A model whose files cannot be read has no plan.
  byId("pool").hidden = byId("memory").hidden = !overview.memory;
  if (overview.memory) showMemory(overview);
  setUpPlayground(overview);
}

// The map waits for a step, so nothing else waits for the map.
async function refreshMap(overview) {
  if (!overview.healthy) return showPoolIsStale();
  if (mapping) return;
  mapping = true;
  const reply = await fetchBlocks(overview).catch(() => null);
  mapping = false;
  if (reply && isCurrent(overview)) showPool(overview.cache, reply.runs);
  else showPoolIsStale();
}

async function recover(error) {
  if (error.status === 401) {
    main.hidden = byId("forget-key").hidden = true;
    showHealth("Key needed", "warn");
    return askForKey();
  }
  if (error.code === "model_not_found" && chosenModel()) return chooseModel("");
  byId("forget-key").hidden = !hasKey(); // a proxy may refuse a key in its own way
  noteOutage();
  const cause = error instanceof ServerError || error instanceof ConnectionError ? error.message : "The server is not answering.";
  showHealth("Unreachable", "bad", `${cause} ${main.hidden ? "" : "The figures below are out of date. "}Trying again…`);
  return sleep(RETRY_MS);
}

for (;;) {
  await untilVisible();
  const overview = await fetchOverview().catch(recover);
  if (overview) {
    show(overview);
    refreshMap(overview);
    await sleep(POLL_MS);
  }
}
