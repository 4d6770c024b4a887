// The playground's controls, and the requests that they make.

import { ConnectionError, ServerError, stream } from "./api.js";
import { attached, setAttached } from "./attachments.js";
import { byId, setText } from "./dom.js";
import { counted, number } from "./format.js";
import { requestOptions, showModels, systemPrompt } from "./options.js";
import { fetchOverview, isCurrent } from "./overview.js";
import { forgetChat, saveChat, savedChat } from "./saved-chat.js";
import { clearTranscript, CUT_BY_RELOAD, Turn } from "./transcript.js";

const [form, prompt, send, stop, problem] = ["composer", "prompt", "send", "stop", "problem"].map(byId);
const IME_KEY_CODE = 229;
const READING_MS = 5000; // for which a lost connection is shown, though no poll has missed the server

let served = null; // the latest overview
let turns = []; // exactly those on the screen, and what the model gets
let running = null;
let leaving = false; // the browser ends a reply's request as the page goes, which looks like a lost connection
let failures = []; // { turn, text, until }: each stays on the screen until that time, and then until the server answers

const readsImages = () => served.chat && served.images;

export function setUpPlayground(overview) {
  if (!served) restore(); // only now is the key known to be right
  served = overview;
  showModels(overview);
  byId("system-field").hidden = byId("effort-field").hidden = !overview.chat;
  byId("attach").hidden = !readsImages();
  prompt.placeholder = overview.chat ? "Write a message" : "Write the start of a text";
  byId("transcript").dataset.empty = overview.chat
    ? "Send a message, and watch its blocks fill the cache."
    : "This model has no chat template, so it continues each text that you send.";
  if (!overview.generates) byId("transcript").dataset.empty = "This model only embeds or reranks, so it cannot chat.";
  showModelNote();
  if (overview.healthy) withdrawOutages();
  else noteOutage();
}

// What the reader should know of the chosen model before sending to it.
function showModelNote() {
  const { model, state, failure } = served;
  const images = turns.flatMap((turn) => turn.message.images).length;
  const notes = [
    state === "failed" && `${model} cannot be served. ${failure} Your next message tries it again.`,
    ["unloaded", "unloading"].includes(state) && `${model} is not loaded. Your next message loads it.`,
    state === "waiting" && `${model} waits for other models to free their memory. Messages wait for it.`,
    state === "loading" && `${model} is loading. Messages wait for it.`,
    images > 0 && !readsImages() && `${model} does not read images, so it gets this chat without its ${counted(images, "image")}.`,
  ];
  setText(byId("model-note"), notes.filter(Boolean).join(" "));
  byId("model-note").dataset.tone = state === "failed" ? "bad" : "";
}

function showProblem(text) {
  problem.textContent = text;
  byId("recovery").textContent = "";
}

// The server is away. So an error that it gave just before, such as that it is shutting down, ends with its return too.
export function noteOutage() {
  for (const failure of failures) failure.until = 0;
}

function withdrawOutages() {
  const now = performance.now();
  for (const { turn, text } of failures.filter(({ until }) => until <= now)) {
    if (turn.answered) {
      turn.withdrawError();
    } else if (problem.textContent === text) {
      showProblem("");
      byId("recovery").textContent = "The server is back. Your message got no answer, so send it again.";
    }
  }
  failures = failures.filter(({ until }) => until > now);
}

function restore() {
  const saved = savedChat();
  if (!saved) return;
  turns = saved.turns.map(Turn.restored);
  failures = turns.filter((_, index) => saved.turns[index].isOutage).map((turn) => ({ turn, until: 0 }));
  const { prompt: text, images, lost } = saved.draft;
  prompt.value = text;
  setAttached(images);
  if (lost) showProblem(`${counted(lost, "attached image")} did not fit in the tab’s storage. Attach ${lost > 1 ? "them" : "it"} again.`);
}

