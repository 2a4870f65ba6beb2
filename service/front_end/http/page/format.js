// Numbers and labels as the page writes them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const number = formatter({ maximumSignificantDigits: 5 });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
/** For shares that `percent` would round to 0.0%. */
export const smallPercent = formatter({ style: "percent", maximumSignificantDigits: 2 });
export const milliseconds = (ms) => `${ms.toFixed(ms < 1 ? 3 : 1)} ms`;
export const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;

/** The first of a label's synonyms, which ImageNet's labels list. */
export const shortLabel = (label) => label.split(", ")[0];
