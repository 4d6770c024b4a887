// Shows a growing text as Markdown. The server parses it, and until that answers the newest part stays plain.

import { postJson } from "./api.js";
import { copyButton } from "./copy.js";
import { element } from "./dom.js";

const PAUSE_MS = 200;
const CHARACTERS_PER_MS = 20;
const PARSE_SECONDS = 10;
const CONTAINERS = "p, ul, ol, li, blockquote, .code, pre, code:only-child, h1, h2, h3, h4, h5, h6";

function built(node) {
  if (typeof node === "string") return node;
  const [tag, properties, children] = node;
  const made = element(tag, properties, ...children.map(built));
  if (tag === "a") Object.assign(made, { target: "_blank", rel: "noopener noreferrer" });
  if (tag === "pre") return element("div", { className: "code" }, copyButton(() => made.textContent), made);
  return tag === "table" ? element("div", { className: "table" }, made) : made;
}

export class Markdown {
  element = element("div", { className: "text", dir: "auto" });
  #text = "";
  #shown = []; // the JSON of each block
  #tail = new Text(); // what has not been parsed
  #parsing = false;
  #wanted;
  #around;

  // `around` wraps each change to the page.
  constructor(wanted, around) {
    this.#wanted = wanted;
    this.#around = around;
    this.element.append(this.#tail);
  }

  append(text) {
    this.#text += text;
    this.#tail.appendData(text);
    if (text && this.#wanted && !this.#parsing) this.#catchUp();
  }

  async #catchUp() {
    this.#parsing = true;
    while (this.#tail.length) {
      const text = this.#text;
      const blocks = await postJson("v1/overview/markdown", { text }, PARSE_SECONDS).catch(() => null);
      this.#wanted = Boolean(blocks);
      if (!blocks) break;
      this.#around(() => this.#show(blocks, text.length));
      // A long text is parsed less often, which leaves the server its time.
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS + text.length / CHARACTERS_PER_MS));
    }
    this.#parsing = false;
  }

  // Blocks that are as they were stay, and with them the reader's selection.
  #show(blocks, length) {
    const wanted = blocks.map((block) => JSON.stringify(block));
    let same = 0;
    while (same < wanted.length && wanted[same] === this.#shown[same]) same++;
    this.#tail.remove();
    while (this.element.childNodes.length > same) this.element.lastChild.remove();
    this.element.append(...blocks.slice(same).map(built));
    this.#shown = wanted;
    let last = this.element;
    while (last.lastChild?.matches?.(CONTAINERS)) last = last.lastChild;
    this.#tail.data = this.#text.slice(length);
    last.append(this.#tail);
  }
}
