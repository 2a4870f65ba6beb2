// Paths are relative, so that the page also works behind a proxy that adds a prefix.

let key = "";

export function useKey(text) {
  key = text.trim();
}

export const modelPath = (model, route) => `v1/models/${encodeURIComponent(model.name)}/${route}`;

/** The reply's JSON. Throws an Error with the server's own sentence and its `status`. */
export async function request(path, { body, signal } = {}) {
  if (/[^ -~]/.test(key)) throw new Error("an API key has only ASCII letters, digits and punctuation");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(() => null);
  const content = await reply?.json().catch(() => null);
  signal?.throwIfAborted();
  if (!reply) throw new Error("the server cannot be reached");
  if (reply.ok && content) return content;
  const message = content?.error ?? `the server answered ${reply.status} ${reply.statusText}`;
  throw Object.assign(new Error(message), { status: reply.status });
}

/** The same POST for a POSIX shell. It names the key's variable, so that it is safe to share. */
export function curl(path, fileName) {
  // Even between quotes, a pasted control character would reach the terminal.
  const file = fileName.replace(/\p{Cc}/gu, "?").replace(/^-$/, "./-");
  const authorization = key ? ' -H "Authorization: Bearer $CONVSERVE_API_KEY"' : "";
  return `curl${authorization} --data-binary ${quote(`@${file}`)} ${quote(new URL(path, location).href)}`;
}

const quote = (word) => (/^[\w@./:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
