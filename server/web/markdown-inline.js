// Parses the Markdown within a paragraph, a heading or a cell: code, emphasis, links and line breaks.
//
// One pass from left to right. A mark that may open something is kept as text and noted on a stack. The mark that closes
// it wraps all that came between, so no text is read twice, and a mark that is never closed stays as it was written.

export const MOST_DEPTH = 20;

// A node is a string, or an element that is yet to be built.
export const node = (tag, children = [], properties = {}) => ({ tag, properties, children });

export const isSafeAddress = (address) => /^(https?:\/\/|mailto:)/i.test(address);
export const referenceName = (label) => label.trim().replace(/\s+/g, " ").toLowerCase();

const MOST_LABEL = 100;
// A Python name such as self.__dict__, __init__.py or __call__(), whose underscores are no marks.
const DUNDER = /(?<=\.)__[a-z]\w{0,60}|__[a-z]\w{0,60}(?=\(|\.\w)/;
const SIGN = /\\[!-/:-@[-`{-~\n]|`+|\*+|_+|~+|!?\[|[\]<\n]/;
const MARK = new RegExp(`(?<name>${DUNDER.source})|${SIGN.source}`, "g");
const ESCAPED = /\\([!-/:-@[-`{-~])/g;
// What follows a link's text. Each part ends at the next character of the kind that began it, which bounds the search.
const DESTINATION = /\(\s*(?:<([^<>\n]+)>|((?:[^\s()]|\([^\s()]*\)){1,4096}))(?:\s+(?:"[^"]*"|'[^']*'|\([^()]*\)))?\s*\)/y;
const LABEL = /\[([^[\]]*)\]/y;
const AUTOLINK = /([^\s<>]+)>/y;
const EMAIL = /^[\w.+-]+@[\w.-]+$/;

const SPACE = /\s/;
const PUNCTUATION = /[\p{P}\p{S}]/u;
const LETTER_OR_DIGIT = /[\p{L}\p{N}]/u;
// What a formula is written in. Chinese and Japanese have no spaces, so their emphasis always touches a letter.
const OPERAND = /[\p{Script=Latin}\p{Script=Greek}\p{N}]/u;

// `references` has the address of each `[name]: address` line.
export const parseInline = (text, references) => new InlineParser(text, references).parse();

class InlineParser {
  #text;
  #references;
  #position = 0;
  #nodes = [];
  #openers = { "*": [], _: [], "~": [], "[": [] }; // each has the `index` of its mark in #nodes
  #depths = new Map(); // of each element that wraps others
  #backticks = new Map(); // where the runs of each length start, the last one first

  constructor(text, references) {
    this.#text = text;
    this.#references = references;
    for (const run of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backticks.has(run[0].length)) this.#backticks.set(run[0].length, []);
      this.#backticks.get(run[0].length).push(run.index);
    }
  }

  parse() {
    for (let found = this.#match(MARK); found; found = this.#match(MARK)) {
      const mark = found[0];
      this.#nodes.push(this.#text.slice(this.#position, found.index));
      this.#position = found.index + mark.length;
      if (found.groups.name) this.#nodes.push(mark);
      else if (mark.endsWith("\n")) this.#nodes.push(node("br"));
      else if (mark.startsWith("\\")) this.#nodes.push(mark[1]);
      else if (mark.startsWith("`")) this.#code(mark);
      else if (mark.endsWith("[")) this.#open("[", mark);
      else if (mark === "]") this.#link();
      else if (mark === "<") this.#autolink();
      else this.#emphasis(mark);
    }
    this.#nodes.push(this.#text.slice(this.#position));
    return joined(this.#nodes);
  }

  #match(pattern) {
    pattern.lastIndex = this.#position;
    return pattern.exec(this.#text);
  }

  #open(kind, mark) {
    this.#openers[kind].push({ index: this.#nodes.length, length: mark.length, end: this.#position });
    this.#nodes.push(mark);
  }

  // Puts all that follows an opening mark into the element that `make` gives.
  #wrap({ index }, make) {
    const children = joined(this.#nodes.splice(index + 1));
    const depth = 1 + children.reduce((most, child) => Math.max(most, this.#depths.get(child) ?? 0), 0);
    const wrapper = make(children);
    this.#depths.set(wrapper, depth);
    this.#nodes.push(wrapper);
    for (const openers of Object.values(this.#openers)) {
      if (depth === MOST_DEPTH) openers.length = 0;
      while (openers.at(-1)?.index > index) openers.pop();
    }
  }

  #code(mark) {
    const starts = this.#backticks.get(mark.length) ?? [];
    while (starts.at(-1) < this.#position) starts.pop();
    if (starts.length === 0) {
      this.#nodes.push(mark);
      return;
    }
    const code = this.#text.slice(this.#position, starts.at(-1)).replaceAll("\n", " ");
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim() !== "";
    this.#nodes.push(node("code", [padded ? code.slice(1, -1) : code]));
    this.#position = starts.at(-1) + mark.length;
  }

  #emphasis(mark) {
    const kind = mark[0];
    const before = this.#text[this.#position - mark.length - 1] ?? " ";
    const after = this.#text[this.#position] ?? " ";
    const { opens, closes } = rolesOf(mark, before, after);
    const openers = this.#openers[kind];
    // CommonMark's rule of three: in `*a**b**c*`, the first pair opens, though it could also close.
    const opensInstead = opens && openers.at(-1)?.length + mark.length === 3;
    let left = mark;
    while (closes && !opensInstead && left && openers.length > 0) {
      const opener = openers.at(-1);
      const opening = this.#nodes[opener.index];
      const used = Math.min(2, opening.length, left.length);
      const tag = kind === "~" ? "s" : used === 2 ? "strong" : "em";
      this.#nodes[opener.index] = opening.slice(used);
      left = left.slice(used);
      if (opening.length === used) openers.pop();
      this.#wrap(opener, (children) => node(tag, children));
    }
    if (opens && left) this.#open(kind, left);
    else this.#nodes.push(left);
  }

  // An image becomes a link, so that nothing loads until the reader asks for it. Without a safe address, all stays text.
  #link() {
    const opener = this.#openers["["].pop();
    const target = opener && (this.#destination() ?? this.#reference(opener));
    if (!target || !isSafeAddress(target.href)) {
      this.#nodes.push("]");
      return;
    }
    const { href, length } = target;
    this.#position += length;
    this.#nodes[opener.index] = "";
    this.#wrap(opener, (children) => node("a", children.length > 0 ? withoutLinks(children) : [href], { href }));
  }

  #destination() {
    const found = this.#match(DESTINATION);
    return found && { href: (found[1] ?? found[2]).replace(ESCAPED, "$1"), length: found[0].length };
  }

  // `[text][name]`, `[name][]` or `[name]`.
  #reference(opener) {
    const found = this.#match(LABEL);
    const label = found?.[1] || this.#text.slice(opener.end, this.#position - 1);
    const href = label.length <= MOST_LABEL && this.#references.get(referenceName(label));
    return href ? { href, length: found?.[0].length ?? 0 } : null;
  }

  #autolink() {
    const address = this.#match(AUTOLINK)?.[1] ?? "";
    const href = EMAIL.test(address) ? `mailto:${address}` : address;
    if (!isSafeAddress(href)) {
      this.#nodes.push("<");
      return;
    }
    this.#nodes.push(node("a", [address], { href }));
    this.#position += address.length + 1;
  }
}

// Whether a run of stars, underscores or tildes may open emphasis, and whether it may close it. This is stricter than
// CommonMark, since a star that is lost from a formula changes its meaning, and one that is left over does no harm.
function rolesOf(mark, before, after) {
  const opens = !SPACE.test(after) && !(PUNCTUATION.test(after) && OPERAND.test(before));
  const closes = !SPACE.test(before) && !(PUNCTUATION.test(before) && OPERAND.test(after));
  if (mark[0] === "~") return mark.length === 2 ? { opens, closes } : { opens: false, closes: false };
  if (mark[0] === "_") return { opens: opens && !LETTER_OR_DIGIT.test(before), closes: closes && !LETTER_OR_DIGIT.test(after) };
  const isOperator = (OPERAND.test(before) || ")]".includes(before)) && (OPERAND.test(after) || "([".includes(after));
  if (!isOperator) return { opens, closes };
  // A pair before a letter may still end the bold start of a word, as in **A**pple.
  return { opens: false, closes: closes && mark.length > 1 && !/\d/.test(after) };
}

// Makes one string of each run of strings.
function joined(nodes) {
  const result = [];
  for (const each of nodes) {
    if (typeof each === "string" && typeof result.at(-1) === "string") result[result.length - 1] += each;
    else if (each !== "") result.push(each);
  }
  return result;
}

function withoutLinks(nodes) {
  return nodes.flatMap((each) => {
    if (typeof each === "string") return [each];
    return each.tag === "a" ? each.children : [node(each.tag, withoutLinks(each.children))];
  });
}
