// Each start-up warning, with its remedy.

import { byId, element, setChildren } from "./dom.js";

function notice({ event, message, remedy }) {
  const made = element("div", { className: "notice" }, element("h2", {}, `Warning: ${event}`), element("p", {}, message));
  if (remedy) made.append(element("p", {}, element("b", {}, "What to do: "), remedy));
  return made;
}

export function showWarnings(warnings) {
  byId("warnings").hidden = warnings.length === 0;
  setChildren(byId("warnings"), warnings.map(notice));
}
