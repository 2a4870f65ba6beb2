// The banner and the status line. Trouble with the server covers whatever the page's own work has to say.

import { $ } from "./dom.js";

const said = { trouble: null, problem: null, status: "Connecting…", busy: true };

/** Why no model can be asked, as `{ status, message, busy }`, or null. Without a message it has no banner. */
export const setTrouble = (trouble) => say({ trouble });
/** Why the last work failed, or null. */
export const setProblem = (problem) => say({ problem });
export const setStatus = (status, busy = false) => say({ status, busy });

function say(news) {
  Object.assign(said, news);
  const { status, busy, message } = said.trouble ?? { ...said, message: said.problem };
  write("status", status);
  $("stage").classList.toggle("busy", Boolean(busy));
  $("problem").hidden = !message;
  write("error", message ?? "");
}

/** Writing the same text again would have a screen reader repeat it at every poll. */
function write(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}
