// The API key: where it is kept, and the form that asks for it.

import { byId } from "./dom.js";

// One origin may hold several servers, each under its own prefix.
const SLOT = `octavo.key:${location.pathname}`;

let key = "";
let asking = null;
try {
  key = sessionStorage.getItem(SLOT) ?? "";
} catch {
  // Storage is blocked, so a key lasts until the page is reloaded.
}

function keep(value) {
  key = value;
  try {
    if (value) sessionStorage.setItem(SLOT, value);
    else sessionStorage.removeItem(SLOT);
  } catch {
    // As above.
  }
}

export const hasKey = () => key !== "";

export function authorization() {
  // A header holds bytes, and fetch refuses any character above 255.
  return key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

// Called after a refusal. Resolves once the reader has entered another key.
export function askForKey() {
  asking ??= new Promise((resolve) => {
    const [form, field] = [byId("key-form"), byId("key")];
    byId("key-error").textContent = key ? "The server did not accept that key." : "";
    field.ariaInvalid = String(hasKey());
    keep("");
    form.hidden = false;
    field.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      keep(field.value.trim());
      form.reset();
      asking = null;
      resolve();
    };
  });
  return asking;
}

byId("forget-key").addEventListener("click", () => {
  keep("");
  location.reload(); // which drops the conversation too
});
