// The table of a model's steps, and the bar chart above it. A step's row opens to show its layers.

import { $, bar, element } from "./dom.js";
import { compact, counted, milliseconds, percent } from "./format.js";
import { hasMaps, markChoice } from "./maps.js";
import { groupIntoSteps, stepName, sum } from "./steps.js";

/** Rows are reused from one trace of a model to the next, so they stay open and keep the focus. */
let table = { model: null, rows: new Map(), steps: [] };
/** Each layer's own row, which is reused likewise. */
const layerRows = new WeakMap();
/** Numbers sort with the largest first, and `place` from input to output. */
let order = { by: "place", reversed: false };

/** `summary` is missing until it has come, `plan` is null if no GPU could run the model, and `trace` is optional. */
export function showLayers(model, report, { photo, tracing }) {
  const { summary, plan, trace } = report;
  $("inside").hidden = !summary;
  if (!summary) return;
  const groups = groupIntoSteps(report, model.device === "cpu");
  const measure = trace ? "ms" : "macs";
  const total = sum(groups, measure) || 1;
  const largest = Math.max(...groups.map((step) => step[measure])) || 1;

  const [oldRows, rows] = [table.model === model ? table.rows : new Map(), new Map()];
  const steps = groups.map((step, place) => {
    let key = stepName(step);
    while (rows.has(key)) key += "'"; // one kernel may be launched several times without layers
    const row = oldRows.get(key) ?? element("details", "", element("summary", "row"), element("div", ""));
    rows.set(key, row);
    return { ...step, place: -place, row, share: step[measure] / total, length: step[measure] / largest };
  });
  table = { model, rows, steps };
  const focused = document.activeElement;
  for (const step of steps) fillRow(step, Boolean(trace), mapHint(model, photo));
  sortRows(focused);
  $("skyline").replaceChildren(...steps.map(chartBar));
  markChoice();

  $("measure").textContent = trace ? "Share of time" : "Share of MACs";
  $("facts").textContent = facts(summary, plan);
  $("cut").textContent = summary.cut ? describeCut(summary.cut) : "";
  $("trace").textContent = trace && !isSameFile(trace.photo, photo) ? "Trace this photo" : "Trace again";
  if (tracing) $("legend").textContent = `Tracing ${photo.name}…`;
  else if (trace) $("legend").replaceChildren(...traceLegend(report, photo));
  else $("legend").textContent = "Each step's arithmetic, from input to output.";
}

const isSameFile = (a, b) => ["name", "size", "lastModified"].every((field) => a[field] === b[field]);

function facts(summary, plan) {
  return [
    counted(summary.layers.length, "layer") + (plan ? ` in ${counted(plan.launches.length, "GPU launch", "GPU launches")}` : ""),
    `${compact(summary.trainable_params)} trainable parameters`,
    ...(summary.non_trainable_params ? [`${compact(summary.non_trainable_params)} moving statistics`] : []),
    `${compact(summary.macs)} MACs${table.model.then ? " for one photo and one region" : ""}`,
  ].join(" · ");
}

function describeCut({ layer, reason, host_nodes, device_share }) {
  const shares = `${percent(device_share)} of the MACs can run on a GPU, and onnxruntime runs the other`;
  return `Cut at ${layer} (${reason}): ${shares} ${counted(host_nodes, "node")} on the host.`;
}

/** A model may run each photo at a size of its own, while the summary is always at the model's usual size. */
function sizeNote({ layers: [first] }, trace) {
  const traced = trace.steps.find(({ layers }) => layers.includes(first?.name))?.input_shapes[0];
  const [photoSize, tableSize] = [traced, first?.input_shapes[0]].map(shapeText);
  if (!traced || photoSize === tableSize) return "";
  return ` This photo ran at ${photoSize}, while the table's outputs and MACs are for ${tableSize}.`;
}

