// Uploads the chosen file. Any error that is the file's fault names the file.

import { RequestError, ask } from "./api.js";

/** How often a failed upload is repeated without the user asking. The photo might be what brings the server down. */
export const MAX_RETRIES = 3;

/** How the server's error about a bad image begins. */
const IMAGE_ERROR_PREFIX = /^image 1 of 1[^:]*: /;

const megabytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumSignificantDigits: 3 })} MB`;

export async function upload(model, route, file, signal) {
  const fileError = (what) => new RequestError(`${file.name}: ${what}.`);
  // Size and readability are checked first, because a browser reports either failure as a broken connection.
  if (file.size > model.max_body_bytes) {
    throw fileError(`the file has ${megabytes(file.size)}, over this server's limit of ${megabytes(model.max_body_bytes)}`);
  }
  const bytes = await file.arrayBuffer().catch(() => {
    throw fileError("the file has been moved or changed, or cannot be read. Choose it again");
  });
  const body = new FormData(); // as a bare body, a text file might be taken for a request in JSON
  body.append("file", new Blob([bytes]));
  try {
    return await ask(model, route, { body, signal });
  } catch (error) {
    if (IMAGE_ERROR_PREFIX.test(error.message)) throw fileError(error.message.replace(IMAGE_ERROR_PREFIX, ""));
    throw error.status === 413 ? fileError("the file is too large for this server") : error;
  }
}
