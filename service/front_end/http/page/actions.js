// Buttons that copy text or save a file.

import { element } from "./dom.js";

const FEEDBACK_MS = 2000;

export function copyButton(name, text) {
  const button = element("button", "", name);
  copyOnClick(button, () => text);
  return button;
}

export function copyOnClick(button, getText) {
  const name = button.textContent;
  button.ariaLive = "polite";
  button.onclick = async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = name), FEEDBACK_MS);
  };
}

/** Saves `blob` under the photo's name, with `suffix` in place of its extension. */
export function saveButton(name, blob, photo, suffix) {
  const button = element("button", "", name);
  button.onclick = () => {
    const download = photo.name.replace(/\.[^.]*$/, "") + suffix;
    const link = Object.assign(element("a", ""), { href: URL.createObjectURL(blob), download });
    link.click();
    URL.revokeObjectURL(link.href);
  };
  return button;
}

/** Returns whether the text reached the clipboard. */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP there is no clipboard API, except on localhost.
    document.oncopy = (event) => {
      event.preventDefault();
      event.clipboardData.setData("text/plain", text);
    };
    const copied = document.execCommand("copy");
    document.oncopy = null;
    return copied;
  }
}
