// A classifier's Grad-CAM or saliency map. A click on an element with `data-index`, `data-layer` or `data-method`
// chooses the class, the layer or the method. The map is drawn over the photo, and again in a chosen layer's row.

import { $, element } from "./dom.js";
import { shortLabel } from "./format.js";
import { drawHeatmap } from "./heatmap.js";
import { MAX_RETRIES, upload } from "./upload.js";

const CONTROLS = "[data-index], [data-layer], [data-method]";
const METHODS = { gradcam: "Grad-CAM", saliency: "Saliency" };
/** The top class, at the layer that the head pools. */
const DEFAULT_CHOICE = { index: null, layer: null, method: "gradcam" };

/** The figure that moves into the chosen layer's row. */
const rowFigure = $("layer-map");
const inBothFigures = (selector) => [$("figure"), rowFigure].map((figure) => figure.querySelector(selector));
const [canvases, captions, titles, retryButtons] = [".heat", "figcaption", ".map-title", ".map-retry"].map(inBothFigures);

let choice = DEFAULT_CHOICE;
/** The `model` and `photo` in view, and their `result` once it has come. */
let subject = {};
/** Separate from the page's other requests, so that a click never restarts a trace. */
let fetching = new AbortController();
/** Why the chosen map could not be fetched, or null. */
let lastError = null;
let retries = 0;

export const hasMaps = (model) => model.task === "classification" && !model.why_no_images;

/** Removes the map. The same model's next photo keeps the layer and the method, unless the server refused them. */
export function resetMap(model, photo) {
  const wasRefused = lastError && !lastError.isTemporary;
  const kept = model === subject.model && !wasRefused ? choice : DEFAULT_CHOICE;
  subject = { model, photo };
  choose({ ...kept, index: null });
}

/** Shows the chosen map for a result that has just arrived, if it is a classifier's. */
export function showMap(result) {
  if (!hasMaps(subject.model)) return;
  subject.result = result;
  update();
}

/** Fetches the map again if an outage made it fail. Call it when the server is known to be up. */
export function retryMap() {
  if (lastError?.isTemporary && retries < MAX_RETRIES) update({ isRetry: true });
}

/** Marks the controls that stand for the choice, and puts the map in its layer's row. Call it after making rows. */
export function markChoice() {
  const current = effectiveChoice();
  let layerRow = null;
  for (const control of document.querySelectorAll(CONTROLS)) {
    const isChosen = Object.entries(control.dataset).every(([name, value]) => current[name] === value);
    control.ariaCurrent = isChosen;
    if (isChosen) layerRow ??= control.closest("details");
  }
  rowFigure.hidden = !(layerRow && subject.result);
  if (rowFigure.hidden) return;
  rowFigure.querySelector("img").src = $("photo").src;
  if (rowFigure.parentElement !== layerRow) layerRow.append(rowFigure);
}

/** The choice with its class filled in. Saliency has no layer. */
function effectiveChoice() {
  const { index, layer, method } = choice;
  const best = subject.result ? String(subject.result.predictions[0].index) : null;
  return { index: index ?? best, layer: method === "gradcam" ? layer : null, method };
}

function choose(change) {
  choice = { ...choice, ...change };
  update();
}

/** Hides the old map at once, and fetches the chosen one. A reply that is no longer wanted is never drawn. */
async function update({ isRetry = false } = {}) {
  fetching.abort();
  const { signal } = (fetching = new AbortController());
  retries = isRetry ? retries + 1 : 0;
  lastError = null;
  const { model, photo, result } = subject;
  const { index, layer, method } = effectiveChoice();
  markChoice();
  $("methods").hidden = !result;
  $("map-reset").hidden = Object.keys(DEFAULT_CHOICE).every((name) => choice[name] === DEFAULT_CHOICE[name]);
  if (!result) return setState("");

  const prediction = result.predictions.find((each) => String(each.index) === index);
  const what = [METHODS[method], " for ", element("strong", "", shortLabel(prediction.label))];
  const at = (name) => (name && method === "gradcam" ? [" at ", element("strong", "name", name)] : []);
  if (result.heatmap && prediction === result.predictions[0] && method === "gradcam" && !layer) {
    return draw(result.heatmap, [...what, " at the layer that the head pools"]); // it came with the answer
  }
  setState("busy", "Computing ", ...what, ...at(layer), "…");
  const query = new URLSearchParams(Object.entries({ target: index, layer, method }).filter(([, value]) => value));
  try {
    const [map] = (await upload(model, `explain?${query}`, photo, signal)).results;
    if (!signal.aborted) draw(map, [...what, ...at(map.layer)]);
  } catch (error) {
    if (signal.aborted) return;
    lastError = error;
    setState(error.isTemporary ? "failed" : "refused", "No ", ...what, ...at(layer), `: ${error.message}`);
  }
}

function draw({ values, range, box, method }, title) {
  const notes = [`${values.length}×${values[0].length}`];
  if (method === "saliency") {
    values = values.map((row) => row.map(Math.sqrt)); // or a few steep pixels would leave all the others dark
    notes.push("on a square-root scale");
  }
  if (method === "gradcam" && range[1] === 0) notes.push("and no place speaks for this class");
  else if (values.every((row) => row.every((value) => value === 0))) notes.push("the same everywhere");
  drawHeatmap(canvases, { values, box });
  setState("drawn", ...title, `, ${notes.join(", ")}`);
}

/** `state` is "busy", "drawn", "refused", "failed", or empty for no map. `words` are the caption's text and elements. */
function setState(state, ...words) {
  for (const canvas of canvases) canvas.hidden = state !== "drawn";
  for (const button of retryButtons) button.hidden = state !== "failed";
  for (const caption of captions) caption.className = state;
  for (const title of titles) title.replaceChildren(...words.map((word) => word.cloneNode?.(true) ?? word));
}

/** Closes a row of the table, and drops its map if it has it. */
function closeRow(row) {
  row.open = false;
  row.firstChild.focus();
  if (row.contains(rowFigure)) choose({ layer: null });
}

document.addEventListener("click", ({ target }) => {
  const control = target.closest(CONTROLS);
  if (!control || control.matches("[open] > summary")) return; // that click closes the row
  const { top } = control.getBoundingClientRect();
  choose({ ...(control.dataset.layer && { method: "gradcam" }), ...control.dataset });
  if (!control.dataset.layer) return $("figure").scrollIntoView({ block: "nearest" }); // a phone may have scrolled past it
  scrollBy(0, control.getBoundingClientRect().top - top); // the map may have left a row above this one
  requestAnimationFrame(() => rowFigure.scrollIntoView({ block: "nearest" })); // once the row has opened
});
document.addEventListener("keydown", ({ key, target }) => {
  const row = key === "Escape" && (target.closest("details[open]") ?? rowFigure.closest("details[open]"));
  if (row) closeRow(row);
});
$("map-close").onclick = () => closeRow(rowFigure.parentElement);
$("map-reset").onclick = () => choose(DEFAULT_CHOICE);
for (const button of retryButtons) button.onclick = () => update();
