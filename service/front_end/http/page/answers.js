// Shows predict's reply. Each task has a view, which turns a result into the parts of the page.

import { classificationView, regressionView } from "./classes.js";
import { detectionView } from "./detections.js";
import { $, element } from "./dom.js";
import { embeddingView } from "./embedding.js";
import { milliseconds } from "./format.js";
import { imageView } from "./image.js";
import { showMap } from "./maps.js";
import { showRows } from "./rows.js";
import { segmentationView } from "./segmentation.js";
import { textView } from "./text.js";

/**
 * A view takes the result and `{ model, photo, threshold }`. It returns `status` and `verdict`, and any of these:
 *   rows          the list's items, from rows.js
 *   showsAllRows  whether the list scrolls, and is never folded
 *   onLight       called with the position of the row that the user points at, or null
 *   overlays      elements to lay over the photo
 *   onResize      called once the overlays are on the page, and whenever the photo's size on screen changes
 *   hasTags       whether the overlays have tags, which a checkbox hides
 *   slider        the `name`, and optionally the `start`, of the slider that sets `--blend` for the overlays
 *   extras        elements to show under the list
 *   actions       buttons
 *   warnings      in place of the result's own
 *   hint          a sentence on how to read or use the answer
 */
const VIEWS = {
  classification: classificationView,
  regression: regressionView,
  detection: detectionView,
  segmentation: segmentationView,
  embedding: embeddingView,
  image: imageView,
  text: textView,
};

let shown = {};

/** Returns the words for the status line. */
export function showAnswer({ results: [result], timing_ms }, context) {
  const view = VIEWS[context.model.task](result, context);
  render({ warnings: result.warnings, ...view, timings: timing_ms });
  showMap(result);
  return view.status;
}

export const clearAnswer = () => render({});

function render(parts) {
  const { verdict, hint, slider, rows = [], overlays = [], extras = [], actions = [], warnings = [], timings = {} } = parts;
  shown = parts;
  $("verdict").replaceChildren(verdict ?? "");
  $("hint").textContent = hint ?? "";
  if (slider && slider.name !== $("blend-name").textContent) resetSlider(slider);
  $("blend-label").hidden = !slider;
  $("tags-label").hidden = !parts.hasTags;
  $("overlays").replaceChildren(...overlays);
  $("extras").replaceChildren(...extras);
  $("actions").replaceChildren(...actions);
  $("warnings").replaceChildren(...warnings.map((text) => element("li", "", text)));
  $("timings").replaceChildren(...Object.entries(timings).map(timing));
  parts.onResize?.();
  showRows(rows, parts);
}

const timing = ([stage, ms]) => element("div", "", element("dt", "", stage), element("dd", "", milliseconds(ms)));

function resetSlider({ name, start = 80 }) {
  $("blend-name").textContent = name;
  $("blend").value = start;
  applySlider();
}

const applySlider = () => document.body.style.setProperty("--blend", $("blend").value / 100);

$("blend").oninput = applySlider;
new ResizeObserver(() => shown.onResize?.()).observe($("frame"));
