// Throughput and the queue over the last minute, and the counters since start-up.

import { byId, setChildren, setText, term } from "./dom.js";
import { number, percent, rate } from "./format.js";

const WINDOW_SECONDS = 60;
const SMOOTHING_SECONDS = 2.5;
const GAP_SECONDS = 10;

let samples = [];

function record({ totals, stats, model, replicas }) {
  const source = JSON.stringify([model, replicas]); // whose totals these are
  const time = performance.now() / 1000;
  const last = samples.at(-1);
  // No rate holds across a time unseen, from one source to another, or across a new server, whose totals start from zero.
  const fell = (name) => totals[name] < last.totals[name];
  const broken = last && (time - last.time > GAP_SECONDS || source !== last.source || Object.keys(totals).some(fell));
  samples = broken ? [] : samples.filter((sample) => time - sample.time <= WINDOW_SECONDS);
  const base = samples.find((sample) => time - sample.time <= SMOOTHING_SECONDS) ?? samples.at(-1);
  const perSecond = (name) => (base ? (totals[name] - base.totals[name]) / (time - base.time) : null);
  const [output, prompt] = [perSecond("completion_tokens"), stats.prompt_tokens_per_second];
  samples.push({ time, source, totals, output, prompt, queue: stats.running + stats.waiting });
}

function chart(series, unit) {
  const svg = byId(`${series}-chart`);
  const known = samples.filter((sample) => sample[series] !== null);
  const peak = Math.max(0, ...known.map((sample) => sample[series]));
  const { width, height } = svg.viewBox.baseVal;
  const x = (sample) => width * (1 - (samples.at(-1).time - sample.time) / WINDOW_SECONDS);
  const line = known.map((sample) => `${x(sample)},${height * (1 - sample[series] / (peak || 1))}`).join(" ");
  svg.querySelector("polyline").setAttribute("points", line);
  svg.querySelector("polygon").setAttribute("points", line && `${x(known[0])},${height} ${line} ${width},${height}`);
  const label = `The last minute, with a peak of ${number(peak)} ${unit}`;
  svg.ariaLabel = svg.parentElement.title = label;
}

export function showActivity(overview) {
  const { totals, stats, restarts } = overview;
  record(overview);
  for (const series of ["output", "prompt"]) {
    const value = samples.at(-1)[series];
    setText(byId(`${series}-rate`), value === null ? "–" : rate(value));
    chart(series, "tokens a second");
  }
  setText(byId("running"), number(stats.running));
  setText(byId("waiting"), number(stats.waiting));
  chart("queue", "running or waiting");
  setChildren(byId("counters"), [
    term("Requests", number(totals.requests)),
    term("Prefix hits", percent(totals.cached_tokens, totals.prompt_tokens)),
    term("Drafts accepted", percent(stats.accepted_draft_tokens, stats.draft_tokens)),
    term("Preemptions", number(stats.preemptions)),
    term("Worker restarts", number(restarts)),
  ]);
}
