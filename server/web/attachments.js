// The images of the message that is being written: chosen, pasted or dropped.

import { byId, element } from "./dom.js";

const TYPES = byId("image-files").accept.split(",");

let images = []; // data: URLs

export const attached = () => images;
export const thumbnail = (src) => element("img", { src, alt: "An attached image", className: "thumbnail" });

export function setAttached(urls) {
  images = urls;
  const removable = (url, place) => {
    const remove = () => setAttached(images.filter((_, other) => other !== place));
    return element("button", { type: "button", title: "Remove", ariaLabel: "Remove the image", onclick: remove }, thumbnail(url));
  };
  byId("attachments").replaceChildren(...images.map(removable));
}

const asUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });

async function attach(files) {
  const problems = [];
  for (const file of [...files]) {
    if (byId("attach").hidden) problems.push("This model does not read images.");
    else if (!TYPES.includes(file.type)) problems.push(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
    else await asUrl(file).then((url) => setAttached([...images, url]), () => problems.push(`${file.name} cannot be read.`));
  }
  byId("problem").textContent = [...new Set(problems)].join(" ");
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attach(files);
}

byId("attach").addEventListener("click", () => byId("image-files").click());
byId("image-files").addEventListener("change", async ({ target }) => {
  await attach(target.files);
  target.value = ""; // so that the same file can be chosen again
});
// A copy from a spreadsheet has a picture of itself beside its text.
byId("prompt").addEventListener("paste", (event) => event.clipboardData.getData("text") || takeFiles(event, event.clipboardData));
byId("playground").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
byId("playground").addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
