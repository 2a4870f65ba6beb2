// The summary, with the layers that one launch computes grouped, and each group's share of the time.

import { $, bar, compact, element, milliseconds, percent } from "./dom.js";

const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);
const shape = (sizes) => sizes?.slice(1).join("×") ?? "";

/** `plan` is null if no GPU could run the model, and `trace` until a photo has been traced. */
export function showLayers(model, { summary, plan, trace }) {
  const onCpu = model.device === "cpu";
  const groups = group(summary.layers, (!onCpu && trace?.steps) || plan?.launches || [], onCpu && trace?.steps);
  const measure = trace ? "ms" : "macs";
  const total = sum(groups, measure) || 1;
  const largest = Math.max(...groups.map((each) => each[measure])) || 1;

  const rows = groups.map((each) => row(each, each[measure] / total, each[measure] / largest, trace));
  const towers = groups.map((each, index) => {
    const tower = bar(each[measure] / largest);
    tower.title = `${title(each)}: ${percent(each[measure] / total)}`;
    tower.onclick = () => {
      rows[index].open = true;
      rows[index].firstChild.focus();
    };
    return tower;
  });
  $("steps").replaceChildren(...rows);
  $("skyline").replaceChildren(...towers);
  $("measure").textContent = trace ? "Share of time" : "Share of MACs";
  $("facts").textContent = [
    `${summary.layers.length} layers${plan ? ` in ${plan.launches.length} GPU launches` : ""}`,
    `${compact(summary.total_params)} parameters`,
    `${compact(summary.macs)} MACs`,
  ].join(" · ");
  $("legend").textContent = !trace
    ? "Each step's arithmetic, from input to output."
    : `Each step's time, from input to output: ${milliseconds(total)} in all.` +
      (onCpu ? ` Traced on the CPU a layer at a time${plan ? ", and grouped as a GPU fuses them" : ""}.` : "");
  $("inside").hidden = false;
}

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
    .map((each) => ({ ...each, macs: sum(each.layers, "macs") }));
}

const title = ({ layers, kernel }) => layers[0]?.name ?? kernel;

function row(group, share, length, timed) {
  const { layers, kernel = "", config, ms } = group;
  const more = layers.length > 1 ? [element("span", "more", `+${layers.length - 1}`)] : [];
  const settings = Object.entries(config ?? {}).map(([name, value]) => `${name} ${value}`);
  const notes = [...(timed ? [milliseconds(ms)] : []), kernel, ...settings].filter(Boolean);
  return element(
    "details",
    "",
    element(
      "summary",
      "row",
      element("span", "name", title(group), ...more),
      ...cells(kernel, layers.at(-1)?.output_shape, sum(layers, "params"), group.macs),
      element("span", "share number", bar(length), percent(share)),
    ),
    ...layers.map((layer) =>
      element(
        "div",
        "row layer",
        element("span", "name", layer.name),
        ...cells(layer.type, layer.output_shape, layer.params, layer.macs),
      ),
    ),
    element("p", "quiet", notes.join(" · ")),
  );
}

const cells = (kind, output, params, macs) => [
  element("span", "wide quiet", kind),
  element("span", "wide quiet", shape(output)),
  element("span", "wide number", params ? compact(params) : ""),
  element("span", "number", macs ? compact(macs) : ""),
];
