// Parses Markdown into a tree of nodes: paragraphs, headings, code, quotes, lists, tables and rules. HTML stays text.
//
// A quote or a list item takes its lines, strips its own marks from them, and parses them again. Nesting is bounded, and
// so are a table's columns, so that the time and the tree stay in proportion to the text, whatever a model writes.

import { isSafeAddress, MOST_DEPTH, node, parseInline, referenceName } from "./markdown-inline.js";

const MOST_COLUMNS = 64;
const CODE_INDENT = 4;
const TAB_WIDTH = 4;

const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const UNDERLINE = /^ {0,3}(=+|-+)[ \t]*$/;
const QUOTE = /^ {0,3}>[ \t]?/;
const ITEM = /^ {0,3}(?:([-+*])|(\d{1,9})([.)]))(?=[ \t]|$)/;
const DEFINITION = /^ {0,3}\[([^[\]]+)\]:[ \t]*<?([^\s<>]{1,2048})>?(?:[ \t]+["'(].*)?$/;
const COLUMN_RULE = /^:?-+:?$/;

export function parseMarkdown(text) {
  const whole = { references: new Map(), leaves: [] };
  const lines = text.split(/\r\n?|\n/);
  if (lines.at(-1) === "") lines.pop();
  const blocks = new BlockParser(lines, 0, whole).parse();
  // Only now, since a link may come before the line that gives its address.
  for (const { leaf, source } of whole.leaves) leaf.children = parseInline(source, whole.references);
  return blocks;
}

class BlockParser {
  #lines;
  #depth;
  #whole;
  #next = 0;

  constructor(lines, depth, whole) {
    this.#lines = lines;
    this.#depth = depth;
    this.#whole = whole;
  }

  parse() {
    const blocks = [];
    while (this.#line !== undefined) {
      if (isBlank(this.#line) || this.#noteDefinition()) this.#next++;
      else blocks.push(this.#block());
    }
    return blocks;
  }

  // The next line, which is undefined at the end.
  get #line() {
    return this.#lines[this.#next];
  }

  #take() {
    return this.#lines[this.#next++];
  }

  #takeWhile(belongs) {
    const taken = [];
    while (this.#line !== undefined && belongs(this.#line)) taken.push(this.#take());
    return taken;
  }

  #leaf(tag, source, properties) {
    const leaf = node(tag, [], properties);
    this.#whole.leaves.push({ leaf, source });
    return leaf;
  }

  #nested(lines) {
    return new BlockParser(lines, this.#depth + 1, this.#whole).parse();
  }

  #block() {
    const line = this.#line;
    if (indentOf(line) >= CODE_INDENT) return this.#indentedCode();
    if (FENCE.test(line)) return this.#fencedCode();
    if (HEADING.test(line)) return this.#heading();
    if (isRule(line)) return this.#rule();
    if (this.#depth < MOST_DEPTH && QUOTE.test(line)) return this.#quote();
    if (this.#depth < MOST_DEPTH && ITEM.test(line)) return this.#list();
    return this.#startsTable() ? this.#table() : this.#paragraph();
  }

  // Whether the line gives the address of a reference link, and so is not shown.
  #noteDefinition() {
    const [, label, address] = DEFINITION.exec(this.#line) ?? [];
    if (!label || !isSafeAddress(address)) return false;
    const name = referenceName(label);
    if (!this.#whole.references.has(name)) this.#whole.references.set(name, address);
    return true;
  }

  #indentedCode() {
    const lines = this.#takeWhile((line) => isBlank(line) || indentOf(line) >= CODE_INDENT);
    while (isBlank(lines.at(-1))) lines.pop();
    return codeBlock(lines, CODE_INDENT);
  }

  // A fence that is not closed yet runs to the end, as it does while a reply is written.
  #fencedCode() {
    const opening = this.#take();
    const fence = FENCE.exec(opening)[1];
    const closes = (line) => FENCE.exec(line)?.[1] === line.trim() && line.trim().startsWith(fence);
    const lines = this.#takeWhile((line) => !closes(line));
    this.#next++;
    return codeBlock(lines, indentOf(opening));
  }

  #heading() {
    const line = this.#take();
    const [mark, hashes] = HEADING.exec(line);
    const title = line.slice(mark.length).trim().replace(/(^|[ \t])#+$/, "");
    return this.#leaf(`h${hashes.length}`, title.trim());
  }

  #rule() {
    this.#next++;
    return node("hr");
  }

  #paragraph() {
    const first = this.#take();
    const rest = this.#takeWhile((line) => !endsParagraph(line) && !UNDERLINE.test(line) && !this.#startsTable());
    const source = [first, ...rest].map((line) => line.trim()).join("\n");
    if (!UNDERLINE.test(this.#line ?? "")) return this.#leaf("p", source);
    return this.#leaf(this.#take().includes("=") ? "h1" : "h2", source);
  }

  #quote() {
    const lines = [];
    while (this.#line !== undefined && (QUOTE.test(this.#line) || continuesText(lines.at(-1), this.#line))) {
      lines.push(this.#take().replace(QUOTE, ""));
    }
    return node("blockquote", this.#nested(lines));
  }

  #list() {
    const number = ITEM.exec(this.#line)[2];
    const bullet = bulletOf(this.#line);
    const items = [];
    while (bulletOf(this.#line ?? "") === bullet && !isRule(this.#line)) items.push(this.#item());
    if (number === undefined) return node("ul", items);
    return node("ol", items, Number(number) === 1 ? {} : { start: Number(number) });
  }

  // An item has the lines that are indented as far as its own text.
  #item() {
    const markWidth = ITEM.exec(this.#line)[0].length;
    const first = " ".repeat(markWidth) + this.#take().slice(markWidth);
    const startsWithText = !isBlank(first) && indentOf(first) - markWidth <= CODE_INDENT;
    const indent = startsWithText ? indentOf(first) : markWidth + 1;
    const lines = [dedented(first, indent)];
    for (let line = this.#line; line !== undefined; line = this.#line) {
      if (isBlank(line) || indentOf(line) >= indent) lines.push(dedented(this.#take(), indent));
      else if (continuesText(lines.at(-1), line)) lines.push(this.#take());
      else break;
    }
    return node("li", this.#nested(lines));
  }

  // Whether a row of headings comes next, and under it a rule for each column.
  #startsTable() {
    const under = this.#lines[this.#next + 1] ?? "";
    if (!this.#line.includes("|") || !/^[ \t:|-]+$/.test(under) || ITEM.test(under)) return false;
    const rules = cellsOf(under);
    const fits = rules.length <= MOST_COLUMNS && rules.length === cellsOf(this.#line).length;
    return fits && rules.every((rule) => COLUMN_RULE.test(rule));
  }

  #table() {
    const headings = this.#take();
    const columns = cellsOf(this.#take()).map(alignmentOf);
    const head = node("thead", [this.#row("th", headings, columns)]);
    const rows = this.#takeWhile((line) => !endsParagraph(line)).map((line) => this.#row("td", line, columns));
    return node("table", rows.length > 0 ? [head, node("tbody", rows)] : [head]);
  }

  // Cells beyond the last column join it, and a short row is filled with a single cell.
  #row(tag, line, columns) {
    const sources = cellsOf(line);
    if (sources.length > columns.length) sources.push(sources.splice(columns.length - 1).join(" | "));
    const cells = sources.map((source, column) => this.#leaf(tag, source, columns[column]));
    if (cells.length < columns.length) cells.push(node(tag, [], { colSpan: columns.length - cells.length }));
    return node("tr", cells);
  }
}

const isBlank = (line) => line.trim() === "";
const isRule = (line) => /^ {0,3}[-*_]/.test(line) && /^(---+|\*\*\*+|___+)$/.test(line.replace(/[ \t]/g, ""));
const isLeafMark = (line) => FENCE.test(line) || HEADING.test(line) || isRule(line);

// What the items of one list have in common: their bullet, or the sign after their numbers.
function bulletOf(line) {
  const item = ITEM.exec(line);
  return item && (item[1] ?? item[3]);
}

// Of numbered lists, only one that starts at 1 does, so that a line may begin with "1984. That year".
function endsParagraph(line) {
  const item = ITEM.exec(line);
  const startsList = item !== null && !isBlank(line.slice(item[0].length)) && Number(item[2] ?? 1) === 1;
  return isBlank(line) || isLeafMark(line) || QUOTE.test(line) || startsList;
}

// Whether a line goes on with the paragraph of a quote or an item, though it lacks the mark or the indent.
function continuesText(previous, line) {
  return !isBlank(previous) && !isLeafMark(previous) && !endsParagraph(line) && !ITEM.test(line);
}

const columnAfter = (column, space) => (space === "\t" ? column + TAB_WIDTH - (column % TAB_WIDTH) : column + 1);
const indentOf = (line) => [.../^[ \t]*/.exec(line)[0]].reduce(columnAfter, 0);

// Removes up to `indent` columns of white space. Tabs beyond those stay, since code may depend on them.
function dedented(line, indent) {
  let column = 0;
  let start = 0;
  while (column < indent && (line[start] === " " || line[start] === "\t")) column = columnAfter(column, line[start++]);
  return " ".repeat(Math.max(0, column - indent)) + line.slice(start);
}

function codeBlock(lines, indent) {
  const code = lines.map((line) => `${dedented(line, indent)}\n`).join("");
  return node("pre", [node("code", [code])]);
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.length > 1 && cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignmentOf(rule) {
  if (!rule.endsWith(":")) return rule.startsWith(":") ? { className: "left" } : {};
  return { className: rule.startsWith(":") ? "center" : "right" };
}
