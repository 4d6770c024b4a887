// What this tab remembers across a reload. Nothing outlasts the tab.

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
  try {
    sessionStorage.removeItem(slot(name));
    if (text) sessionStorage.setItem(slot(name), text);
    return true;
  } catch {
    return false;
  }
}

export function recallJson(name, otherwise) {
  try {
    return JSON.parse(recall(name));
  } catch {
    return otherwise;
  }
}
