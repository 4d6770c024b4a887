// The API key: where it is kept, and the form that asks for it.

import { byId } from "./dom.js";
import { forgetAll, recall, remember } from "./storage.js";

// No server has any other key. fetch or the server would refuse the whole request, and so never say that it is wrong.
const POSSIBLE = /^[!-~]{1,4096}$/;

let key = recall("key");
let asking = null;

function keep(value) {
  key = value;
  remember("key", value);
}

export const hasKey = () => key !== "";
export const authorization = () => (POSSIBLE.test(key) ? { authorization: `Bearer ${key}` } : {});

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

// Nothing that was written or chosen with this key is left for the next.
byId("forget-key").addEventListener("click", () => {
  forgetAll();
  byId("composer").reset(); // some browsers carry a form's fields across a reload
  location.reload();
});
