// Sends the chosen file, and puts whatever goes wrong with it in terms of that file.

import { ask, failure } from "./api.js";

const megabytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumSignificantDigits: 3 })} MB`;
/** How the server's sentence about an image begins. */
const BLAME = /^image 1 of 1[^:]*: /;

export async function send(model, route, file, signal) {
  const about = (what) => failure(`${file.name}: ${what}.`);
  // A browser that is refused in mid-upload may report only a broken connection.
  if (file.size > model.max_body_bytes) {
    throw about(`the file has ${megabytes(file.size)}, over this server's limit of ${megabytes(model.max_body_bytes)}`);
  }
  // It would say the same of a file that it can no longer read.
  const bytes = await file.arrayBuffer().catch(() => {
    throw about("the file has been moved or changed, or cannot be read. Choose it again");
  });
  const body = new FormData(); // as a bare body, a text file might be taken for a request in JSON
  body.append("file", new Blob([bytes]));
  try {
    return await ask(model, route, { body, signal });
  } catch (error) {
    if (BLAME.test(error.message)) throw about(error.message.replace(BLAME, ""));
    throw error.status === 413 ? about("the file is too large for this server") : error;
  }
}
