// Red, green, blue and opacity, from cold to hot. Cold darkens the photo, so that what counted stands out.
const RAMP = [
  [14, 8, 44, 235],
  [75, 42, 134, 200],
  [181, 54, 122, 170],
  [251, 122, 69, 160],
  [255, 232, 150, 160],
];
/** Along each side of the canvas. A finer map gets a pixel for each value. */
const LEAST_PIXELS = 224;

/** Paints the map, and lays the canvas on the crop that the model saw. */
export function drawHeatmap(canvas, { values, box: [left, top, right, bottom] }) {
  const columns = values[0].length;
  const [width, height] = [columns, values.length].map((count) => Math.max(count, LEAST_PIXELS));
  Object.assign(canvas, { width, height });
  const image = new ImageData(width, height);
  // Values are interpolated and then coloured: stretching a tiny coloured image would muddy the ramp.
  for (let y = 0; y < height; y++) {
    const row = between(values, ((y + 0.5) * values.length) / height - 0.5, mixEach);
    for (let x = 0; x < width; x++) {
      const value = between(row, ((x + 0.5) * columns) / width - 0.5, mix);
      image.data.set(between(RAMP, value * (RAMP.length - 1), mixEach), 4 * (y * width + x));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  for (const [side, share] of Object.entries({ left, top, width: right - left, height: bottom - top })) {
    canvas.style[side] = `${100 * share}%`;
  }
}

const mix = (from, to, share) => from + (to - from) * share;
const mixEach = (from, to, share) => from.map((value, index) => mix(value, to[index], share));

/** `items` at a fractional index, held at the ends. */
function between(items, index, blend) {
  const held = Math.min(Math.max(index, 0), items.length - 1);
  return blend(items[Math.floor(held)], items[Math.ceil(held)], held % 1);
}
