// The entry point. It connects the controls, and fetches whatever the chosen model and photo still lack.

import { copyOnClick } from "./actions.js";
import { clearAnswer, showAnswer } from "./answers.js";
import { ask, curlCommand, modelPath, setApiKey } from "./api.js";
import { $ } from "./dom.js";
import { showLayers } from "./layers.js";
import { resetMap, retryMap } from "./maps.js";
import { chosenName, connect, onModelChange } from "./models.js";
import { setRequestError, setStatus } from "./notices.js";
import { chosenThreshold, onOptionChange, predictRoute, showOptions, usableRoutes } from "./options.js";
import { readsText } from "./text.js";
import { MAX_RETRIES, upload } from "./upload.js";

/** How long the threshold and the tiles must rest before the photo is sent again. */
const DEBOUNCE_MS = 200;

/** The chosen model's description, or null while it cannot be asked. */
let model = null;
/** The chosen file. */
let photo = null;
/**
 * What is on the page: its `model` and `photo`, whether it `hasPreview`, the `replies` of predict by route, the
 * `pendingRoute` that is being fetched, and the `answer` that is drawn. It stays through an outage.
 */
let view = { replies: new Map() };
/** For each model: its `summary`, `plan` and `trace`, and whether it `needsTrace`. */
const reports = new WeakMap();

let refreshing = new AbortController();
/** Whether the last refresh failed for a reason that may pass, such as an outage. */
let mayRetry = false;
let retries = 0;

/** Brings the page up to date. It cancels the refresh before it, so a late reply never overwrites a newer one. */
async function refresh({ delay = 0, isRetry = false } = {}) {
  refreshing.abort();
  const { signal } = (refreshing = new AbortController());
  retries = isRetry ? retries + 1 : 0;
  mayRetry = false;
  view.pendingRoute = null;
  setRequestError(null);
  if (delay) await new Promise((resume) => setTimeout(resume, delay));
  if (signal.aborted) return;
  resetViewIfStale();
  if (view.model) showLayers(view.model, reportsOf(view.model), { photo });
  $("trace").hidden = !view.replies.size;
  if (!model) return;
  try {
    await fetchAll(model, signal);
    if (!signal.aborted) retries = 0;
  } catch (error) {
    if (signal.aborted) return;
    mayRetry = error.isTemporary;
    setRequestError(error.message);
  }
}

/** Clears the answer if the model or the photo has changed, and the preview if the photo has. */
function resetViewIfStale() {
  const subject = model ?? (view.model?.name === chosenName() ? view.model : null);
  if (view.model === subject && view.photo === photo) return;
  const whyNoImages = subject?.why_no_images;
  if (view.photo !== photo || whyNoImages) $("frame").hidden = true;
  view = { model: subject, photo, replies: new Map() };
  clearAnswer();
  resetMap(subject, photo);
  showRequestOptions();
  $("stage").classList.toggle("tall", Boolean(subject?.then && readsText(subject)));
  if (!subject) $("inside").hidden = true;
  $("invitation").hidden = Boolean(photo || whyNoImages);
  $("caption").textContent = whyNoImages ? "This model takes no photos." : (photo?.name ?? "");
  $("choose").disabled = Boolean(whyNoImages);
  $("reason").textContent = whyNoImages ?? "";
  if (whyNoImages) $("verdict").textContent = "Tensors only";
  else if (subject && !photo) $("verdict").textContent = "Waiting for a photo";
}

/** Shows the threshold and the tiles, and the curl command that gives the same answer as the page. */
function showRequestOptions() {
  const takesPhotos = view.model && !view.model.why_no_images;
  showOptions(takesPhotos ? view.model : null);
  $("command").hidden = !takesPhotos;
  if (!takesPhotos) return;
  $("curl").textContent = curlCommand(modelPath(view.model, predictRoute(view.model)), photo?.name ?? "photo.jpg");
}

