// What is laid over the photo for a detector or a segmenter. service/cli/drawing.py saves the same pictures.
import { element, percent } from "./dom.js";

/** A class's colour. Steps of the golden angle keep neighbouring indices far apart in hue. */
export const boxColour = (index) => `hsl(${Math.round(45 + 137.5 * index) % 360} 95% 65%)`;

/** An element for each detection, placed in percentages of the photo. The best comes last, and so lies on top. */
export function boxes(detections, [width, height]) {
  return detections.toReversed().map(({ index, label, score, box: [left, top, right, bottom] }) => {
    const box = element("div", "box", element("span", "tag", `${label} ${percent(score)}`));
    const shares = { left: left / width, top: top / height, width: (right - left) / width, height: (bottom - top) / height };
    for (const [name, share] of Object.entries(shares)) box.style[name] = `${100 * share}%`;
    box.style.setProperty("--colour", boxColour(index));
    // A tag stands above its box and runs to the right, unless it would then leave the photo.
    box.classList.toggle("high", shares.top < 0.08);
    box.classList.toggle("far", shares.left > 0.7);
    return box;
  });
}

/** The function from a class's index to its colour in a mask, which is a palette PNG in base64. */
export function maskColours(mask) {
  const file = atob(mask);
  const palette = file.indexOf("PLTE") + 4;
  return (index) => `rgb(${[0, 1, 2].map((channel) => file.charCodeAt(palette + 3 * index + channel)).join(" ")})`;
}
