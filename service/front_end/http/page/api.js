// Paths are relative, so that the page also works behind a proxy that adds a prefix.

/** Beyond the server's own deadline, which it answers with a better sentence. */
const PATIENCE_SECONDS = 120;
/** Statuses that say nothing about the request: it may succeed once the server is well, or the key is right. */
const PASSING = [401, 404, 502, 503];

let key = "";

export function useKey(text) {
  key = text.trim();
}

/** A sentence for the user. `status` is the reply's, if there was one, and `passing` whether to try again. */
export const failure = (message, { status, passing = false } = {}) =>
  Object.assign(new Error(message), { status, passing });

export const modelPath = (model, route) => `v1/models/${encodeURIComponent(model.name)}/${route}`;

/** A model's route. Refuses a reply from other weights, so that the page never mixes two models of one name. */
export const ask = (model, route, options) =>
  request(modelPath(model, route), { ...options, fingerprint: model.fingerprint });

/** The reply's JSON or picture. Throws a `failure`, in the server's own words where it gave any. */
export async function request(path, { body, signal, fingerprint, seconds = PATIENCE_SECONDS }) {
  if (/[^ -~]/.test(key)) {
    throw failure("An API key has only ASCII letters, digits and punctuation.", { status: 401 });
  }
  const late = AbortSignal.timeout(1000 * seconds);
  let reply, content;
  try {
    reply = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      body,
      signal: AbortSignal.any([signal, late]),
    });
    content = await (reply.headers.get("Content-Type") === "image/jpeg" ? reply.blob() : reply.text().then(parse));
  } catch {
    signal.throwIfAborted();
    const what = late.aborted ? `has not answered for ${seconds} seconds` : "cannot be reached";
    throw failure(`The server ${what}.`, { passing: true });
  }
  signal.throwIfAborted();
  if (!reply.ok || !content) throw refusal(reply, content?.error);
  if (fingerprint && fingerprint !== (reply.headers.get("X-Model-Fingerprint") ?? fingerprint)) {
    throw failure("The model has just been replaced.", { passing: true });
  }
  return content;
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null; // a proxy's own page
  }
}

function refusal({ status, statusText }, sentence) {
  if (status === 401) {
    sentence = key ? "The server refused that API key." : "This server needs its API key: enter it above.";
  }
  sentence ??= `The server, or a proxy before it, answered ${`${status} ${statusText}`.trim()}.`;
  return failure(sentence, { status, passing: PASSING.includes(status) });
}

/** The same POST for a POSIX shell. It names the key's variable, so that it is safe to share. */
export function curl(path, fileName) {
  // Even between quotes, a pasted control character would reach the terminal.
  const file = fileName.replace(/\p{Cc}/gu, "?").replace(/^-$/, "./-");
  const authorization = key ? ' -H "Authorization: Bearer $CONVSERVE_API_KEY"' : "";
  return `curl${authorization} --data-binary ${quote(`@${file}`)} ${quote(new URL(path, location).href)}`;
}

const quote = (word) => (/^[\w@./:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
