export const $ = (id) => document.getElementById(id);

/** The one way in which this page makes elements. Strings become text nodes, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** A bar that page.css fills to `share`, from 0 to 1. */
export function bar(share) {
  const made = element("span", "bar");
  made.style.setProperty("--share", share);
  return made;
}

export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const milliseconds = (ms) => `${ms.toFixed(ms < 1 ? 3 : 1)} ms`;
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
