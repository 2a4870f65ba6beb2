// The view of a semantic mask. Each class is tinted in the colour that the PNG gives it, except class 0.

import { saveButton } from "./actions.js";
import { element } from "./dom.js";
import { counted, percent } from "./format.js";
import { paintPixels, pngBlob, readPixels } from "./png.js";
import { row, swatch } from "./rows.js";

/** Over what the model's crop left out, and over the other classes while one is lit. */
const SHADE = [15, 13, 23, 255];

export function segmentationView({ mask, segments, size: [photoWidth] }, { photo }) {
  const paletteColour = paletteOf(mask);
  const classes = segments.map((segment) => {
    const rgb = paletteColour(segment.index);
    return { ...segment, key: (rgb[0] << 16) | (rgb[1] << 8) | rgb[2], tint: segment.index ? [...rgb, 255] : null };
  });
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
      const tints = new Map((position === null ? classes : [classes[position]]).map(({ key, tint }) => [key, tint]));
      paintPixels(canvas, await decoding, (rgb) => (tints.has(rgb) ? tints.get(rgb) : SHADE));
    },
  };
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
