// The conversation as it is shown.

import { byId, element } from "./dom.js";
import { counted, number, rate } from "./format.js";

const transcript = byId("transcript");
const NEAR_END_PX = 40;

// Keeps the end in view, unless the reader has scrolled back.
function following(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < NEAR_END_PX;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

// The same when the transcript shrinks, as it does when the options or a phone's keyboard open.
let height = 0;
new ResizeObserver(() => {
  if (transcript.scrollHeight - transcript.scrollTop - height < NEAR_END_PX) transcript.scrollTop = transcript.scrollHeight;
  height = transcript.clientHeight;
}).observe(transcript);

export const clearTranscript = () => transcript.replaceChildren();

export function showPrompt(text) {
  const body = element("p", { className: "text", dir: "auto" }, text);
  transcript.append(element("article", { className: "turn user", ariaLabel: "You" }, body));
  transcript.scrollTop = transcript.scrollHeight;
}

export class Reply {
  #text = new Text();
  #reasoning = new Text();
  #thoughts = element(
    "details",
    { open: true, hidden: true },
    element("summary", {}, "Reasoning"),
    element("p", { className: "reasoning", dir: "auto" }, this.#reasoning),
  );
  #figures = element("p", { className: "figures muted" });
  // While it is busy, a screen reader holds the reply back and does not read out each token.
  #turn = element(
    "article",
    { className: "turn model", ariaLabel: "Model", ariaBusy: "true" },
    this.#thoughts,
    element("p", { className: "text", dir: "auto" }, this.#text),
    this.#figures,
  );
  #started = performance.now();
  #first = null;
  #latest = null;
  #usage = null;

  constructor() {
    following(() => transcript.append(this.#turn));
  }

  get text() {
    return this.#text.data;
  }

  add(text, reasoning, usage) {
    this.#usage = usage ?? this.#usage;
    if (usage && usage.completion_tokens > (this.#latest?.tokens ?? 0)) {
      this.#latest = { time: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#latest;
    }
    following(() => {
      this.#text.appendData(text);
      this.#reasoning.appendData(reasoning);
      this.#thoughts.hidden = this.#reasoning.length === 0;
      this.#figures.textContent = this.#describe().join(" · ");
    });
  }

  end(note, error) {
    following(() => {
      this.#figures.textContent = [...this.#describe(), note].filter(Boolean).join(" · ");
      if (error) this.#turn.append(element("p", { className: "error", role: "alert" }, error));
      this.#turn.ariaBusy = "false";
    });
  }

  #describe() {
    if (!this.#first) return [];
    const seconds = (this.#latest.time - this.#first.time) / 1000;
    const cached = this.#usage.prompt_tokens_details?.cached_tokens;
    return [
      counted(this.#latest.tokens, "token"),
      seconds > 0 && `${rate((this.#latest.tokens - this.#first.tokens) / seconds)} tokens/s`,
      `first in ${((this.#first.time - this.#started) / 1000).toFixed(2)} s`,
      cached && `${number(cached)} of ${counted(this.#usage.prompt_tokens, "prompt token")} cached`,
    ].filter(Boolean);
  }
}
