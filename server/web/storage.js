// What this tab remembers across a reload. Nothing outlasts the tab.

const NAMES = ["key", "model", "options", "chat"];

let closed = false; // once all is forgotten, since the page saves its chat once more as it goes

// One origin may hold several servers, each under its own prefix.
const slot = (name) => `octavo.${name}:${location.pathname}`;

export function recall(name) {
  try {
    return sessionStorage.getItem(slot(name)) ?? "";
  } catch {
    return ""; // storage is blocked
  }
}

// Whether it was kept: storage may be blocked, or full.
export function remember(name, text) {
  if (closed) return false;
  try {
    sessionStorage.removeItem(slot(name));
    if (text) sessionStorage.setItem(slot(name), text);
    return true;
  } catch {
    return false;
  }
}

export function forgetAll() {
  try {
    for (const name of NAMES) sessionStorage.removeItem(slot(name));
  } catch {
    // Storage is blocked, so it holds nothing.
  }
  closed = true;
}

export function recallJson(name, otherwise) {
  try {
    return JSON.parse(recall(name));
  } catch {
    return otherwise;
  }
}
