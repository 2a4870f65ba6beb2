// The view of a model whose answer is an image: a depth map, a matte or a larger photo.

import { saveButton } from "./actions.js";
import { element } from "./dom.js";
import { number } from "./format.js";
import { pngBlob, pngBytes } from "./png.js";
import { row, swatch } from "./rows.js";

/** The URL of the image in view, which is freed when the next one is shown. */
let url;

export function imageView({ image, range, size: [photoWidth] }, { photo }) {
  const [blob, [width, height]] = [pngBlob(image), pngSize(image)];
  URL.revokeObjectURL(url);
  url = URL.createObjectURL(blob);
  const scale = width === photoWidth ? "" : `, ${number(width / photoWidth)}× the photo's size`;
  const ends = range ? [["Black", range[0]], ["White", range[1]]] : [];
  return {
    status: "Made an image",
    verdict: `${width}×${height} ${range ? "grey" : "colour"} image`,
    rows: ends.map(([colour, value]) => row({ label: `${colour} stands for`, value: number(value), icon: swatch(colour) })),
    overlays: [Object.assign(element("img", ""), { id: "result", src: url, alt: "" }), element("div", "divider")],
    slider: { name: "Compare", start: 50 },
    hint: `Left of the line is the answer${scale}, and right of it the photo.${range ? " The file has 16 bits a pixel." : ""}`,
    actions: [saveButton("Save the image", blob, photo, ".result.png")],
  };
}

/** The width and height, which are bytes 16 to 23 of any PNG. */
export function pngSize(base64) {
  const header = new DataView(pngBytes(base64.slice(0, 32)).buffer);
  return [header.getUint32(16), header.getUint32(20)];
}
