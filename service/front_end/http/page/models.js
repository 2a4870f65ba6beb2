// The menu of models: which one is chosen, and whether the server has it now. The page's URL keeps the choice.

import { $ } from "./dom.js";
import { setServerState } from "./notices.js";
import { poll } from "./polling.js";

/** The server's last list of models, or null while it gives none. */
let listing = null;
/** The chosen model's name. It is kept while the server lacks that model. */
let name = null;
let isLocked = false;
let notify;
/** Every description seen so far, by its JSON, so that an unchanged model is always the same object. */
const descriptions = new Map();

export const chosenName = () => name;

/** Calls `listener` with the chosen model, or null if it cannot be asked: after each poll and each user's action. */
export function onModelChange(listener) {
  notify = listener;
}

/** Starts polling, or starts again at once. */
export function connect() {
  listing = null;
  isLocked = false;
  setServerState({ status: "Connecting…", busy: true });
  notify(null, { isPoll: false });
  poll(onListing, onError);
}

function onListing(latest) {
  listing = { ...latest, models: latest.models.map(intern) };
  isLocked = false;
  name ??= firstChoice();
  notify(updateMenu(), { isPoll: true });
}

function onError({ status, message }) {
  listing = null;
  if (status === 401 && !isLocked) $("key").focus();
  isLocked = status === 401;
  setServerState(isLocked ? { status: "Locked", message } : { status: "No connection", message: `${message} Still trying…` });
  notify(null, { isPoll: true });
}

function intern(description) {
  const json = JSON.stringify(description);
  if (!descriptions.has(json)) descriptions.set(json, description);
  return descriptions.get(json);
}

/** The model that the URL names, if the server has it, and otherwise the server's first. */
function firstChoice() {
  const served = listing.models.map((model) => model.name);
  const inUrl = new URLSearchParams(location.search).get("model");
  return [...served, ...listing.loading].includes(inUrl) ? inUrl : (served[0] ?? null);
}

/** Returns the chosen model. If it cannot be asked, this says why and returns null. */
function updateMenu() {
  const { models, loading, fault } = listing;
  const names = [...new Set([...models.map((model) => model.name), ...(name ? [name] : [])])];
  if (JSON.stringify(names) !== JSON.stringify([...$("model").options].map(({ value }) => value))) {
    $("model").replaceChildren(...names.map((each) => new Option(each, each, false, each === name)));
  }
  $("model").disabled = !models.length;

  const chosen = (!fault && models.find((model) => model.name === name)) || null;
  if (chosen) setServerState(null);
  else if (fault) setServerState({ status: "Out of order", message: fault });
  else if (!name || loading.includes(name)) {
    setServerState({ status: `Waiting for ${name ?? "a model"} to load…`, busy: true });
  } else setServerState({ status: "Not loaded", message: `The server no longer has ${name}.` });
  return chosen;
}

$("model").onchange = ({ target }) => {
  name = target.value;
  history.replaceState(null, "", `?${new URLSearchParams({ model: name })}`);
  notify(listing && updateMenu(), { isPoll: false });
};
