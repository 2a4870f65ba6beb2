import { curl, modelPath, request, useKey } from "./api.js";
import { $, bar, element, milliseconds, percent } from "./dom.js";
import { drawHeatmap } from "./heatmap.js";
import { showLayers } from "./layers.js";

const POLL_MS = 1000;

let models = [];
let photo = null;
/** For each model, what has been fetched: `summary`, `plan` and `trace`. A trace holds up other requests. */
const insides = new WeakMap();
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
    if (!$("classes").hasChildNodes()) setStatus("No answer");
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
const classifies = (model) => Boolean(model.preprocessing && model.classes);

async function refresh(signal) {
  const model = chosenModel();
  if (!model) return connect(signal);
  clearAnswer();
  if (!insides.has(model)) $("inside").hidden = true;
  else showLayers(model, insides.get(model));
  $("trace").hidden = true;

  const route = `predict${model.heatmap ? "?heatmap=true" : ""}`;
  $("curl").textContent = curl(modelPath(model, route), photo?.name ?? "photo.jpg");
  $("command").hidden = !classifies(model);
  if (photo && classifies(model)) {
    setStatus("Looking…", true);
    showAnswer(model, await request(modelPath(model, route), { body: photo, signal }));
  } else {
    setStatus(`Ready on ${model.device}`);
    $("verdict").textContent = classifies(model)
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
  if (photo && classifies(model)) {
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

function clearAnswer() {
  for (const id of ["verdict", "classes", "timings", "heat-note"]) $(id).replaceChildren();
  $("heat").hidden = $("blend-label").hidden = true;
}

function showAnswer(model, { results: [{ predictions, heatmap }], timing_ms }) {
  const [best] = predictions;
  setStatus(`${percent(best.score)} sure, on ${model.device}`);
  $("verdict").textContent = best.label.split(", ")[0]; // ImageNet's labels list synonyms
  $("classes").replaceChildren(
    ...predictions.map(({ label, score }) =>
      element("li", "", element("span", "label", label), element("span", "number", percent(score)), bar(score)),
    ),
  );
  $("timings").replaceChildren(
    ...Object.entries(timing_ms).map(([stage, ms]) =>
      element("div", "", element("dt", "", stage), element("dd", "", milliseconds(ms))),
    ),
  );
  if (heatmap) {
    drawHeatmap($("heat"), heatmap);
    $("heat").ariaLabel = `Where the model sees ${best.label}`;
  }
  $("heat").hidden = $("blend-label").hidden = !heatmap;
  $("heat-note").textContent = heatmap
    ? "Framed: the crop that the model saw"
    : "No heat map: this model's head is not a pool and one linear layer";
}

function choose(file) {
  if (!file) return;
  photo = file;
  URL.revokeObjectURL($("photo").src);
  $("photo").src = URL.createObjectURL(file);
  $("invitation").hidden = true;
  start(refresh);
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
$("blend").oninput = () => $("heat").style.setProperty("opacity", $("blend").value / 100);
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
