// How each task's result is shown. A view fills in the answer, and returns its status line and its verdict.
import { $, bar, element, percent } from "./dom.js";
import { boxColour, boxes, maskColours } from "./overlays.js";

const MOST_ROWS = 8;
const MOST_CELLS = 2048;

const number = new Intl.NumberFormat("en", { maximumSignificantDigits: 5 }).format;
const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;

export const VIEWS = { classification, regression, detection, segmentation, embedding };

export function clearResult() {
  for (const id of ["verdict", "classes", "rest", "vector", "boxes", "note", "warnings"]) $(id).replaceChildren();
  $("mask").hidden = $("blend-label").hidden = true;
}

/** ImageNet's labels list synonyms. */
export const shortLabel = (label) => label.split(", ")[0];

/** Each row is a button, by which maps.js shows that class's map. */
function classification({ predictions }) {
  const [best] = predictions;
  list(predictions, ({ index, label, score }) => {
    const button = element("button", "", ...row(label, percent(score), score).children);
    button.dataset.index = index;
    return element("li", "", button);
  });
  offerBlend("Heat map");
  $("note").textContent = "Framed: what the model saw";
  $("rest").textContent ||= "Click a class, or a layer below, for its map.";
  return [`${percent(best.score)} sure`, shortLabel(best.label)];
}

/** Values have no common scale, so they get no bars. */
function regression({ predictions }) {
  list(predictions, ({ label, score }) => row(label, number(score)));
  return ["Measured", predictions.length === 1 ? number(predictions[0].score) : counted(predictions.length, "value")];
}

function detection({ detections, size }) {
  $("boxes").replaceChildren(...boxes(detections, size));
  list(detections, ({ index, label, score }) => row(label, percent(score), score, boxColour(index)));
  return ["Found", detections.length ? counted(detections.length, "object") : "Nothing above the threshold"];
}

function segmentation({ mask, segments }) {
  const colour = maskColours(mask);
  $("mask").src = `data:image/png;base64,${mask}`;
  $("mask").hidden = false;
  offerBlend("Mask");
  list(segments, ({ index, label, fraction }) => row(label, percent(fraction), fraction, colour(index)));
  return ["Shares of the photo", counted(segments.length, "class", "classes")];
}

/** A cell for each feature: warm if it is positive, violet if negative, and brighter if larger. */
function embedding({ embedding: values }) {
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const length = Math.sqrt(values.reduce((sum, value) => sum + value * value, 0));
  const full = (2.5 * length) / Math.sqrt(values.length) || 1; // not the largest, which would dim all the others
  $("vector").replaceChildren(
    ...values.slice(0, MOST_CELLS).map((value, index) => {
      const cell = element("span", value < 0 ? "negative" : "");
      cell.style.opacity = Math.min(Math.abs(value) / full, 1);
      return Object.assign(cell, { title: `${index}: ${number(value)}` });
    }),
  );
  list(Object.entries({ Length: length, Least: least, Most: most }), ([name, value]) => row(name, number(value)));
  if (values.length > MOST_CELLS) $("rest").textContent = `The first ${number(MOST_CELLS)} are drawn`;
  return ["Embedded", counted(values.length, "feature")];
}

function offerBlend(name) {
  $("blend-name").textContent = name;
  $("blend-label").hidden = false;
}

function list(items, toRow) {
  $("classes").replaceChildren(...items.slice(0, MOST_ROWS).map(toRow));
  if (items.length > MOST_ROWS) $("rest").textContent = `and ${number(items.length - MOST_ROWS)} more`;
}

function row(label, value, share, colour) {
  const made = element("li", colour ? "keyed" : "", element("span", "label", label), element("span", "number", value));
  if (share !== undefined) made.append(bar(share));
  if (colour) made.style.setProperty("--colour", colour);
  return made;
}
