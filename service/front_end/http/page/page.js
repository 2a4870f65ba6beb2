// The controls change what is wanted, the watch changes what is serving, and `refresh` fetches whatever that lacks.

import { VIEWS, clearResult } from "./answers.js";
import { ask, curl, modelPath, useKey } from "./api.js";
import { $, element, milliseconds } from "./dom.js";
import { showLayers } from "./layers.js";
import { forgetMap, showMap } from "./maps.js";
import { setProblem, setStatus, setTrouble } from "./notices.js";
import { send } from "./photo.js";
import { watch } from "./watch.js";

/** How long the threshold must rest before the photo is sent again. */
const SETTLE_MS = 120;
/** How often work is repeated unasked. The photo might be what brings the server down. */
const MOST_RETRIES = 3;

/** What the server last said is serving, or null while it does not say. */
let listing = null;
/** Every model seen, by its description, so that one which comes back unchanged is the same object. */
const seen = new Map();
/** The chosen model's name, which outlasts its absence from the listing. */
let wanted = null;
/** The chosen model, or null while it cannot be asked. */
let model = null;
let photo = null;
/** The threshold chosen for each model, by name. */
const thresholds = new Map();
/** For each model: `summary`, `plan`, `trace`, and whether a trace is `due`. It holds up other requests. */
const insides = new WeakMap();
/** The `model` and `photo` in view, whether the picture has come, and the `route` and `status` of the answer. */
let shown = {};
let running = new AbortController();
let retries = 0;
/** Whether the last work ended in a way that the next good poll may cure. */
let interrupted = false;

/** Refreshes in place of whatever is under way, so that a late reply never overwrites a newer one. */
async function start({ delay = 0, unasked = false } = {}) {
  running.abort();
  const { signal } = (running = new AbortController());
  retries = unasked ? retries + 1 : 0;
  interrupted = false;
  setProblem(null);
  if (delay) await new Promise((resume) => setTimeout(resume, delay));
  if (signal.aborted) return;
  forgetWhatIsStale();
  if (shown.model) showLayers(shown.model, insideOf(shown.model), { photo });
  $("trace").hidden = !shown.route;
  if (!model) return;
  try {
    await refresh(model, signal);
    if (!signal.aborted) retries = 0;
  } catch (error) {
    if (signal.aborted) return;
    interrupted = error.passing;
    setProblem(error.message);
  }
}

function onListing(latest) {
  listing = { ...latest, models: latest.models.map(intern) };
  wanted ??= listing.models[0]?.name ?? null;
  const before = model;
  chooseModel();
  if (!model) return;
  if (model !== shown.model) start();
  else if ((interrupted || !before) && retries < MOST_RETRIES) start({ unasked: true });
}

function intern(described) {
  const text = JSON.stringify(described);
  if (!seen.has(text)) seen.set(text, described);
  return seen.get(text);
}

function onTrouble({ status, message }) {
  model = listing = null;
  const locked = status === 401;
  setTrouble(locked ? { status: "Locked", message } : { status: "No connection", message: `${message} Still trying…` });
  if (locked) $("key").focus();
}

/** Finds the wanted model in the listing, or says why it cannot be asked. */
function chooseModel() {
  const { models, loading, fault } = listing;
  const names = [...new Set([...models.map(({ name }) => name), ...(wanted ? [wanted] : [])])];
  if (JSON.stringify(names) !== JSON.stringify([...$("model").options].map(({ value }) => value))) {
    $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === wanted)));
  }
  $("model").disabled = !models.length;
  model = (!fault && models.find(({ name }) => name === wanted)) || null;
  if (model) setTrouble(null);
  else if (fault) setTrouble({ status: "Out of order", message: fault });
  else if (!wanted || loading.includes(wanted)) {
    setTrouble({ status: `Waiting for ${wanted ?? "a model"} to load…`, busy: true });
  } else setTrouble({ status: "Not loaded", message: `The server no longer has ${wanted}.` });
}

/** Takes away an answer that is of another model or photo, and a picture that is of another photo. */
function forgetWhatIsStale() {
  const subject = model ?? (shown.model?.name === wanted ? shown.model : null);
  if (shown.model === subject && shown.photo === photo) return;
  const refusal = subject?.why_no_images;
  if (shown.photo !== photo || refusal) $("frame").hidden = true;
  shown = { model: subject, photo };
  clearResult();
  forgetMap(subject, photo);
  if (!subject) $("inside").hidden = $("threshold-label").hidden = $("command").hidden = true;
  $("timings").replaceChildren();
  $("invitation").hidden = Boolean(photo || refusal);
  $("caption").textContent = refusal ? "This model takes no photos." : (photo?.name ?? "");
  $("choose").disabled = Boolean(refusal);
  $("reason").textContent = refusal ?? "";
  if (subject && (refusal || !photo)) $("verdict").textContent = refusal ? "Tensors only" : "Waiting for a photo";
}

