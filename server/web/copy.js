// A button that puts a text on the clipboard.

import { element } from "./dom.js";

const SHOWN_MS = 1500;

// Not navigator.clipboard, which a page lacks when it comes over plain HTTP from another host.
function copy(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const done = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return done;
}

export function copyButton(text) {
  const button = element("button", { type: "button", className: "copy" }, "Copy");
  button.addEventListener("click", () => {
    button.textContent = copy(text()) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), SHOWN_MS);
  });
  return button;
}
