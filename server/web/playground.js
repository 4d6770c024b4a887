// The playground's controls, and the requests that they make.

import { ServerError, stream } from "./api.js";
import { attached, setAttached } from "./attachments.js";
import { byId } from "./dom.js";
import { number } from "./format.js";
import { requestOptions, showModels, systemPrompt } from "./options.js";
import { recallJson, remember } from "./storage.js";
import { clearTranscript, Turn } from "./transcript.js";

const [form, prompt, send, stop, problem] = ["composer", "prompt", "send", "stop", "problem"].map(byId);
const IME_KEY_CODE = 229;

let served = null; // the latest overview
let turns = []; // exactly those on the screen, and what the model gets
let running = null;

export function setUpPlayground(overview) {
  if (!served) restore(); // only now is the key known to be right
  served = overview;
  showModels(overview);
  byId("system-field").hidden = byId("effort-field").hidden = !overview.chat;
  byId("attach").hidden = !(overview.chat && overview.images);
  prompt.placeholder = overview.chat ? "Write a message" : "Write the start of a text";
  byId("transcript").dataset.empty = overview.chat
    ? "Send a message, and watch its blocks fill the cache."
    : "This model has no chat template, so it continues each text that you send.";
  if (!overview.generates) byId("transcript").dataset.empty = "This model only embeds or reranks, so it cannot chat.";
}

function restore() {
  const saved = recallJson("chat", null);
  if (!saved) return;
  turns = saved.turns.map(Turn.restored);
  prompt.value = saved.draft.prompt;
  setAttached(saved.draft.images);
  if (saved.draft.lost) problem.textContent = "The attached images did not fit in the tab’s storage. Attach them again.";
}

function save() {
  if (!served) return;
  const draft = draftWith(running && !turns.at(-1)?.answered ? turns.at(-1)?.message : null);
  const kept = turns.filter((turn) => turn.answered || !running || turn !== turns.at(-1)).map((turn) => turn.toJSON());
  if (remember("chat", JSON.stringify({ turns: kept, draft }))) return;
  const bare = (each) => ({ ...each, images: [], lost: (each.lost ?? 0) + each.images.length });
  remember("chat", JSON.stringify({ turns: kept.map(bare), draft: bare(draft) }));
}

// What is being written, after a message that got no answer.
const draftWith = (message) => ({
  prompt: [message?.prompt, prompt.value].filter(Boolean).join("\n\n"),
  images: [...(message?.images ?? []), ...attached()],
});

function messagesOf({ message: { prompt: text, images }, text: reply }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return [{ role: "user", content: images.length ? parts : text }, { role: "assistant", content: reply }];
}

function lastRequest() {
  const body = { ...requestOptions(), stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  if (!served.chat) return ["v1/completions", { ...body, prompt: turns.at(-1).message.prompt }];
  const system = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
  return ["v1/chat/completions", { ...body, messages: [...system, ...turns.flatMap(messagesOf).slice(0, -1)] }];
}

function setRunning(controller) {
  const focused = [send, stop].includes(document.activeElement);
  running = controller;
  send.hidden = Boolean(running);
  stop.hidden = !running;
  if (focused) prompt.focus(); // a hidden button would drop the focus
}

function explained(error) {
  if (!(error instanceof ServerError)) return "The connection to the server failed.";
  if (error.code !== "context_length_exceeded" || !served.chat || turns.length < 2) return error.message;
  return `With this message, the conversation is longer than the model’s context of ${number(served.max_model_len)} tokens. Press Clear to start a new one. Your message stays here.`;
}

async function ask(message) {
  const turn = new Turn({ ...message, markdown: served.chat });
  turns.push(turn);
  setRunning(new AbortController());
  let failure = "";
  try {
    let finish = null;
    for await (const { choices: [choice], usage } of stream(...lastRequest(), running.signal)) {
      turn.add(choice?.delta?.content ?? choice?.text ?? "", choice?.delta?.reasoning ?? "", usage);
      finish = choice?.finish_reason ?? finish;
    }
    const full = served.chat && turn.totalTokens >= served.max_model_len;
    turn.end(finish !== "length" ? "" : full ? "the context is full, so press Clear to go on" : "reached the token limit");
  } catch (error) {
    failure = running.signal.aborted ? "" : explained(error);
    turn.end(failure ? "" : "stopped", failure);
    if (!turn.answered && turns.includes(turn)) takeBack(turn, failure);
  }
  setRunning(null);
  save();
}

// Many templates insist that the roles alternate, so a message that got no answer returns to the input.
function takeBack(turn, failure) {
  const draft = draftWith(turn.message);
  turns.pop().remove();
  prompt.value = draft.prompt;
  setAttached(draft.images);
  problem.textContent = failure;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const message = draftWith(null);
  if (running || !(message.prompt.trim() || message.images.length)) return;
  prompt.value = problem.textContent = "";
  setAttached([]);
  ask(message);
});

// The browser can point at a bad value only where it shows.
form.addEventListener("invalid", () => (byId("options").open = true), { capture: true });

prompt.addEventListener("keydown", (event) => {
  // Safari ends a composition before the Enter that confirms it, and leaves only the key code to tell by.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === IME_KEY_CODE) return;
  event.preventDefault();
  form.requestSubmit();
});

// Each takes the other's place, so the second click of a double click would land on the other.
stop.addEventListener("click", (event) => event.detail < 2 && running?.abort());
send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());

byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  clearTranscript();
  problem.textContent = "";
  remember("chat", "");
  prompt.focus();
});

// A phone may discard a hidden tab without any further event.
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save);