/** The layers and the answer come side by side, so that neither's failure costs the other. */
async function refresh(model, signal) {
  const inside = insideOf(model);
  const draw = (tracing = false) => signal.aborted || showLayers(model, inside, { photo, tracing });
  const layers = fetchLayers(model, inside, signal).then(() => draw());
  const outcomes = await Promise.allSettled([answer(model, signal), layers]);
  for (const { reason } of outcomes) if (reason) throw reason;
  signal.throwIfAborted();
  $("trace").hidden = !shown.route;
  if (!shown.route || !inside.due) return;
  draw(true);
  try {
    const { steps } = await send(model, "trace", photo, signal);
    Object.assign(inside, { trace: { steps, photo }, due: false });
  } finally {
    draw();
  }
}

function insideOf(model) {
  if (!insides.has(model)) insides.set(model, { due: true });
  return insides.get(model);
}

async function fetchLayers(model, inside, signal) {
  if (inside.summary) return;
  const [summary, plan] = await Promise.all([
    ask(model, "summary", { signal }),
    ask(model, "plan", { signal }).catch((error) => (error.passing ? Promise.reject(error) : null)), // then ungrouped
  ]);
  signal.throwIfAborted();
  Object.assign(inside, { summary, plan });
}

async function answer(model, signal) {
  const threshold = thresholds.get(model.name);
  $("threshold-label").hidden = Boolean(model.why_no_images) || typeof model.threshold !== "number";
  showThreshold(threshold ?? model.threshold ?? 0);
  const route = `predict${model.heatmap ? "?heatmap=true" : threshold ? `?threshold=${threshold}` : ""}`;
  $("curl").textContent = curl(modelPath(model, route), photo?.name ?? "photo.jpg");
  $("command").hidden = Boolean(model.why_no_images);
  if (!photo || model.why_no_images) return setStatus(`Ready on ${model.device}`);
  if (shown.route === route) return setStatus(shown.status);

  setStatus("Looking…", true);
  try {
    if (!shown.hasPicture) await showPicture(await send(model, "preview", photo, signal), signal);
    showAnswer(model, route, await send(model, route, photo, signal));
  } catch (error) {
    if (!signal.aborted) setStatus("No answer");
    throw error;
  }
}

/** The server's own reading of the file, so that overlays fit it whatever this browser would make of the format. */
async function showPicture(jpeg, signal) {
  const image = $("photo");
  URL.revokeObjectURL(image.src);
  Object.assign(image, { src: URL.createObjectURL(jpeg), alt: photo.name });
  await image.decode();
  signal.throwIfAborted();
  $("frame").style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
  $("frame").hidden = false;
  shown.hasPicture = true;
}

function showAnswer(model, route, { results: [result], timing_ms }) {
  clearResult();
  const [status, verdict] = VIEWS[model.task](result);
  showMap(result);
  Object.assign(shown, { route, status: `${status}, on ${model.device}` });
  setStatus(shown.status);
  $("verdict").textContent = verdict;
  $("warnings").replaceChildren(...(result.warnings ?? []).map((text) => element("li", "", text)));
  $("timings").replaceChildren(
    ...Object.entries(timing_ms).map(([stage, ms]) =>
      element("div", "", element("dt", "", stage), element("dd", "", milliseconds(ms))),
    ),
  );
}

function showThreshold(value) {
  $("threshold").value = value;
  $("threshold-value").textContent = value.toFixed(value < 0.01 ? 3 : 2);
}

function choose(file) {
  if (!file) return;
  photo = file;
  start();
}

/** Polls at once, and then goes on with the work as if after an outage. */
function connect() {
  model = listing = null;
  setTrouble({ status: "Connecting…", busy: true });
  start();
  watch(onListing, onTrouble);
}

$("choose").onclick = () => $("file").click();
$("file").onchange = ({ target }) => {
  choose(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
document.onpaste = ({ clipboardData }) => choose(clipboardData.files[0]);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  $("stage").classList.toggle("target", event.type === "dragover");
  if (event.type === "drop") choose(event.dataTransfer.files[0]);
};

$("model").onchange = ({ target }) => {
  wanted = target.value;
  if (listing) chooseModel();
  start();
};
$("retry").onclick = connect;
$("trace").onclick = () => {
  insideOf(shown.model).due = true;
  start();
};
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value);
  connect();
};
$("threshold").oninput = ({ target: { valueAsNumber } }) => {
  thresholds.set(shown.model.name, valueAsNumber);
  showThreshold(valueAsNumber);
  start({ delay: SETTLE_MS });
};
$("blend").oninput = () => $("frame").style.setProperty("--blend", $("blend").value / 100);
$("blend").oninput();
$("copy").onclick = async () => {
  getSelection().selectAllChildren($("curl"));
  // Over plain HTTP there is no clipboard API, except on localhost.
  const written = navigator.clipboard?.writeText($("curl").textContent).then(() => true);
  const copied = (await written?.catch(() => false)) || document.execCommand("copy");
  $("copy").textContent = copied ? "Copied" : "Selected";
  setTimeout(() => ($("copy").textContent = "Copy"), 2000);
};

connect();
