// The list beside the photo. Pointing at a row lights its part of the photo, and a click keeps it lit.

import { $, bar, element } from "./dom.js";
import { number } from "./format.js";

const ROWS_WHEN_FOLDED = 8;

let rows = [];
let isUnfolded = false;
let showsAllRows = false;
let onLight;
/** The positions of the row that was clicked, and of the one under the pointer or the keyboard's focus, or null. */
let pinned = null;
let pointed = null;

/**
 * `icon` goes before the label, and `detail` is a second `label` and `value` under the first. With `data`, the row is a
 * button that has those data attributes.
 */
export function row({ label, value, share, detail, icon, data }) {
  const cells = [
    element("span", "title", ...(icon ? [icon] : []), element("span", "label", label)),
    element("span", "number", value),
    ...(detail ? [element("span", "detail", element("bdi", "", detail.label)), element("span", "number", detail.value)] : []),
    ...(share === undefined ? [] : [bar(share)]),
  ];
  if (!data) return element("li", "", ...cells);
  const button = element("button", "", ...cells);
  Object.assign(button.dataset, data);
  return element("li", "", button);
}

/** An icon in the colour that the row's object has on the photo. */
export function swatch(colour, text = "") {
  const made = element("span", "swatch", text);
  made.style.setProperty("--colour", colour);
  return made;
}

/** Any element whose `data-position` is a row's position lights that row, so a label on the photo can too. */
export function showRows(newRows, view) {
  [rows, onLight, showsAllRows, pointed] = [newRows, view.onLight, Boolean(view.showsAllRows), null];
  if (pinned >= rows.length) pinned = null;
  if (!rows.length) isUnfolded = false;
  $("classes").replaceChildren(...rows);
  fold();
  light();
}

function fold() {
  const extra = showsAllRows ? 0 : rows.length - ROWS_WHEN_FOLDED;
  const isOpen = isUnfolded || showsAllRows;
  rows.forEach((each, position) => (each.hidden = !isOpen && position >= ROWS_WHEN_FOLDED));
  $("classes").classList.toggle("unfolded", isOpen);
  $("more").hidden = extra <= 0;
  $("more").ariaExpanded = isUnfolded;
  $("more").textContent = isUnfolded ? "Show fewer" : `Show ${number(extra)} more`;
}

function light() {
  if (!onLight) return;
  rows.forEach((each, position) => (each.firstChild.ariaPressed = position === pinned));
  onLight(pointed ?? pinned);
}

function positionOf(target) {
  const position = target.closest("[data-position]")?.dataset.position;
  return position === undefined ? null : Number(position);
}

/** A drag that selects text ends in a click too. */
const isSelectingIn = (target) => !getSelection().isCollapsed && target.closest(".line");

function point(position) {
  if (position === pointed) return;
  pointed = position;
  light();
}

function pin(position) {
  [pinned, pointed] = [position, null];
  light();
}

document.addEventListener("pointermove", ({ target, pointerType }) => pointerType === "touch" || point(positionOf(target)));
document.addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && point(positionOf(target)));
document.addEventListener("keydown", ({ key }) => key === "Escape" && pin(null));
document.addEventListener("click", ({ target }) => {
  const position = positionOf(target);
  if (position === null || isSelectingIn(target)) return;
  pin(position === pinned ? null : position);
  isUnfolded ||= position >= ROWS_WHEN_FOLDED;
  fold();
  rows[position].scrollIntoView({ block: "nearest" });
  $("frame").scrollIntoView({ block: "nearest" }); // on a phone, the list is under the photo
});

$("more").onclick = () => {
  isUnfolded = !isUnfolded;
  fold();
  if (!isUnfolded) return;
  rows[ROWS_WHEN_FOLDED].firstChild.focus({ preventScroll: true });
  $("classes").scrollTop = rows[ROWS_WHEN_FOLDED].offsetTop - $("classes").clientHeight / 4;
};
