import { VIEWS, clearResult } from "./answers.js";
import { curl, modelPath, request, useKey } from "./api.js";
import { $, element, milliseconds } from "./dom.js";
import { showLayers } from "./layers.js";
import { upright } from "./upright.js";

const POLL_MS = 1000;
/** How long the threshold must rest before the photo is sent again. */
const SETTLE_MS = 120;

let models = [];
let photo = null;
/** For each model, what has been fetched: `summary`, `plan` and `trace`. A trace holds up other requests. */
const insides = new WeakMap();
/** The threshold chosen for each model, by name. */
const thresholds = new Map();
let running = new AbortController();

/** Does `task` in place of whatever is under way, so that a late reply never overwrites a newer one. */
async function start(task) {
  running.abort();
  const { signal } = (running = new AbortController());
  $("problem").hidden = true;
  try {
    await task(signal);
  } catch (error) {
    if (signal.aborted) return;
    if (!$("timings").hasChildNodes()) setStatus("No answer");
    const locked = error.status === 401;
    $("error").textContent = locked ? "This server needs its API key: enter it above." : error.message;
    $("problem").hidden = false;
    (locked ? $("key") : $("problem")).scrollIntoView({ block: "nearest" });
    if (locked) $("key").focus();
  }
}

async function connect(signal) {
  clearAnswer();
  setStatus("Connecting…", true);
  const chosen = $("model").value;
  ({ models } = await request("v1/models", { signal }));
  $("model").replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
  $("model").disabled = !models.length;
  if (models.length) return refresh(signal);
  setStatus("Waiting for a model to load…", true);
  setTimeout(() => signal.aborted || start(connect), POLL_MS);
}

const chosenModel = () => models[$("model").selectedIndex];
const takesPhotos = (model) => Boolean(model.preprocessing && (model.task !== "classification" || model.classes));

/** Asks for the chosen model's answer. With `keep`, the last one stays in view meanwhile. */
async function refresh(signal, keep = false) {
  const model = chosenModel();
  if (!model) return connect(signal);
  if (!keep) clearAnswer();
  if (!insides.has(model)) $("inside").hidden = true;
  else showLayers(model, insides.get(model));
  $("trace").hidden = true;

  const threshold = thresholds.get(model.name);
  $("threshold-label").hidden = !takesPhotos(model) || typeof model.threshold !== "number";
  showThreshold(threshold ?? model.threshold ?? 0);
  const route = `predict${model.heatmap ? "?heatmap=true" : threshold ? `?threshold=${threshold}` : ""}`;
  $("curl").textContent = curl(modelPath(model, route), photo?.name ?? "photo.jpg");
  $("command").hidden = !takesPhotos(model);
  if (photo && takesPhotos(model)) {
    setStatus("Looking…", true);
    showAnswer(model, await request(modelPath(model, route), { body: photo, signal }));
  } else {
    setStatus(`Ready on ${model.device}`);
    $("verdict").textContent = takesPhotos(model)
      ? "Waiting for a photo"
      : "This model does not classify photos. Send it tensors under /v2.";
  }

  if (!insides.has(model)) {
    const [summary, plan] = await Promise.all([
      request(modelPath(model, "summary"), { signal }),
      request(modelPath(model, "plan"), { signal }).catch(() => null), // then the layers go ungrouped
    ]);
    signal.throwIfAborted();
    insides.set(model, { summary, plan });
    showLayers(model, insides.get(model));
  }
  if (photo && takesPhotos(model)) {
    $("trace").hidden = false;
    if (!insides.get(model).trace) await trace(signal);
  }
}

async function trace(signal) {
  const model = chosenModel();
  const inside = insides.get(model);
  $("legend").textContent = "Tracing…";
  try {
    inside.trace = await request(modelPath(model, "trace"), { body: photo, signal });
  } finally {
    if (!signal.aborted) showLayers(model, inside);
  }
}

function setStatus(text, busy = false) {
  $("status").textContent = text;
  $("stage").classList.toggle("busy", busy);
}

function showThreshold(value) {
  $("threshold").value = value;
  $("threshold-value").textContent = value.toFixed(value < 0.01 ? 3 : 2);
}

function clearAnswer() {
  clearResult();
  $("timings").replaceChildren();
}

function showAnswer(model, { results: [result], timing_ms }) {
  clearResult();
  const [status, verdict] = VIEWS[model.task](result);
  setStatus(`${status}, on ${model.device}`);
  $("verdict").textContent = verdict;
  $("warnings").replaceChildren(...(result.warnings ?? []).map((text) => element("li", "", text)));
  $("timings").replaceChildren(
    ...Object.entries(timing_ms).map(([stage, ms]) =>
      element("div", "", element("dt", "", stage), element("dd", "", milliseconds(ms))),
    ),
  );
}

async function choose(file) {
  if (!file) return;
  photo = file;
  $("invitation").hidden = true;
  start(refresh);
  const preview = await upright(file).catch(() => file);
  if (photo !== file) return;
  URL.revokeObjectURL($("photo").src);
  $("photo").src = URL.createObjectURL(preview);
}

// The server reads HEIC and TIFF, which most browsers cannot show.
$("photo").onload = $("photo").onerror = ({ type, target }) => {
  $("frame").hidden = type === "error";
  $("no-preview").hidden = type !== "error";
  $("frame").style.setProperty("--aspect", target.naturalWidth / target.naturalHeight);
};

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

$("model").onchange = () => start(refresh);
$("retry").onclick = () => start(connect);
$("trace").onclick = () => start(trace);
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value);
  start(connect);
};
$("threshold").oninput = ({ target: { valueAsNumber } }) => {
  thresholds.set(chosenModel().name, valueAsNumber);
  showThreshold(valueAsNumber);
  start(async (signal) => {
    await new Promise((resume) => setTimeout(resume, SETTLE_MS));
    if (!signal.aborted) await refresh(signal, true);
  });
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

start(connect);
