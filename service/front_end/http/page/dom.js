// Makes and finds elements. Strings always become text nodes, so a label or a file's name is never read as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** A bar that page.css fills to `share`, from 0 to 1. */
export function bar(share) {
  const made = element("span", "bar");
  made.style.setProperty("--share", share);
  return made;
}

/** Lays an element over a part of the photo. The box's sides are fractions of the photo's width and height. */
export function placeOnPhoto(overlay, [left, top, right, bottom]) {
  for (const [side, fraction] of Object.entries({ left, top, width: right - left, height: bottom - top })) {
    overlay.style[side] = `${100 * fraction}%`;
  }
}
