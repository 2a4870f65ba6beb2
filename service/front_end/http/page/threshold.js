// The threshold slider, and the predict requests that can answer for its value.

import { $ } from "./dom.js";

/**
 * A detector is asked at a lower threshold than the chosen one, and the page filters the reply as the slider moves.
 * The slider's minimum is fetched only when it is needed, because it can bring hundreds of boxes and their masks.
 */
const FETCHED_THRESHOLDS = [0.1, Number($("threshold").min)];

/** What the user has chosen, by model name. */
const chosen = new Map();
let shownModel = null;

export const chosenThreshold = (model) => chosen.get(model.name) ?? model.threshold;

/** The route whose reply is exactly what the page shows. */
export function predictRoute(model) {
  if (model.heatmap) return "predict?heatmap=true";
  return chosen.has(model.name) && hasThreshold(model) ? routeAt(chosen.get(model.name)) : "predict";
}

/** The routes whose replies hold the answer for the chosen threshold, the cheapest first. */
export function usableRoutes(model) {
  const lower = model.task === "detection" ? FETCHED_THRESHOLDS.filter((each) => each <= chosenThreshold(model)) : [];
  return lower.length ? lower.map(routeAt) : [predictRoute(model)];
}

/**
 * The detections that the server would return at `threshold`, from those that it returned at a lower one. Only a
 * better box can suppress another, so lowering the threshold only adds to the end of the list. The server compares
 * in float32.
 */
export const aboveThreshold = (detections, threshold) => detections.filter(({ score }) => score > Math.fround(threshold));

/** Shows the slider if `model` has a threshold. `model` may be null. */
export function showThreshold(model) {
  shownModel = model;
  $("threshold-label").hidden = !hasThreshold(model);
  if (!hasThreshold(model)) return;
  const value = chosenThreshold(model);
  $("threshold").value = value;
  $("threshold-value").textContent = value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });
}

export function onThresholdChange(listener) {
  $("threshold").oninput = ({ target }) => {
    chosen.set(shownModel.name, target.valueAsNumber);
    listener();
  };
}

const hasThreshold = (model) => typeof model?.threshold === "number";
const routeAt = (threshold) => `predict?threshold=${threshold}`;
