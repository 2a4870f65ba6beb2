// Text that a model has read: the view of one line, and the parts that show a pipeline's lines.

import { copyButton, saveButton } from "./actions.js";
import { element } from "./dom.js";
import { counted, percent } from "./format.js";
import { swatch } from "./rows.js";

/** A longer line is no headline, and goes under it. */
const MAX_HEADLINE_CHARACTERS = 40;

export const findsText = (model) => model.layout === "db";
/** Whether the model is a recogniser, or a pipeline that ends in one. */
export const readsText = (model) => (model.then ? readsText(model.then) : model.task === "text");

export function textView({ text, score }, { photo }) {
  if (!text.trim()) return { status: "Read", verdict: "No text", hint: "The model reads a picture of one line." };
  const { length } = [...text];
  const isShort = length <= MAX_HEADLINE_CHARACTERS;
  return {
    status: `${percent(score)} sure`,
    verdict: isShort ? element("bdi", "", text) : counted(length, "character"),
    extras: isShort ? [] : [textBlock([text])],
    actions: textActions([text], photo),
  };
}

/** Every line that a result has, at any depth, in the server's order. */
export function linesOf({ text, detections = [] }) {
  return text?.trim() ? [text] : detections.flatMap(({ then }) => (then ? linesOf(then) : []));
}

export function textBlock(lines) {
  return Object.assign(element("p", "", lines.join("\n")), { id: "text", tabIndex: 0 });
}

export function textActions(lines, photo) {
  const text = lines.join("\n");
  const file = new Blob([`${text}\n`], { type: "text/plain" });
  return [copyButton("Copy the text", text), saveButton("Save the text", file, photo, ".txt")];
}

/** The row of a line that was found and read. It is no `<button>`, because a button's text cannot be selected. */
export function lineRow({ position, colour, score, then }) {
  const text = Object.assign(element("span", "label", then?.text ?? ""), { dir: "auto" });
  const scores = element("span", "number", [score, ...(then ? [then.score] : [])].map(percent).join(" · "));
  const line = element("div", "line", swatch(colour, position + 1), text, scores);
  Object.assign(line, { role: "button", tabIndex: position ? -1 : 0, onkeydown: onLineKey });
  line.dataset.position = position;
  return element("li", "", line);
}

/** Hundreds of lines are one stop for the Tab key, and the arrows move among them. */
function onLineKey(event) {
  const { key, currentTarget: line } = event;
  const neighbours = { ArrowUp: line.parentElement.previousSibling, ArrowDown: line.parentElement.nextSibling };
  if (key === "Enter" || key === " ") line.click();
  else if (neighbours[key]) {
    const next = neighbours[key].firstChild;
    [line.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  } else return;
  event.preventDefault();
}
