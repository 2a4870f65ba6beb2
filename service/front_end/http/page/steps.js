// Groups a model's layers into the table's steps: one for each GPU launch, and one for each layer that no launch covers.
// If the graph is cut, one last step stands for all that onnxruntime runs on the host.

export const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);

/** The layer at which a step starts, or its kernel if it has no layers, as decoding has none. */
export const stepName = ({ cut, layers, kernel }) => cut?.layer ?? layers[0]?.name ?? kernel;

export function groupIntoSteps({ summary, plan, trace }, onCpu) {
  const isOnHost = (layer) => layer.type === "Host";
  const timings = trace?.steps.filter((step) => !step.cut);
  const launches = (!onCpu && timings) || plan?.launches || [];
  const steps = groupByLaunch(summary.layers.filter((layer) => !isOnHost(layer)), launches, (onCpu && timings) || []);
  if (summary.cut) {
    const ms = sum(trace?.steps.filter((step) => step.cut) ?? [], "ms"); // each of a pipeline's networks may be cut
    steps.push({ kernel: "onnxruntime", cut: summary.cut, ms, layers: summary.layers.filter(isOnHost) });
  }
  return steps
    .filter((step) => step.layers.length || step.ms)
    .map((step) => ({
      ...step,
      macs: sum(step.layers, "macs"),
      trainable: sum(step.layers, "trainable_params"),
      statistics: sum(step.layers, "non_trainable_params"),
    }));
}

/** A GPU's trace times each launch. The CPU's gives `layerTimings`, which are summed over the plan's launches. */
function groupByLaunch(layers, launches, layerTimings) {
  const steps = launches.map(({ kernel, config, ms = 0 }) => ({ kernel, config, ms, layers: [] }));
  const stepOfLayer = new Map(launches.flatMap((launch, index) => launch.layers.map((name) => [name, steps[index]])));
  let previous;
  for (const layer of layers) {
    if (!stepOfLayer.has(layer.name)) {
      stepOfLayer.set(layer.name, { ms: 0, layers: [] });
      steps.splice(steps.indexOf(previous) + 1, 0, stepOfLayer.get(layer.name));
    }
    previous = stepOfLayer.get(layer.name);
    previous.layers.push(layer);
  }
  for (const { layers: [name], ms } of layerTimings) {
    if (stepOfLayer.has(name)) stepOfLayer.get(name).ms += ms;
  }
  return steps;
}
