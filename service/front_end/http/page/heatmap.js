// Paints a grid of values from 0 to 1 as a heat map.

import { placeOnPhoto } from "./dom.js";

/** Red, green, blue and opacity, from cold to hot. Cold darkens the photo, so that the hot parts stand out. */
const RAMP = [
  [14, 8, 44, 235],
  [75, 42, 134, 200],
  [181, 54, 122, 170],
  [251, 122, 69, 160],
  [255, 232, 150, 160],
];
/** The canvas's smallest width and height. A finer map gets a pixel for each value. */
const MIN_PIXELS = 224;

/** Paints the map on each canvas, and lays that over `box`, the crop that the model saw. */
export function drawHeatmap(canvases, { values, box }) {
  const columns = values[0].length;
  const [width, height] = [columns, values.length].map((count) => Math.max(count, MIN_PIXELS));
  const image = new ImageData(width, height);
  // Values are interpolated and then coloured: stretching a tiny coloured image would muddy the ramp.
  for (let y = 0; y < height; y++) {
    const row = interpolate(values, ((y + 0.5) * values.length) / height - 0.5, mixEach);
    for (let x = 0; x < width; x++) {
      const value = interpolate(row, ((x + 0.5) * columns) / width - 0.5, mix);
      image.data.set(interpolate(RAMP, value * (RAMP.length - 1), mixEach), 4 * (y * width + x));
    }
  }
  for (const canvas of canvases) {
    Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
    placeOnPhoto(canvas, box);
  }
}

const mix = (from, to, share) => from + (to - from) * share;
const mixEach = (from, to, share) => from.map((value, index) => mix(value, to[index], share));

/** The item at a fractional index, which is clamped to the list. */
function interpolate(items, index, blend) {
  const clamped = Math.min(Math.max(index, 0), items.length - 1);
  return blend(items[Math.floor(clamped)], items[Math.ceil(clamped)], clamped % 1);
}
