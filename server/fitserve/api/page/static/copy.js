// Buttons that copy a text as the model wrote it.

import { element } from "./dom.js";

const CONFIRMED_MS = 1500;

export function copyButton(label, text) {
  const button = element("button", "plain copy", "Copy");
  button.ariaLabel = label;
  button.onclick = async () => {
    button.textContent = (await copy(text())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), CONFIRMED_MS);
  };
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that comes from another machine over plain HTTP has no Clipboard API.
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  return isCopied;
}
