// The view of a detector's or a pipeline's objects: a row for each, and its shapes and tag on the photo.

import { $, element, placeOnPhoto, svgElement } from "./dom.js";
import { counted, percent } from "./format.js";
import { aboveThreshold } from "./options.js";
import { classColours } from "./palette.js";
import { caption, regionCanvas, regionWarnings, summaryOfThen } from "./regions.js";
import { row, swatch } from "./rows.js";
import { instanceMask, shapes } from "./shapes.js";
import { drawFullTag, drawTags } from "./tags.js";
import { findsText, lineRow, linesOf, textActions, textBlock } from "./text.js";

/** With more lines of text than this, tags would hide the page, so only the lit line has one. */
const MAX_TAGGED_LINES = 12;
/** Added to a class's index for each step down a pipeline, so that two models' classes get different colours. */
const CLASSES_PER_MODEL = 1_000_000;

export function detectionView({ detections: fetched, size, warnings }, { model, photo, threshold }) {
  const detections = aboveThreshold(fetched, model, threshold);
  const all = detections.flatMap((detection, position) => objectsOf(detection, model, position));
  all.sort((a, b) => a.depth - b.depth);
  const colours = classColours(all.map(({ classKey }) => classKey));
  for (const object of all) Object.assign(object, drawObject(object, colours.get(object.classKey), size));
  const objects = all.slice(0, detections.length);

  const bestLast = all.toReversed(); // so that the best is drawn on top
  const canvases = [...all.map(({ region }) => region), ...bestLast.map(({ mask }) => mask)].filter(Boolean);
  const viewBox = `0 0 ${size.join(" ")}`;
  const outlines = svgElement("svg", { viewBox, preserveAspectRatio: "none" }, ...bestLast.map((each) => each.shapes));
  const [tags, litTag] = [element("div", "tags"), element("div", "lit-tag")];
  const layer = element("div", "objects", ...canvases, outlines, tags, litTag);

  const areLines = objects.length > 0 && objects.every(({ isLine }) => isLine);
  const isTranscript = areLines && model.then?.task === "text";
  const isDense = all.filter(({ isLine }) => isLine).length > MAX_TAGGED_LINES;
  const tagged = all.filter(({ isLine }) => !(isLine && isDense));
  const lines = linesOf({ detections });
  layer.classList.toggle("lines", areLines);

  let lit;
  let litParts = [];
  const drawLitTag = () => litTag.replaceChildren(...(lit ? [drawFullTag(lit, size)] : []));
  return {
    status: isTranscript ? "Read" : "Found",
    verdict: objects.length ? counted(objects.length, areLines ? "line" : "object") : "Nothing above the threshold",
    rows: objects.map(isTranscript ? lineRow : objectRow),
    showsAllRows: isTranscript,
    overlays: [layer],
    hasTags: tagged.length > 0 || !isDense,
    slider: canvases.length || fetched.some(({ mask }) => mask) ? { name: "Masks" } : null,
    extras: lines.length && !isTranscript ? [textBlock(lines)] : [],
    actions: lines.length ? textActions(lines, photo) : [],
    warnings: [...(warnings ?? []), ...regionWarnings(detections)],
    hint: hint(objects.length, isTranscript),
    onResize() {
      if ($("frame").hidden) return;
      tags.replaceChildren(...drawTags(tagged, size));
      drawLitTag();
    },
    onLight(position) {
      lit = objects[position];
      layer.classList.toggle("dimmed", Boolean(lit));
      for (const part of litParts) part.classList.remove("lit");
      litParts = all.filter((each) => each.position === position).flatMap(partsOf);
      for (const part of litParts) part.classList.add("lit");
      drawLitTag();
    },
  };
}

/**
 * The object for one detection by `model`, and then those that later detectors found inside it, which share its row's
 * `position`. The detection's own coordinates start at `origin`, while `box`, `polygon` and `area` are in the photo.
 */
function objectsOf(detection, model, position, depth = 0, origin = [0, 0]) {
  const move = (numbers) => numbers.map((value, i) => value + origin[i % 2]);
  const { index, score, then } = detection;
  const [box, polygon] = [move(detection.box), detection.polygon?.map(move)];
  const area = box.map((side, i) => (i < 2 ? Math.floor(side) : Math.ceil(side)));
  const keypoints = detection.keypoints?.map(([x, y, score]) => [...move([x, y]), score]);
  const [isLine, classKey] = [findsText(model), index + depth * CLASSES_PER_MODEL];
  const object = { detection, model, position, depth, classKey, isLine, score, then, box, polygon, keypoints, area };
  const inside = (!polygon && then?.detections) || []; // a polygon was straightened, so its pixels are not the photo's
  return [
    { ...object, caption: caption(detection, model) },
    ...inside.flatMap((each) => objectsOf(each, model.then, position, depth + 1, area)),
  ];
}

function drawObject(object, colour, size) {
  const { detection, model, position, isLine, then, polygon, area } = object;
  const mask = detection.mask && instanceMask(detection, colour, size[0]);
  const region = then && !polygon ? regionCanvas(then, size[0]) : undefined;
  for (const canvas of [mask, region]) if (canvas) placeOnPhoto(canvas, area.map((side, i) => side / size[i % 2]));
  mask?.classList.remove("lit"); // it is kept from one threshold to the next
  const group = shapes(object, colour, model.skeleton ?? []);
  if (isLine) group.dataset.position = position; // a line may have no tag to point at
  return { colour, mask, region, shapes: group };
}

const partsOf = ({ shapes, mask, region }) => [shapes, mask, region].filter(Boolean);

function objectRow({ detection, model, position, colour }) {
  const { label, score } = detection;
  const summary = summaryOfThen(detection, model);
  const detail = summary && { label: summary.label, value: summary.score === undefined ? "" : percent(summary.score) };
  return row({ label, value: percent(score), share: score, detail, icon: swatch(colour, position + 1), data: { position } });
}

function hint(count, isTranscript) {
  if (isTranscript) return "The scores are for finding a line, and for reading it. Point at a line, here or on the photo.";
  return count > 1 ? "Point at a row, or click it, to light its object." : null;
}
