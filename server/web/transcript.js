// The conversation as it is shown.

import { thumbnail } from "./attachments.js";
import { copyButton } from "./copy.js";
import { byId, element } from "./dom.js";
import { counted, number, rate } from "./format.js";
import { Markdown } from "./markdown.js";

const transcript = byId("transcript");
const NEAR_END_PX = 40;
export const CUT_BY_RELOAD = "cut off by a reload";

const listed = (...notes) => notes.filter(Boolean).join(" · ");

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

// A message and its reply.
export class Turn {
  text = "";
  #reasoning = new Text();
  #summary = element("summary", {}, "Thinking…");
  #thoughts = element("details", { hidden: true }, this.#summary, element("p", { className: "reasoning", dir: "auto" }, this.#reasoning));
  #figures = element("p", { className: "figures muted" });
  #foot = element("div", { className: "foot" }, this.#figures);
  #started = performance.now();
  #first = null;
  #latest = null;
  #usage = null;
  #alert = element("p", { className: "error", role: "alert" });
  #body;
  #articles;

  // `lost` counts the images that a reload could not keep.
  constructor({ prompt, images, lost, markdown }) {
    this.message = { prompt, images, lost, markdown };
    this.#body = new Markdown(markdown, following);
    const asked = [...images.map(thumbnail), element("p", { className: "text", dir: "auto" }, prompt)];
    if (lost) asked.push(element("p", { className: "muted" }, `${counted(lost, "image")} did not fit in the tab’s storage, so the model no longer sees that.`));
    // While it is busy, a screen reader holds the reply back and does not read out each token.
    const busy = { className: "turn model", ariaLabel: "Model", ariaBusy: "true" };
    this.#articles = [
      element("article", { className: "turn user", ariaLabel: "You" }, ...asked),
      element("article", busy, this.#thoughts, this.#body.element, this.#foot),
    ];
    transcript.append(...this.#articles);
    transcript.scrollTop = transcript.scrollHeight;
  }

  static restored({ text, reasoning, figures, error, ...message }) {
    const turn = new Turn(message);
    turn.add(text, reasoning);
    turn.end(figures, error);
    return turn;
  }

  get answered() {
    return Boolean(this.text || this.#reasoning.length);
  }

  get totalTokens() {
    return this.#usage?.total_tokens ?? 0;
  }

  toJSON() {
    const cut = this.#articles[1].ariaBusy === "true" ? CUT_BY_RELOAD : "";
    const reply = { text: this.text, reasoning: this.#reasoning.data, error: this.#alert.textContent };
    return { ...this.message, ...reply, figures: listed(this.#figures.textContent, cut) };
  }

  add(text, reasoning, usage) {
    this.text += text;
    this.#usage = usage ?? this.#usage;
    if (usage && usage.completion_tokens > (this.#latest?.tokens ?? 0)) {
      this.#latest = { time: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#latest;
    }
    following(() => {
      this.#body.append(text);
      this.#reasoning.appendData(reasoning);
      this.#thoughts.hidden = this.#reasoning.length === 0;
      if (text) this.#summary.textContent = "Thinking";
      this.#figures.textContent = listed(...this.#describe());
    });
  }

  end(note, error) {
    this.#body.flush();
    following(() => {
      this.#summary.textContent = "Thinking";
      this.#figures.textContent = listed(...this.#describe(), note);
      if (this.text) this.#foot.append(copyButton(() => this.text));
      this.#alert.textContent = error ?? "";
      if (error) this.#articles[1].append(this.#alert);
      this.#articles[1].ariaBusy = "false";
    });
  }

  // The server is back, so its error goes. That the reply is incomplete stays true.
  withdrawError() {
    this.#alert.textContent = "";
    this.#alert.remove();
    this.#figures.textContent = listed(this.#figures.textContent, "cut off by a lost connection");
  }

  remove() {
    for (const article of this.#articles) article.remove();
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