function save() {
  if (!served) return;
  const unanswered = running && !turns.at(-1)?.answered ? turns.at(-1) : null;
  const isOutage = (turn) => failures.some((failure) => failure.turn === turn && failure.until < Infinity);
  const kept = turns.filter((turn) => turn !== unanswered).map((turn) => ({ ...turn.toJSON(), isOutage: isOutage(turn) }));
  saveChat(kept, draftWith(unanswered?.message));
}

// What is being written, after a message that got no answer.
const draftWith = (message) => ({
  prompt: [message?.prompt, prompt.value].filter(Boolean).join("\n\n"),
  images: [...(message?.images ?? []), ...attached()],
});

function messagesOf({ message: { prompt: text, images }, text: reply }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const content = images.length > 0 && readsImages() ? parts : text || "(An image was here.)";
  return [{ role: "user", content }, { role: "assistant", content: reply }];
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
  if (error instanceof ConnectionError) return error.message;
  if (!(error instanceof ServerError)) return "The connection to the server failed.";
  if (error.code !== "context_length_exceeded" || !served.chat || turns.length < 2) return error.message;
  return `With this message, the conversation is longer than the model’s context of ${number(served.max_model_len)} tokens. Press Clear to start a new one. Your message stays here.`;
}

async function ask(message) {
  const turn = new Turn({ ...message, markdown: served.chat });
  turns.push(turn);
  setRunning(new AbortController());
  leaving = false;
  failures = failures.filter(({ until }) => until < Infinity); // a later outage has nothing to do with the others
  try {
    let finish = null;
    for await (const { choices: [choice], usage } of stream(...lastRequest(), running.signal)) {
      turn.add(choice?.delta?.content ?? choice?.text ?? "", choice?.delta?.reasoning ?? "", usage);
      finish = choice?.finish_reason ?? finish;
    }
    const full = served.chat && turn.totalTokens >= served.max_model_len;
    turn.end(finish !== "length" ? "" : full ? "the context is full, so press Clear to go on" : "reached the token limit");
  } catch (error) {
    endEarly(turn, error);
  }
  setRunning(null);
  save();
}

function endEarly(turn, error) {
  const isConnectionLost = !(error instanceof ServerError);
  let text = "";
  if (running.signal.aborted) {
    turn.end("stopped");
  } else if (leaving && isConnectionLost) {
    turn.end(CUT_BY_RELOAD);
  } else {
    text = explained(error);
    turn.end("", text);
    const isRefusal = error.status < 500;
    if (!isRefusal) failures.push({ turn, text, until: isConnectionLost ? performance.now() + READING_MS : Infinity });
  }
  if (!turn.answered && turns.includes(turn)) takeBack(turn, text);
}

// Many templates insist that the roles alternate, so a message that got no answer returns to the input.
function takeBack(turn, failure) {
  const draft = draftWith(turn.message);
  turns.pop().remove();
  prompt.value = draft.prompt;
  setAttached(draft.images);
  showProblem(failure);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  // What is sent depends on the model, which may have been chosen only a moment ago.
  if (!isCurrent(served)) await fetchOverview().then(setUpPlayground, noteOutage);
  const message = draftWith(null);
  if (running || !(message.prompt.trim() || message.images.length)) return;
  if (message.images.length > 0 && !readsImages()) {
    showProblem(`${served.model} does not read images. Remove them from this message, or choose another model.`);
    return;
  }
  prompt.value = "";
  showProblem("");
  setAttached([]);
  ask(message);
});

byId("model-choice").addEventListener("change", () => showProblem(""));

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
  showProblem("");
  showModelNote();
  forgetChat();
  prompt.focus();
});

// Browsers differ in which of these two comes before they end the page's requests.
for (const name of ["beforeunload", "pagehide"]) addEventListener(name, () => (leaving = true));
addEventListener("pagehide", save);
// A phone may discard a hidden tab without any further event.
document.addEventListener("visibilitychange", save);
