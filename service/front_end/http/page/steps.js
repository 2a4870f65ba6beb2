// Groups a model's layers into the table's steps: one for each GPU launch, and one for each layer that no launch covers.

export const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);

/** A step's first layer, or its kernel if it has no layers, as decoding has none. */
export const stepName = ({ layers, kernel }) => layers[0]?.name ?? kernel;

/** A GPU's trace times each launch. The CPU's times each layer, so those times are summed over the plan's launches. */
export function groupIntoSteps({ summary, plan, trace }, onCpu) {
  const launches = (!onCpu && trace?.steps) || plan?.launches || [];
  const steps = launches.map(({ kernel, config, ms = 0 }) => ({ kernel, config, ms, layers: [] }));
  const stepOfLayer = new Map(launches.flatMap((launch, index) => launch.layers.map((name) => [name, steps[index]])));
  let previous;
  for (const layer of summary.layers) {
    if (!stepOfLayer.has(layer.name)) {
      stepOfLayer.set(layer.name, { ms: 0, layers: [] });
      steps.splice(steps.indexOf(previous) + 1, 0, stepOfLayer.get(layer.name));
    }
    previous = stepOfLayer.get(layer.name);
    previous.layers.push(layer);
  }
  for (const timed of (onCpu && trace?.steps) || []) {
    if (stepOfLayer.has(timed.layers[0])) stepOfLayer.get(timed.layers[0]).ms += timed.ms;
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
