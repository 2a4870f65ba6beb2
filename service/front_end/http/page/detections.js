// The view of a detector's objects: a row for each, and its shapes and tag on the photo.

import { $, element, svgElement } from "./dom.js";
import { counted, percent } from "./format.js";
import { classColours } from "./palette.js";
import { row, swatch } from "./rows.js";
import { instanceMask, shapes } from "./shapes.js";
import { drawFullTag, drawTags } from "./tags.js";
import { aboveThreshold } from "./threshold.js";

export function detectionView({ detections: fetched, size }, { model, threshold }) {
  const detections = aboveThreshold(fetched, threshold);
  const colours = classColours(detections.map(({ index }) => index));
  const objects = detections.map((detection, position) => {
    const colour = colours.get(detection.index);
    const mask = detection.mask && instanceMask(detection, colour, size);
    return { ...detection, position, colour, mask, shapes: shapes(detection, colour, model.skeleton ?? []) };
  });

  const bestLast = objects.toReversed(); // so that the best is drawn on top
  const masks = bestLast.map(({ mask }) => mask).filter(Boolean);
  const viewBox = `0 0 ${size.join(" ")}`;
  const outlines = svgElement("svg", { viewBox, preserveAspectRatio: "none" }, ...bestLast.map((each) => each.shapes));
  const [tags, litTag] = [element("div", "tags"), element("div", "lit-tag")];
  const layer = element("div", "objects", ...masks, outlines, tags, litTag);

  let lit;
  const drawLitTag = () => litTag.replaceChildren(...(lit ? [drawFullTag(lit, size)] : []));
  return {
    status: "Found",
    verdict: objects.length ? counted(objects.length, "object") : "Nothing above the threshold",
    rows: objects.map(objectRow),
    overlays: [layer],
    hasTags: true,
    slider: fetched.some(({ mask }) => mask) ? { name: "Masks" } : null,
    hint: objects.length > 1 ? "Point at a row, or click it, to light its object." : null,
    onResize() {
      if ($("frame").hidden) return;
      tags.replaceChildren(...drawTags(objects, size));
      drawLitTag();
    },
    onLight(position) {
      lit = objects[position];
      layer.classList.toggle("dimmed", Boolean(lit));
      for (const each of objects) for (const part of [each.shapes, each.mask]) part?.classList.toggle("lit", each === lit);
      drawLitTag();
    },
  };
}

function objectRow({ position, label, score, colour }) {
  return row({ label, value: percent(score), share: score, icon: swatch(colour, position + 1), data: { position } });
}
