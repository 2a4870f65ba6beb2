// Decodes and recolours the base64 PNGs in a result.

import { $ } from "./dom.js";

export const pngBytes = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
export const pngBlob = (base64) => new Blob([pngBytes(base64)], { type: "image/png" });

/** Decodes a mask to ImageData. It is shrunk as much as the photo's preview was, without mixing its colours. */
export async function readPixels(base64, photoWidth) {
  const scale = $("photo").naturalWidth / photoWidth;
  const bitmap = await createImageBitmap(pngBlob(base64), { colorSpaceConversion: "none" });
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.imageSmoothingEnabled = false;
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return context.getImageData(0, 0, width, height);
}

/** `recolour` takes a pixel's colour as 0xRRGGBB. It returns `[red, green, blue, opacity]`, or nothing for clear. */
export function paintPixels(canvas, { data, width, height }, recolour) {
  const painted = new ImageData(width, height);
  let previous, rgba;
  for (let at = 0; at < data.length; at += 4) {
    const rgb = (data[at] << 16) | (data[at + 1] << 8) | data[at + 2];
    if (rgb !== previous) [previous, rgba] = [rgb, recolour(rgb)];
    if (rgba) for (let channel = 0; channel < 4; channel++) painted.data[at + channel] = rgba[channel];
  }
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(painted, 0, 0);
}