/** Fetches the answer and the layers side by side, so that one's failure doesn't lose the other. Then traces. */
async function fetchAll(model, signal) {
  const report = reportsOf(model);
  const drawLayers = (tracing = false) => signal.aborted || showLayers(model, report, { photo, tracing });
  const layers = fetchLayers(model, report, signal).then(() => drawLayers());
  const outcomes = await Promise.allSettled([fetchAnswer(model, signal), layers]);
  for (const { reason } of outcomes) if (reason) throw reason;
  signal.throwIfAborted();
  $("trace").hidden = !view.replies.size;
  if (!view.replies.size || !report.needsTrace) return;
  drawLayers(true);
  try {
    const trace = await upload(model, "trace", photo, signal);
    Object.assign(report, { trace: { ...trace, photo }, needsTrace: false });
  } finally {
    drawLayers();
  }
}

/** A trace holds up other requests, so only a model's first photo is traced without being asked for. */
function reportsOf(model) {
  if (!reports.has(model)) reports.set(model, { needsTrace: true });
  return reports.get(model);
}

async function fetchLayers(model, report, signal) {
  if (report.summary) return;
  const nullIfRefused = (error) => (error.isTemporary ? Promise.reject(error) : null);
  const [summary, plan] = await Promise.all([
    ask(model, "summary", { signal }),
    ask(model, "plan", { signal }).catch(nullIfRefused),
  ]);
  signal.throwIfAborted();
  Object.assign(report, { summary, plan });
}

async function fetchAnswer(model, signal) {
  showRequestOptions(); // the API key may have changed
  if (!photo || model.why_no_images) return setStatus(`Ready on ${model.device}`);
  if (drawAnswer()) return;
  const [route] = usableRoutes(model);
  view.pendingRoute = route;
  setStatus("Looking…", true);
  try {
    if (!view.hasPreview) await showPreview(await upload(model, "preview", photo, signal), signal);
    view.replies.set(route, await upload(model, route, photo, signal));
  } finally {
    if (!signal.aborted) {
      view.pendingRoute = null;
      if (!drawAnswer()) setStatus("No answer");
    }
  }
}

/** Shows the server's own decoding of the file. Overlays fit it, whatever this browser would make of the format. */
async function showPreview(jpeg, signal) {
  const image = $("photo");
  URL.revokeObjectURL(image.src);
  Object.assign(image, { src: URL.createObjectURL(jpeg), alt: photo.name });
  await image.decode();
  signal.throwIfAborted();
  document.body.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
  $("frame").hidden = false;
  view.hasPreview = true;
}

/** Draws the answer for the chosen options. Returns false if none of the replies so far holds it. */
function drawAnswer() {
  const reply = usableRoutes(view.model).map((route) => view.replies.get(route)).find(Boolean);
  if (!reply) return false;
  const threshold = chosenThreshold(view.model);
  if (view.answer?.reply !== reply || view.answer.threshold !== threshold) {
    view.answer = { reply, threshold, status: showAnswer(reply, { model: view.model, photo: view.photo, threshold }) };
  }
  setStatus(`${view.answer.status}, on ${view.model.device}`);
  return true;
}

function choosePhoto(file) {
  if (!file) return;
  photo = file;
  refresh();
}

function reconnect() {
  setApiKey($("key").value);
  connect();
}

onModelChange((chosen, { isPoll }) => {
  const hasReturned = !model;
  model = chosen;
  if (!isPoll) return refresh();
  if (!model) return;
  if (model !== view.model) return refresh();
  if ((mayRetry || hasReturned) && retries < MAX_RETRIES) refresh({ isRetry: true });
  retryMap();
});

onOptionChange(() => {
  showRequestOptions();
  if (!view.photo) return;
  const isPending = usableRoutes(view.model).includes(view.pendingRoute);
  if (drawAnswer()) return view.pendingRoute && !isPending ? refresh() : setRequestError(null);
  view.answer = null;
  clearAnswer();
  setStatus("Looking…", true);
  if (!isPending) refresh({ delay: DEBOUNCE_MS });
});

$("choose").onclick = () => $("file").click();
$("file").onchange = ({ target }) => {
  choosePhoto(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
document.onpaste = ({ clipboardData }) => choosePhoto(clipboardData.files[0]);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  $("stage").classList.toggle("target", event.type === "dragover");
  if (event.type === "drop") choosePhoto(event.dataTransfer.files[0]);
};

$("retry").onclick = reconnect;
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  reconnect();
};
$("trace").onclick = () => {
  reportsOf(view.model).needsTrace = true;
  refresh();
};
copyOnClick($("copy"), () => $("curl").textContent);

connect();
