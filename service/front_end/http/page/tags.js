// Labels the objects on the photo so that no tag covers another. Lengths here are pixels on screen.
//
// Tags are placed best first, so none moves when the threshold adds or removes weaker ones. A tag has the class and
// the score while there is room at its object. Otherwise it has only the number of the object's row.
// An object inside a pipeline's region has no row of its own, and so a full tag or none.

import { $, element, svgElement } from "./dom.js";

const HEIGHT = 16;
const PADDING = 4;
const MAX_WIDTH = 200;
/** Placing a tag takes longer with each one, and tiles can find thousands of objects. No photo has room for more. */
const MAX_TAGS = 300;
const FONT = "600 11px Inter, system-ui, sans-serif";
/** The part of the photo that full tags may cover. */
const MAX_COVERED = 0.15;
/** Where a number may go when there is no room at its object: steps from the object's corner, the nearest first. */
const DETOURS = range(-14, 14)
  .flatMap((column) => range(-9, 9).map((line) => [10 * column, HEIGHT * line]))
  .sort((a, b) => Math.hypot(...a) - Math.hypot(...b));

const ruler = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: FONT });

/** The objects' tags, after an SVG with a line to each tag that had to leave its object. */
export function drawTags(objects, photoSize) {
  const { clientWidth: width, clientHeight: height } = $("frame");
  const [taken, tags, leaders] = [[], [], []];
  const isFree = (place) => isWithin(place, width, height) && !taken.some((other) => overlap(place, other));
  let areaLeft = MAX_COVERED * width * height;

  for (const object of objects.slice(0, MAX_TAGS)) {
    const anchor = anchorOf(object, photoSize);
    let text = fullText(object);
    let place = areaLeft > 0 && placesAround(anchor, widthOf(text)).find(isFree);
    if (place) areaLeft -= place.width * HEIGHT;
    else if (object.depth) continue;
    else {
      text = String(object.position + 1);
      place = placesAround(anchor, widthOf(text)).find(isFree);
    }
    if (!place) {
      const width = widthOf(text);
      place = DETOURS.map(([dx, dy]) => ({ x: anchor.left + dx, y: anchor.top + dy, width })).find(isFree);
      if (!place) continue; // its row still lights it
      leaders.push(leader(object, anchor, place));
    }
    taken.push(place);
    tags.push(tag(object, text, place));
  }
  return [svgElement("svg", {}, ...leaders), ...tags];
}

/** One object's full tag, placed without regard to the others. */
export function drawFullTag(object, photoSize) {
  const text = fullText(object);
  return tag(object, text, placesAround(anchorOf(object, photoSize), widthOf(text, Infinity))[0]);
}

const fullText = ({ caption: { label, score } }) => `${label} ${Math.round(100 * score)}%`;

function widthOf(text, most = MAX_WIDTH) {
  return Math.min(Math.ceil(ruler.measureText(text).width) + 2 * PADDING, most, $("frame").clientWidth);
}

/** The rectangle that a tag should touch: the object's box, an oriented box's highest corner, or a line's start. */
function anchorOf({ box, polygon, isLine }, [photoWidth, photoHeight]) {
  const corner = isLine ? polygon[0] : polygon?.reduce((a, b) => (b[1] < a[1] ? b : a));
  const scales = [$("frame").clientWidth / photoWidth, $("frame").clientHeight / photoHeight];
  const [left, top, right, bottom] = (corner ? [...corner, ...corner] : box).map((at, i) => Math.round(at * scales[i % 2]));
  return { left, top, right, bottom };
}

/** Above the anchor, inside its top, below it and inside its bottom, at the left and then the right. */
function placesAround({ left, top, right, bottom }, width) {
  const clamp = (value, most) => Math.max(Math.min(value, most), 0);
  const xs = [left, right - width].map((x) => clamp(x, $("frame").clientWidth - width));
  const ys = [top - HEIGHT, top, bottom, bottom - HEIGHT].map((y) => clamp(y, $("frame").clientHeight - HEIGHT));
  return ys.flatMap((y) => xs.map((x) => ({ x, y, width })));
}

const isWithin = (place, width, height) =>
  place.x >= 0 && place.y >= 0 && place.x + place.width <= width && place.y + HEIGHT <= height;
const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && Math.abs(a.y - b.y) < HEIGHT;

function tag(object, text, { x, y, width }) {
  const made = element("span", "tag", text);
  Object.assign(made.style, { left: `${x}px`, top: `${y}px`, width: `${width}px` });
  Object.assign(made.style, { font: FONT, lineHeight: `${HEIGHT}px`, background: object.colour });
  made.dataset.position = object.position;
  return made;
}

function leader({ colour }, { left, top }, { x, y, width }) {
  return svgElement("line", { x1: left, y1: top, x2: x + width / 2, y2: y + HEIGHT / 2, stroke: colour });
}

function range(first, last) {
  return Array.from({ length: last - first + 1 }, (_, i) => first + i);
}
