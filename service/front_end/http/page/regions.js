// A pipeline's second result for one region: in a few words, and as a picture over the region.

import { element } from "./dom.js";
import { counted, number, percent, shortLabel } from "./format.js";
import { pngSize } from "./image.js";
import { readPixels } from "./png.js";
import { maskCanvas } from "./segmentation.js";

const MAX_LISTED = 4;

/**
 * For each task, a region's result as a `label`. Only a class or a text has a `score`, and it then labels the box too,
 * as with `--draw`.
 */
const SUMMARIES = {
  classification: ({ predictions: [{ label, score }] }) => ({ label: shortLabel(label), score }),
  text: ({ text, score }) => (text.trim() ? { label: text, score } : { label: "no text" }),
  regression: ({ predictions }) => listed(predictions.map(({ label, score }) => `${label} ${number(score)}`)),
  segmentation: ({ segments }) => listed(segments.map(({ label, fraction }) => `${percent(fraction)} ${label}`)),
  embedding: ({ embedding }) => ({ label: counted(embedding.length, "feature") }),
  image: ({ image }) => ({ label: `${pngSize(image).join("×")} image` }),
  detection({ detections }, model) {
    const counts = new Map();
    for (const { label } of detections.map((each) => caption(each, model))) counts.set(label, (counts.get(label) ?? 0) + 1);
    return listed([...counts].map(([label, count]) => (count > 1 ? `${label} ×${count}` : label)));
  },
};

/** Of a detection by `model`. It is undefined if the detection did not go on to a second model. */
export const summaryOfThen = ({ then }, model) => then && SUMMARIES[model.then.task](then, model.then);

/** The `label` and `score` for a detection's tag. */
export function caption(detection, model) {
  const summary = summaryOfThen(detection, model);
  return summary?.score === undefined ? { label: detection.label, score: detection.score } : summary;
}

/** A canvas with a segmenter's mask or a model's image, or undefined for any other result. */
export function regionCanvas(result, photoWidth) {
  if (result.segments) return maskCanvas(result, photoWidth);
  if (!result.image) return;
  const canvas = element("canvas", "instance opaque");
  readPixels(result.image, photoWidth).then((pixels) => {
    Object.assign(canvas, { width: pixels.width, height: pixels.height }).getContext("2d").putImageData(pixels, 0, 0);
  });
  return canvas;
}

/** The regions' own warnings, each after the number of its row. */
export function regionWarnings(detections) {
  const within = ({ then }) => (then ? [...(then.warnings ?? []), ...(then.detections ?? []).flatMap(within)] : []);
  const all = detections.flatMap((each, position) => [...new Set(within(each))].map((text) => `Row ${position + 1}: ${text}`));
  const rest = all.length - MAX_LISTED;
  return rest > 0 ? [...all.slice(0, MAX_LISTED), `And ${counted(rest, "more warning")}.`] : all;
}

function listed(items) {
  const rest = items.length - MAX_LISTED;
  return { label: items.slice(0, MAX_LISTED).join(", ") + (rest > 0 ? ` and ${rest} more` : "") || "nothing" };
}
