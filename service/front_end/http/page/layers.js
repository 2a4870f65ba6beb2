// The summary, with the layers that one launch computes grouped, and each group's share of the time.

import { $, bar, compact, element, milliseconds, percent } from "./dom.js";
import { markChoice } from "./maps.js";

const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);
const shape = (sizes) => sizes?.slice(1).join("×") ?? "";

/** Rows are kept from one trace of a model to the next, and with them what is open and what has the focus. */
let table = { model: null, rows: new Map(), steps: [] };
/** Each layer's own row, which is kept likewise. */
const layerRows = new WeakMap();
/** Numbers sort with the largest first, and `place` from input to output. */
let order = { by: "place", reversed: false };

/** `summary` is missing until it has come, `plan` null if no GPU could run the model, and `trace` optional. */
export function showLayers(model, { summary, plan, trace }, { photo, tracing }) {
  $("inside").hidden = !summary;
  if (!summary) return;
  const onCpu = model.device === "cpu";
  const groups = group(summary.layers, (!onCpu && trace?.steps) || plan?.launches || [], onCpu && trace?.steps);
  const measure = trace ? "ms" : "macs";
  const total = sum(groups, measure) || 1;
  const largest = Math.max(...groups.map((each) => each[measure])) || 1;

  const [before, rows] = [table.model === model ? table.rows : new Map(), new Map()];
  const steps = groups.map((each, place) => {
    let key = title(each);
    while (rows.has(key)) key += "'"; // one kernel may be launched several times without layers
    const row = before.get(key) ?? element("details", "", element("summary", "row"));
    rows.set(key, row);
    return { ...each, place: -place, row, share: each[measure] / total, length: each[measure] / largest };
  });
  const focused = document.activeElement;
  for (const step of steps) fill(step, Boolean(trace));
  table = { model, rows, steps };
  arrange(focused);

  $("skyline").replaceChildren(...steps.map(tower));
  markChoice();
  $("measure").textContent = trace ? "Share of time" : "Share of MACs";
  $("facts").textContent = [
    `${summary.layers.length} layers${plan ? ` in ${plan.launches.length} GPU launches` : ""}`,
    `${compact(summary.trainable_params)} trainable parameters`,
    ...(summary.non_trainable_params ? [`${compact(summary.non_trainable_params)} moving statistics`] : []),
    `${compact(summary.macs)} MACs`,
  ].join(" · ");
  const isOfAnother = trace && ["name", "size", "lastModified"].some((fact) => trace.photo[fact] !== photo[fact]);
  $("trace").textContent = isOfAnother ? "Trace this photo" : "Trace again";
  if (tracing) $("legend").textContent = `Tracing ${photo.name}…`;
  else if (!trace) $("legend").textContent = "Each step's arithmetic, from input to output.";
  else {
    const slowest = steps.reduce((a, b) => (b.ms > a.ms ? b : a));
    $("legend").replaceChildren(
      `Trace of ${trace.photo.name}`,
      isOfAnother ? element("strong", "", ", an earlier photo") : "",
      `: ${milliseconds(total)} in all. The slowest step is `,
      element("strong", "", title(slowest)),
      `, at ${milliseconds(slowest.ms)}.`,
      onCpu ? ` Timed on the CPU a layer at a time${plan ? ", and grouped as a GPU fuses them" : ""}.` : "",
    );
  }
}

/** Puts the rows in the chosen order. */
function arrange(focused = document.activeElement) {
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
  arrange();
};

/** A group for each launch, and for each layer that no launch covers. `layerSteps` are the CPU's timings. */
function group(layers, launches, layerSteps) {
  const groups = launches.map(({ kernel, config, ms = 0 }) => ({ kernel, config, ms, layers: [] }));
  const owners = new Map(launches.flatMap((launch, index) => launch.layers.map((name) => [name, groups[index]])));
  let previous;
  for (const layer of layers) {
    if (!owners.has(layer.name)) {
      owners.set(layer.name, { ms: 0, layers: [] });
      groups.splice(groups.indexOf(previous) + 1, 0, owners.get(layer.name));
    }
    previous = owners.get(layer.name);
    previous.layers.push(layer);
  }
  for (const step of layerSteps || []) {
    if (owners.has(step.layers[0])) owners.get(step.layers[0]).ms += step.ms;
  }
  return groups
    .filter((each) => each.layers.length || each.ms)
    .map((each) => ({
      ...each,
      macs: sum(each.layers, "macs"),
      trainable: sum(each.layers, "trainable_params"),
      statistics: sum(each.layers, "non_trainable_params"),
    }));
}

const title = ({ layers, kernel }) => layers[0]?.name ?? kernel;

/** Has a click on `control` map the last of these layers, or the last before a pool leaves just one place. */
function choosing(control, layers) {
  const layer = layers.findLast(({ output_shape }) => output_shape?.slice(2).some((size) => size > 1)) ?? layers.at(-1);
  if (layer) control.dataset.layer = layer.name;
  return control;
}

function tower(step) {
  const made = choosing(bar(step.length), step.layers);
  made.title = `${title(step)}: ${percent(step.share)}`;
  made.onclick = () => {
    step.row.open = true;
    step.row.firstChild.focus();
  };
  return made;
}

function fill(step, timed) {
  const { row, layers, kernel = "", config, ms } = step;
  const more = layers.length > 1 ? [element("span", "more", `+${layers.length - 1}`)] : [];
  const settings = Object.entries(config ?? {}).map(([name, value]) => `${name} ${value}`);
  const notes = [...(timed ? [milliseconds(ms)] : []), kernel, ...settings].filter(Boolean);
  choosing(row.firstChild, layers).replaceChildren(
    element("span", "name", title(step), ...more),
    ...cells(kernel, layers),
    element("span", "share number", bar(step.length), percent(step.share)),
  );
  while (row.childNodes.length > 1) row.lastChild.remove();
  row.append(...layers.map(layerRow), element("p", "quiet", notes.join(" · ")));
}

function layerRow(layer) {
  if (!layerRows.has(layer)) {
    const made = element("button", "row layer", element("span", "name", layer.name), ...cells(layer.type, [layer]));
    layerRows.set(layer, choosing(made, [layer]));
  }
  return layerRows.get(layer);
}

function cells(kind, layers) {
  const count = (field) => (sum(layers, field) ? compact(sum(layers, field)) : "");
  return [
    element("span", "wide quiet", [kind, ...new Set(layers.map((layer) => layer.compute_type))].filter(Boolean).join(" · ")),
    element("span", "wide quiet", shape(layers.at(-1)?.output_shape)),
    element("span", "wide number", count("trainable_params")),
    element("span", "wide number", count("non_trainable_params")),
    element("span", "number", count("macs")),
  ];
}
