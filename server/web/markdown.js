// Shows a growing text as Markdown. Elements are built from the parser's tree, so no text is ever read as markup.

import { copyButton } from "./copy.js";
import { element } from "./dom.js";
import { parseMarkdown } from "./markdown-blocks.js";

const LEAST_PAUSE_MS = 50;
const PAUSE_PER_COST = 10; // so that a long text leaves the page most of its time

export class Markdown {
  element = element("div", { className: "text", dir: "auto" });
  #text = "";
  #shown = []; // the tree that the element shows
  #pause = 0;
  #timer = null;
  #parse;
  #around;

  // Unless Markdown is `wanted`, the text is shown as it is. `around` wraps each change to the page.
  constructor(wanted, around) {
    this.#parse = wanted ? parseMarkdown : (text) => [text];
    this.#around = around;
  }

  append(text) {
    this.#text += text;
    if (text) this.#timer ??= setTimeout(() => this.flush(), this.#pause);
  }

  // Shows all that has been appended, at once.
  flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const started = performance.now();
    const nodes = this.#parse(this.#text);
    this.#around(() => update(this.element, this.#shown, nodes));
    this.#shown = nodes;
    this.#pause = Math.max(LEAST_PAUSE_MS, PAUSE_PER_COST * (performance.now() - started));
  }
}

const isText = (node) => typeof node === "string";
const isFramed = ({ tag }) => tag === "pre" || tag === "table";
const isSameElement = (old, node) => old.tag === node.tag && JSON.stringify(old.properties) === JSON.stringify(node.properties);

function built(node) {
  if (isText(node)) return node;
  const made = element(node.tag, node.properties);
  update(made, [], node.children);
  if (node.tag === "a") Object.assign(made, { target: "_blank", rel: "noopener noreferrer" });
  if (node.tag === "pre") return element("div", { className: "code" }, copyButton(() => made.textContent), made);
  return node.tag === "table" ? element("div", { className: "table" }, made) : made;
}

// Changes the children of `parent`, which show `before`, to show `nodes`. What can stay does, and so a selection stays.
function update(parent, before, nodes) {
  const children = [...parent.childNodes];
  for (const child of children.slice(nodes.length)) child.remove();
  nodes.forEach((node, index) => {
    const old = before[index];
    const child = children[index];
    if (old === node) return;
    if (!child) parent.append(built(node));
    else if (isText(old) && isText(node) && node.startsWith(old)) child.appendData(node.slice(old.length));
    else if (isText(node) || !isSameElement(old, node)) child.replaceWith(built(node));
    else update(isFramed(node) ? child.lastChild : child, old.children, node.children);
  });
}
