// Each start-up warning, with its remedy.

import { byId, element, setChildren, setText } from "./dom.js";
import { counted } from "./format.js";

// A flag that is broken across lines is easily mistyped.
const withFlags = (text) => text.split(/(--[a-z-]+)/).map((part, index) => (index % 2 ? element("code", {}, part) : part));

function notice({ title, message, remedy }) {
  const made = element("div", { className: "notice" }, element("h2", {}, title), element("p", {}, ...withFlags(message)));
  if (remedy) made.append(element("p", {}, element("b", {}, "What to do: "), ...withFlags(remedy)));
  return made;
}

export function showWarnings(warnings) {
  byId("warnings").hidden = warnings.length === 0;
  byId("warning-count").hidden = warnings.length === 0;
  setText(byId("warning-count"), counted(warnings.length, "warning"));
  setChildren(byId("warnings"), warnings.map(notice));
}
