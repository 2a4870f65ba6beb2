// One detection's shapes on the photo: its box or polygon, its keypoints and its mask.

import { element, svgElement } from "./dom.js";
import { paintPixels, readPixels } from "./png.js";

const MIN_KEYPOINT_SCORE = 0.5;

/** Each detection's canvas, so that dragging the threshold decodes no mask twice. */
const maskCanvases = new WeakMap();

/** An SVG group, in the photo's pixels. `skeleton` has the pairs of keypoints that a line joins. */
export function shapes({ box: [left, top, right, bottom], polygon, keypoints = [] }, colour, skeleton) {
  const points = (polygon ?? [[left, top], [right, top], [right, bottom], [left, bottom]]).join(" ");
  const isVisible = ([, , score]) => score >= MIN_KEYPOINT_SCORE;
  const limbs = skeleton.map((pair) => pair.map((i) => keypoints[i]));
  const dots = keypoints.filter(isVisible);
  const group = svgElement(
    "g",
    {},
    svgElement("polygon", { class: "shadow", points }),
    svgElement("polygon", { class: "box", points }),
    ...limbs.filter((ends) => ends.every(isVisible)).map((ends) => line("limb", ...ends)),
    ...dots.flatMap((point) => [line("keypoint-rim", point, point), line("keypoint", point, point)]),
  );
  group.style.setProperty("--colour", colour);
  return group;
}

/** A line of no length is drawn as a dot, which unlike a circle keeps its size on screen. */
const line = (kind, [x1, y1], [x2, y2]) => svgElement("line", { class: kind, x1, y1, x2, y2 });

/** A canvas that covers the detection's box, rounded outwards. It is painted once its PNG has been decoded. */
export function instanceMask(detection, colour, photoWidth) {
  if (maskCanvases.has(detection)) return maskCanvases.get(detection);
  const canvas = element("canvas", "instance");
  const rgba = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16)).concat(255);
  readPixels(detection.mask, photoWidth).then((pixels) => paintPixels(canvas, pixels, (rgb) => rgb && rgba));
  maskCanvases.set(detection, canvas);
  return canvas;
}
