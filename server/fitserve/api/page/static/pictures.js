// The pictures that go with the next message: chosen, pasted or dropped. Each is a data URL.

import { byId, element, setText } from "./dom.js";

let waiting = [];

export function thumbnail(url, index) {
  return Object.assign(element("img", "thumbnail"), { src: url, alt: `Picture ${index + 1}` });
}

/** A message's content, as the API takes it. */
export function withPictures(text, pictures = []) {
  if (!pictures.length) return text;
  return [...pictures.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

export const waitingPictures = () => waiting;

export function setPictures(pictures) {
  waiting = pictures;
  const buttons = waiting.map((url, index) => {
    const button = element("button", "plain", thumbnail(url, index));
    button.title = button.ariaLabel = `Remove picture ${index + 1}`;
    button.onclick = () => {
      setPictures(waiting.filter((_, at) => at !== index));
      byId("message").focus();
    };
    return button;
  });
  byId("pictures").replaceChildren(...buttons);
}

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  const refuse = (why) => setText(byId("refusal"), why);
  if (byId("attach").hidden) return refuse("This model reads no pictures.");
  refuse("");
  for (const file of files) {
    const url = file.type.startsWith("image/") && (await read(file).catch(() => null));
    if (url) setPictures([...waiting, url]);
    else refuse(`${file.name} is no picture that can be read.`);
  }
  byId("message").focus();
}

export function startPictures() {
  const [chooser, chat] = [byId("picture-files"), byId("chat")];
  byId("attach").onclick = () => chooser.click();
  chooser.onchange = () => {
    attach([...chooser.files]);
    chooser.value = "";
  };
  const take = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    attach([...files]);
  };
  // Office programs copy a picture of the selection beside its text.
  chat.onpaste = (event) => {
    if (!event.clipboardData.getData("text/plain")) take(event, event.clipboardData);
  };
  chat.ondrop = (event) => take(event, event.dataTransfer);
  chat.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
}
