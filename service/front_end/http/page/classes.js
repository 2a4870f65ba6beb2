// The views of a classifier's classes and of a regression's values.

import { counted, number, percent, shortLabel, smallPercent } from "./format.js";
import { row } from "./rows.js";

/** A click on a row shows that class's map: see maps.js. */
export function classificationView({ predictions }) {
  const [best] = predictions;
  const format = best.score < 0.01 ? smallPercent : percent; // SigLIP's scores can all be tiny
  return {
    status: `${format(best.score)} sure`,
    verdict: shortLabel(best.label),
    rows: predictions.map(({ index, label, score }) => row({ label, value: format(score), share: score, data: { index } })),
    slider: { name: "Heat map" },
    hint: "Click a class, or a layer below, for its map. The frame is what the model saw.",
  };
}

/** Values have no common scale, so they get no bars. */
export function regressionView({ predictions }) {
  return {
    status: "Measured",
    verdict: predictions.length === 1 ? number(predictions[0].score) : counted(predictions.length, "value"),
    rows: predictions.map(({ label, score }) => row({ label, value: number(score) })),
  };
}
