// The threshold slider and the menu of tiles, and the predict requests that can answer for their values.

import { $ } from "./dom.js";
import { findsText } from "./text.js";

/**
 * A detector is asked at a lower threshold than the chosen one, and the page filters the reply as the slider moves.
 * The slider's minimum is fetched only when it is needed, because it can bring hundreds of boxes and their masks.
 */
const FETCHED_THRESHOLDS = [0.1, Number($("threshold").min)];
/** The menu also has the model's own default, and the side of its input, at which a tile is not resized. */
const TILE_SIDES = [320, 512, 640, 1024, 1280];
const MIN_TILE = 32;

/** The `threshold` and `tile` that the user has chosen, by model name. */
const chosen = new Map();
let shownModel = null;

export const chosenThreshold = (model) => chosen.get(model.name)?.threshold ?? model.threshold;
/** A tile's side in pixels, or 0 for none. */
export const chosenTile = (model) => (isDetector(model) ? (chosen.get(model.name)?.tile ?? model.tile ?? 0) : 0);

/** The route whose reply is exactly what the page shows. */
export function predictRoute(model) {
  if (model.heatmap) return "predict?heatmap=true";
  return routeAt(model, hasThreshold(model) ? chosen.get(model.name)?.threshold : undefined);
}

/** The routes whose replies hold the answer for the chosen options, the cheapest first. */
export function usableRoutes(model) {
  const lower = canFilter(model) ? FETCHED_THRESHOLDS.filter((each) => each <= chosenThreshold(model)) : [];
  return lower.length ? lower.map((each) => routeAt(model, each)) : [predictRoute(model)];
}

/**
 * Whether a lower threshold only adds to the end of the list, as it does when only a better box can suppress another.
 * Weak boxes change how tiles are merged and how lines are ordered, and in a pipeline each costs a second run.
 */
const canFilter = (model) => isDetector(model) && !model.then && !chosenTile(model) && !findsText(model);

/** The detections that the server would return at `threshold`, from a usable route's. It compares in float32. */
export function aboveThreshold(detections, model, threshold) {
  return canFilter(model) ? detections.filter(({ score }) => score > Math.fround(threshold)) : detections;
}

/** Shows the controls that `model` has. `model` may be null. */
export function showOptions(model) {
  if (model !== shownModel && isDetector(model)) $("tile").replaceChildren(...tileMenu(model));
  shownModel = model;
  $("tile-label").hidden = !isDetector(model);
  $("threshold-label").hidden = !hasThreshold(model);
  if (!hasThreshold(model)) return;
  const value = chosenThreshold(model);
  $("threshold").value = value;
  $("threshold-value").textContent = value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });
}

export function onOptionChange(listener) {
  for (const name of ["threshold", "tile"]) {
    $(name).oninput = ({ target }) => {
      chosen.set(shownModel.name, { ...chosen.get(shownModel.name), [name]: Number(target.value) });
      listener();
    };
  }
}

function tileMenu(model) {
  const own = [Math.max(...model.preprocessing.size), model.tile, chosenTile(model)].filter((side) => side >= MIN_TILE);
  const sides = [...new Set([0, ...TILE_SIDES, ...own])].sort((a, b) => a - b);
  return sides.map((side) => new Option(side ? `${side} px` : "Off", side, false, side === chosenTile(model)));
}

/** With the chosen tiles. Without a `threshold`, the server uses the model's own. */
function routeAt(model, threshold) {
  const query = new URLSearchParams(threshold === undefined ? {} : { threshold });
  if (chosenTile(model) !== (model.tile ?? 0)) query.set("tile", chosenTile(model));
  return query.size ? `predict?${query}` : "predict";
}

const isDetector = (model) => model?.task === "detection";
const hasThreshold = (model) => typeof model?.threshold === "number";
