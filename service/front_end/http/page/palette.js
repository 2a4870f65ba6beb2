// The colours of a detector's classes. `--draw` uses the same ones: see models/images/boxes.py.

/** Evenly spread in OKLab, and light enough for dark text. */
export const PALETTE = [
  "#ffff00", "#ee00ff", "#009933", "#ff3300", "#ccccff", "#3377ff", "#aa7700", "#77bb99", "#ff9955", "#ff88cc",
  "#55ff88", "#448899", "#ff0099", "#bb6688", "#66ffff", "#aa88ff", "#22cc00", "#00bbff", "#cccc11", "#ffddaa",
];

/**
 * Maps each class index to a colour. A class takes the colour at its index, or the next one that is free, so classes
 * share a colour only if the photo has more of them than the palette has colours.
 */
export function classColours(indices) {
  const [colours, taken] = [new Map(), new Set()];
  for (const index of new Set(indices)) {
    if (taken.size === PALETTE.length) taken.clear();
    let slot = ((index % PALETTE.length) + PALETTE.length) % PALETTE.length; // a file may give -1
    while (taken.has(slot)) slot = (slot + 1) % PALETTE.length;
    taken.add(slot);
    colours.set(index, PALETTE[slot]);
  }
  return colours;
}
