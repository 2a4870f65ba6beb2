// Which map lies over the photo. Any element with `data-index`, `data-layer` or `data-method` chooses it when clicked.

import { shortLabel } from "./answers.js";
import { $, element } from "./dom.js";
import { drawHeatmap } from "./heatmap.js";
import { send } from "./photo.js";

const CONTROLS = "[data-index], [data-layer], [data-method]";
const METHODS = { gradcam: "Grad-CAM", saliency: "Saliency" };
/** The top class, at the layer that the head pools. */
const DEFAULT = { index: null, layer: null, method: "gradcam" };

let choice = DEFAULT;
/** The `model` and `photo` in view, and the `result` of the one for the other once it has come. */
let subject = {};
/** Apart from the page's other work, so that a click never restarts a trace. */
let mapping = new AbortController();

/** Takes the map away. A layer and a method are kept for the same model's next photo, but a class is not. */
export function forgetMap(model, photo) {
  const kept = model === subject.model ? choice : DEFAULT;
  subject = { model, photo };
  choose({ ...kept, index: null });
}

/** Maps the chosen class of a result that has just been shown. */
export function showMap(result) {
  subject.result = result;
  update();
}

/** Marks the controls that stand for the choice. Call it after making new ones. */
export function markChoice() {
  const current = question();
  for (const control of document.querySelectorAll(CONTROLS)) {
    control.ariaCurrent = Object.entries(control.dataset).every(([name, value]) => current[name] === value);
  }
}

const isClassified = () => Boolean(subject.result) && subject.model.task === "classification";

/** The choice as the server takes it, in strings. */
function question() {
  const { index, layer, method } = choice;
  const best = isClassified() ? String(subject.result.predictions[0].index) : null;
  return { index: index ?? best, layer: method === "gradcam" ? layer : null, method };
}

function choose(change) {
  choice = { ...choice, ...change };
  update();
}

/** The old map goes at once, and a reply that is no longer wanted is never drawn. */
async function update() {
  mapping.abort();
  const { signal } = (mapping = new AbortController());
  const { model, photo, result } = subject;
  const { index, layer, method } = question();
  const isChosen = Object.keys(DEFAULT).some((name) => choice[name] !== DEFAULT[name]);
  markChoice();
  $("heat").hidden = $("map-retry").hidden = true;
  $("methods").hidden = !isClassified();
  $("map-reset").hidden = !isChosen;
  $("figure").classList.toggle("chosen", isChosen && Boolean(result));
  if (!result || !(isClassified() || layer)) return caption("");

  const chosen = result.predictions?.find((each) => String(each.index) === index);
  const what = [METHODS[method], ...(chosen ? [" for ", element("strong", "", shortLabel(chosen.label))] : [])];
  const at = (name) => (name && method === "gradcam" ? [" at ", element("strong", "name", name)] : []);
  if (result.heatmap && chosen === result.predictions[0] && method === "gradcam" && !layer) {
    return draw(result.heatmap, [...what, " at the layer that the head pools"]); // it came with the answer
  }
  caption("busy", "Computing ", ...what, ...at(layer), "…");
  const query = new URLSearchParams(Object.entries({ target: index, layer, method }).filter(([, value]) => value));
  try {
    const [map] = (await send(model, `explain?${query}`, photo, signal)).results;
    if (!signal.aborted) draw(map, [...what, ...at(map.layer)]);
  } catch (error) {
    if (signal.aborted) return;
    caption("refused", "No ", ...what, ...at(layer), `: ${error.message}`);
    $("map-retry").hidden = !error.passing; // never unasked, as this request might be what brings the server down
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
  drawHeatmap($("heat"), { values, box });
  caption("drawn", ...title, `, ${notes.join(", ")}`);
  $("heat").hidden = false;
}

function caption(state, ...words) {
  $("map-caption").className = state;
  $("map-title").replaceChildren(...words);
}

document.addEventListener("click", ({ target }) => {
  const change = target.closest(CONTROLS)?.dataset;
  if (change) choose({ ...(change.layer && { method: "gradcam" }), ...change });
});
$("map-retry").onclick = update;
$("map-reset").onclick = () => choose(DEFAULT);

// The layers lie far below the photo, so a chosen map follows the reader down the page.
new IntersectionObserver(
  (entries) => $("figure").classList.toggle("away", entries.at(-1).intersectionRatio < 0.5),
  { threshold: 0.5 },
).observe($("figure").parentElement);
