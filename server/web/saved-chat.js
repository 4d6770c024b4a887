// Keeps the conversation and the draft across a reload, with as many of their images as the tab's storage holds.

import { recallJson, remember } from "./storage.js";

export const savedChat = () => recallJson("chat", null);
export const forgetChat = () => remember("chat", "");

// The largest images go first. A message that loses some counts them in `lost`.
export function saveChat(turns, draft) {
  const urls = [...new Set([...turns, draft].flatMap((message) => message.images))];
  urls.sort((one, other) => one.length - other.length);

  function saveWithSmallest(count) {
    const kept = new Set(urls.slice(0, count));
    const trimmed = (message) => {
      const images = message.images.filter((url) => kept.has(url));
      return { ...message, images, lost: (message.lost ?? 0) + message.images.length - images.length };
    };
    return remember("chat", JSON.stringify({ turns: turns.map(trimmed), draft: trimmed(draft) }));
  }

  if (saveWithSmallest(urls.length)) return;
  // A browser does not tell its quota, so the most that fit are found by halving.
  let fitting = 0;
  let tooMany = urls.length;
  while (tooMany - fitting > 1) {
    const count = Math.floor((fitting + tooMany) / 2);
    if (saveWithSmallest(count)) fitting = count;
    else tooMany = count;
  }
  saveWithSmallest(fitting);
}
