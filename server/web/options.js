// The choice of model and the options, which a reload keeps.

import { byId, element, setChildren } from "./dom.js";
import { recall, recallJson, remember } from "./storage.js";

const fields = [...byId("options").querySelectorAll("input, textarea, select")];
const saved = recallJson("options", {});
for (const field of fields) field.value = saved?.[field.id] ?? field.value;

byId("options").addEventListener("input", () => {
  remember("options", JSON.stringify(Object.fromEntries(fields.map((field) => [field.id, field.value]))));
});

let model = recall("model");

export const chosenModel = () => model;

export function chooseModel(name) {
  model = name;
  remember("model", name);
}

byId("model-choice").addEventListener("change", (event) => chooseModel(event.target.value));

export function showModels({ choices, statuses, model: usual }) {
  const names = [...new Set(choices)];
  if (!names.includes(model)) chooseModel("");
  const label = (name) => (["loading", "failed"].includes(statuses?.[name]) ? `${name} (${statuses[name]})` : name);
  setChildren(byId("model-choice"), names.map((name) => element("option", { value: name }, label(name))));
  if (byId("model-choice").value !== (model || usual)) byId("model-choice").value = model || usual;
  byId("model-choice").hidden = names.length < 2;
  byId("model").hidden = names.length > 1;
}

export const systemPrompt = () => (byId("system").value.trim() ? byId("system").value : "");

// The fields of a request. One that is left empty is the server's to decide.
export function requestOptions() {
  const given = fields.filter((field) => field.name && field.value !== "" && !field.closest("label").hidden);
  const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  const options = Object.fromEntries(given.map((field) => [field.name, value(field)]));
  if (options.stop) options.stop = options.stop.split("\n").filter(Boolean);
  return model ? { ...options, model } : options;
}
