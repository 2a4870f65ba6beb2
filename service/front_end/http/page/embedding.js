// The view of an embedding: the vector to copy or save, and how like the model's earlier photos this one is.

import { copyButton, saveButton } from "./actions.js";
import { $, element } from "./dom.js";
import { counted, number } from "./format.js";
import { row } from "./rows.js";

const MAX_EARLIER_PHOTOS = 20;
const MAX_CELLS = 2048;
const THUMBNAIL_PIXELS = 64;

/** For each model, the `photo`, `thumbnail` and `vector` of its latest photos, the newest first. */
const histories = new WeakMap();

export function embeddingView({ embedding: vector }, { model, photo }) {
  const earlier = (histories.get(model) ?? []).filter((each) => each.photo !== photo).slice(0, MAX_EARLIER_PHOTOS);
  histories.set(model, [{ photo, vector, thumbnail: thumbnailOfPhoto() }, ...earlier]);
  const compared = earlier.map((each) => ({ ...each, similarity: cosineSimilarity(vector, each.vector) }));
  const json = JSON.stringify(vector);
  return {
    status: "Embedded",
    verdict: counted(vector.length, "feature"),
    rows: compared.sort((a, b) => b.similarity - a.similarity).map(similarityRow),
    hint: earlier.length
      ? "Cosine similarity to your earlier photos. At 1 they look the same to the model, and near 0 unrelated."
      : "Photos that look alike to the model get similar vectors. Choose another photo to compare it with this one.",
    extras: cells(vector),
    actions: [
      copyButton("Copy the vector", json),
      saveButton("Save as JSON", new Blob([json], { type: "application/json" }), photo, ".embedding.json"),
    ],
  };
}

const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);

/** It is 0 if either vector is all zeros. */
const cosineSimilarity = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b)) || 0;

function similarityRow({ photo, thumbnail, similarity }) {
  return row({ label: photo.name, value: similarity.toFixed(3), share: Math.max(similarity, 0), icon: thumbnail });
}

/** The square at the centre of the preview. */
function thumbnailOfPhoto() {
  const { naturalWidth: width, naturalHeight: height } = $("photo");
  const [side, pixels] = [Math.min(width, height), THUMBNAIL_PIXELS];
  const canvas = Object.assign(element("canvas", "thumbnail"), { width: pixels, height: pixels });
  canvas.getContext("2d").drawImage($("photo"), (width - side) / 2, (height - side) / 2, side, side, 0, 0, pixels, pixels);
  return canvas;
}

/** A picture of the vector, and its caption. */
function cells(vector) {
  const brightest = 2.5 * Math.sqrt(dot(vector, vector) / vector.length) || 1; // one outlier would dim all the others
  const grid = Object.assign(element("div", ""), { id: "vector", ariaHidden: true });
  for (const [index, value] of vector.slice(0, MAX_CELLS).entries()) {
    const cell = Object.assign(element("span", value < 0 ? "negative" : ""), { title: `${index}: ${number(value)}` });
    cell.style.opacity = Math.min(Math.abs(value) / brightest, 1);
    grid.append(cell);
  }
  const which = vector.length > MAX_CELLS ? `each of the first ${number(MAX_CELLS)} features` : "each feature";
  return [grid, element("p", "quiet", `A cell for ${which}: orange if positive, violet if negative.`)];
}
