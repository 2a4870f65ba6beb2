// The view of a semantic mask. Each class is tinted in the colour that the PNG gives it, except class 0.

import { saveButton } from "./actions.js";
import { element } from "./dom.js";
import { counted, percent } from "./format.js";
import { paintPixels, pngBlob, readPixels } from "./png.js";
import { row, swatch } from "./rows.js";

/** Over what the model's crop left out, and over the other classes while one is lit. */
const SHADE = [15, 13, 23, 255];

export function segmentationView({ mask, segments, size: [photoWidth] }, { photo }) {
  const classes = tinted(segments, mask);
  const canvas = Object.assign(element("canvas", ""), { id: "mask" });
  const decoding = readPixels(mask, photoWidth);
  return {
    status: "Shares of the photo",
    verdict: verdict(segments),
    rows: classes.map(({ label, fraction, tint }, position) => {
      const icon = swatch(tint ? `rgb(${tint.slice(0, 3).join(" ")})` : "transparent");
      return row({ label, value: percent(fraction), share: fraction, icon, data: { position } });
    }),
    overlays: [canvas],
    slider: { name: "Mask" },
    actions: [saveButton("Save the mask", pngBlob(mask), photo, ".mask.png")],
    async onLight(position) {
      paintClasses(canvas, await decoding, position === null ? classes : [classes[position]]);
    },
  };
}

/** The mask of one of a pipeline's regions. It is painted once its PNG has been decoded. */
export function maskCanvas({ mask, segments }, photoWidth) {
  const canvas = element("canvas", "instance");
  readPixels(mask, photoWidth).then((pixels) => paintClasses(canvas, pixels, tinted(segments, mask)));
  return canvas;
}

/** Adds each segment's colour in the PNG, as a `key` of 0xRRGGBB, and its `tint`. */
function tinted(segments, mask) {
  const paletteColour = paletteOf(mask);
  return segments.map((segment) => {
    const rgb = paletteColour(segment.index);
    return { ...segment, key: (rgb[0] << 16) | (rgb[1] << 8) | rgb[2], tint: segment.index ? [...rgb, 255] : null };
  });
}

function paintClasses(canvas, pixels, classes) {
  const tints = new Map(classes.map(({ key, tint }) => [key, tint]));
  paintPixels(canvas, pixels, (rgb) => (tints.has(rgb) ? tints.get(rgb) : SHADE));
}

/** The background is not counted as a class. */
function verdict(segments) {
  const found = segments.filter(({ index, label }) => index || !/^_*background_*$/i.test(label));
  if (found.length === 1) return `${percent(found[0].fraction)} ${found[0].label}`;
  return found.length ? counted(found.length, "class", "classes") : "Only background";
}

/** Returns a function from a class's index to its `[red, green, blue]` in the palette PNG. */
function paletteOf(mask) {
  const file = atob(mask);
  const start = file.indexOf("PLTE") + 4;
  return (index) => [0, 1, 2].map((channel) => file.charCodeAt(start + 3 * index + channel));
}
