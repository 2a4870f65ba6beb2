// Browsers turn a JPEG or a PNG as its EXIF says, but not a WebP. The server turns them all, and answers accordingly.

/** For each EXIF orientation from 2 to 8, where it takes a step to the right and a step down. */
const TURNS = [[-1, 0, 0, 1], [-1, 0, 0, -1], [1, 0, 0, -1], [0, 1, 1, 0], [0, 1, -1, 0], [0, -1, -1, 0], [0, -1, 1, 0]];
const ORIENTATION_TAG = 274;

const text = (view, at) => String.fromCharCode(...new Uint8Array(view.buffer, at, 4));

/** A file that a browser shows upright. Rejects if it is a damaged WebP. */
export async function upright(file) {
  if ((await file.slice(8, 12).text()) !== "WEBP") return file;
  const view = new DataView(await file.arrayBuffer());
  let chunk = 12;
  while (chunk + 8 < view.byteLength && text(view, chunk) !== "EXIF") {
    chunk += 8 + 2 * Math.ceil(view.getUint32(chunk + 4, true) / 2);
  }
  const turn = chunk + 8 < view.byteLength && TURNS[orientation(view, chunk + 8) - 2];
  if (!turn) return file;

  view.setUint8(chunk, 0x5f); // renames the chunk, lest a browser that does read it turn the photo twice
  const stored = await createImageBitmap(new Blob([view]));
  const [width, height] = turn[0] ? [stored.width, stored.height] : [stored.height, stored.width];
  const canvas = new OffscreenCanvas(width, height);
  const context = canvas.getContext("2d");
  context.setTransform(...turn, width / 2, height / 2);
  context.drawImage(stored, -stored.width / 2, -stored.height / 2);
  return canvas.convertToBlob();
}

function orientation(view, exif) {
  const start = text(view, exif) === "Exif" ? exif + 6 : exif;
  const little = text(view, start).startsWith("II");
  const table = start + view.getUint32(start + 4, little);
  for (let index = 0; index < view.getUint16(table, little); index++) {
    const entry = table + 2 + 12 * index;
    if (view.getUint16(entry, little) === ORIENTATION_TAG) return view.getUint16(entry + 8, little);
  }
  return 1;
}
