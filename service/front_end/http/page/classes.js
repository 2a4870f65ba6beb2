// The views of a classifier's classes and of a regression's values.

import { counted, number, percent, shortLabel, smallPercent } from "./format.js";
import { row } from "./rows.js";

/** Sigmoid scores need not sum to 1, so a photo may fit no class. Under this score, the best is not the headline. */
const MIN_HEADLINE_SCORE = 1e-4;

/** A click on a row shows that class's map: see maps.js. */
export function classificationView({ predictions }) {
  const [best] = predictions;
  const format = best.score < 0.01 ? smallPercent : percent; // SigLIP's scores can all be tiny
  const isMatch = best.score >= MIN_HEADLINE_SCORE;
  return {
    status: isMatch ? `${format(best.score)} sure` : "Scored",
    verdict: isMatch ? shortLabel(best.label) : "No good match",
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
