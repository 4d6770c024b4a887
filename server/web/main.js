// Polls the server while the tab is visible, and hands what it says to each view.

import { showActivity } from "./activity.js";
import { getJson, ServerError } from "./api.js";
import { byId, setText } from "./dom.js";
import { askForKey, hasKey } from "./key.js";
import { showMemory } from "./memory.js";
import { chooseModel, chosenModel } from "./options.js";
import { setUpPlayground } from "./playground.js";
import { showPool, showPoolIsStale } from "./pool.js";
import { showWarnings } from "./warnings.js";

const POLL_MS = 1000;
const RETRY_MS = 2000;
const OVERVIEW_SECONDS = 8;
const BLOCKS_SECONDS = 30;

const main = document.querySelector("main");
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const ofModel = (path) => (chosenModel() ? `${path}?${new URLSearchParams({ model: chosenModel() })}` : path);
let mapping = false;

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
  if (overview.healthy) showHealth("Healthy", "good");
  else showHealth("Restarting or stopping", "warn");
  showWarnings(overview.warnings);
  showActivity(overview);
  showMemory(overview);
  setUpPlayground(overview);
}

// The map waits for a step, so nothing else waits for the map.
async function refreshMap({ cache, healthy }) {
  if (!healthy) return showPoolIsStale();
  if (mapping) return;
  mapping = true;
  const reply = await getJson(ofModel("v1/overview/blocks"), BLOCKS_SECONDS).catch(() => null);
  mapping = false;
  if (reply) showPool(cache, reply.runs);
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
  const cause = error instanceof ServerError ? error.message : "The server is not answering.";
  showHealth("Unreachable", "bad", `${cause} ${main.hidden ? "" : "The figures below are out of date. "}Trying again…`);
  return sleep(RETRY_MS);
}

for (;;) {
  await untilVisible();
  const overview = await getJson(ofModel("v1/overview"), OVERVIEW_SECONDS).catch(recover);
  if (overview) {
    show(overview);
    refreshMap(overview);
    await sleep(POLL_MS);
  }
}