function traceLegend({ summary, plan, trace }, photo) {
  const slowest = table.steps.reduce((a, b) => (b.ms > a.ms ? b : a));
  const howTimed = ` Timed on the CPU a layer at a time${plan ? ", and grouped as a GPU fuses them" : ""}.`;
  return [
    `Trace of ${trace.photo.name}`,
    isSameFile(trace.photo, photo) ? "" : element("strong", "", ", an earlier photo"),
    `: ${milliseconds(sum(table.steps, "ms"))} in all. The slowest step is `,
    element("strong", "", slowest.cut ? "the host's part" : stepName(slowest)),
    `, at ${milliseconds(slowest.ms)}.`,
    table.model.device === "cpu" ? howTimed : "",
    sizeNote(summary, trace),
    table.model.then ? " Each network ran once, on the whole photo, which stands in for one region." : "",
  ];
}

/** Why an open row shows no map, if it doesn't. */
function mapHint(model, photo) {
  if (model.then) return null;
  if (!hasMaps(model)) return "Only a classifier of photos has Grad-CAM maps of its layers.";
  return photo ? null : "Choose a photo to see this layer's Grad-CAM map.";
}

function sortRows(focused = document.activeElement) {
  const { by, reversed } = order;
  const sorted = table.steps.toSorted((a, b) => (reversed ? a[by] - b[by] : b[by] - a[by]));
  $("steps").replaceChildren(...sorted.map(({ row }) => row));
  if ($("steps").contains(focused)) focused.focus({ preventScroll: true }); // moving an element blurs it
  $("columns").classList.toggle("reversed", reversed);
  for (const button of $("columns").querySelectorAll("button")) button.ariaPressed = button.value === by;
}

$("columns").onclick = ({ target: { value: by } }) => {
  if (!by) return;
  order = { by, reversed: by === order.by && !order.reversed };
  sortRows();
};

/** Makes a click on `control` show the map of the last of `layers` whose output has more than one pixel. */
function mapOnClick(control, layers) {
  const layer = layers.findLast(({ output_shape }) => output_shape?.slice(2).some((size) => size > 1)) ?? layers.at(-1);
  if (layer && hasMaps(table.model)) control.dataset.layer = layer.name;
  return control;
}

function chartBar(step) {
  const made = mapOnClick(bar(step.length), step.layers);
  made.title = `${stepName(step)}: ${percent(step.share)}`;
  made.classList.toggle("host", Boolean(step.cut));
  made.onclick = () => {
    step.row.open = true;
    step.row.firstChild.focus();
  };
  return made;
}

function fillRow(step, isTimed, hint) {
  const { row, layers, kernel = "", config, cut, ms } = step;
  const [heading, body] = row.children;
  const badge = cut ? `${counted(cut.host_nodes, "node")} on the host` : layers.length > 1 && `+${layers.length - 1}`;
  const settings = Object.entries(config ?? {}).map(([name, value]) => `${name} ${value}`);
  const notes = [isTimed && milliseconds(ms), kernel, cut?.reason, ...settings].filter(Boolean);
  row.classList.toggle("host", Boolean(cut));
  mapOnClick(heading, layers).replaceChildren(
    element("span", "name", stepName(step), badge ? element("span", "more", badge) : ""),
    ...cells(kernel, layers),
    element("span", "share number", bar(step.length), percent(step.share)),
  );
  body.replaceChildren(...layers.map(layerRow), element("p", "quiet", notes.join(" · ")));
  if (hint && layers.length) body.append(element("p", "quiet map-hint", hint));
}

function layerRow(layer) {
  if (!layerRows.has(layer)) {
    const name = element("span", "name", layer.name);
    const made = element(hasMaps(table.model) ? "button" : "div", "row layer", name, ...cells(layer.type, [layer]));
    layerRows.set(layer, mapOnClick(made, [layer]));
  }
  return layerRows.get(layer);
}

/** Without the batch axis. A size of 0 stands for one that depends on the data. */
const shapeText = (shape = []) => shape.slice(1).map((size) => size || "?").join("×");

function cells(kind, layers) {
  const count = (field) => (sum(layers, field) ? compact(sum(layers, field)) : "");
  const types = new Set(layers.map((layer) => layer.compute_type));
  return [
    element("span", "wide quiet kind", [kind, ...types].filter(Boolean).join(" · ")),
    element("span", "wide quiet shape", shapeText(layers.at(-1)?.output_shape)),
    element("span", "wide number", count("trainable_params")),
    element("span", "wide number", count("non_trainable_params")),
    element("span", "number", count("macs")),
  ];
}
