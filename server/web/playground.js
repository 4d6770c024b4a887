// The playground's controls, and the requests that they make.

import { ServerError, stream } from "./api.js";
import { byId } from "./dom.js";
import { clearTranscript, Reply, showPrompt } from "./transcript.js";

const [form, prompt, send, stop] = ["composer", "prompt", "send", "stop"].map(byId);
const IME_KEY_CODE = 229;

let chat = true;
let history = [];
let running = null;

export function setUpPlayground(overview) {
  chat = overview.chat;
  byId("system-field").hidden = !chat;
  prompt.placeholder = chat ? "Write a message" : "Write the start of a text";
  byId("transcript").dataset.empty = chat
    ? "Send a message, and watch its blocks fill the cache."
    : "This model has no chat template, so it continues each text that you send.";
  if (!overview.generates) byId("transcript").dataset.empty = "This model only embeds or reranks, so it cannot chat.";
}

function requestFor(text) {
  const body = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  for (const [field, id] of [["temperature", "temperature"], ["max_tokens", "max-tokens"]]) {
    if (byId(id).value !== "") body[field] = byId(id).valueAsNumber;
  }
  if (!chat) return ["v1/completions", { ...body, prompt: text }];
  const system = byId("system").value.trim() ? [{ role: "system", content: byId("system").value }] : [];
  return ["v1/chat/completions", { ...body, messages: [...system, ...history, { role: "user", content: text }] }];
}

function setRunning(controller) {
  const focused = [send, stop].includes(document.activeElement);
  running = controller;
  send.hidden = Boolean(running);
  stop.hidden = !running;
  if (focused) prompt.focus(); // a hidden button would drop the focus
}

async function ask(text) {
  const conversation = history; // Clear replaces `history`, and this turn must not join the new one
  setRunning(new AbortController());
  showPrompt(text);
  const reply = new Reply();
  try {
    let finish = null;
    for await (const { choices: [choice], usage } of stream(...requestFor(text), running.signal)) {
      reply.add(choice?.delta?.content ?? choice?.text ?? "", choice?.delta?.reasoning ?? "", usage);
      finish = choice?.finish_reason ?? finish;
    }
    reply.end(finish === "length" ? "reached the token limit" : "");
  } catch (error) {
    if (running.signal.aborted) {
      reply.end("stopped");
    } else {
      reply.end("", error instanceof ServerError ? error.message : "The connection to the server failed.");
      if (!reply.text) prompt.value ||= text; // ready to be changed or sent again
    }
  }
  // Many templates insist that the roles alternate, so a message that got no answer is left out.
  if (reply.text) conversation.push({ role: "user", content: text }, { role: "assistant", content: reply.text });
  setRunning(null);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = prompt.value;
  if (running || !text.trim()) return;
  prompt.value = "";
  ask(text);
});

// The browser can point at a bad value only where it shows.
form.addEventListener("invalid", () => (byId("options").open = true), { capture: true });

prompt.addEventListener("keydown", (event) => {
  // Safari ends a composition before the Enter that confirms it, and leaves only the key code to tell by.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === IME_KEY_CODE) return;
  event.preventDefault();
  form.requestSubmit();
});

stop.addEventListener("click", () => running?.abort());

byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  clearTranscript();
  prompt.focus();
});
