// Each start-up warning, with its remedy.

import { byId, element, setChildren } from "./dom.js";

// A flag that is broken across lines is easily mistyped.
const withFlags = (text) => text.split(/(--[a-z-]+)/).map((part, index) => (index % 2 ? element("code", {}, part) : part));

function notice({ event, message, remedy }) {
  const made = element("div", { className: "notice" }, element("h2", {}, `Warning: ${event}`), element("p", {}, message));
  if (remedy) made.append(element("p", {}, element("b", {}, "What to do: "), ...withFlags(remedy)));
  return made;
}

export function showWarnings(warnings) {
  byId("warnings").hidden = warnings.length === 0;
  setChildren(byId("warnings"), warnings.map(notice));
}
