// The status line and the error banner. A problem with the server takes precedence over a request's own state.

import { $ } from "./dom.js";

const notices = { serverState: null, requestError: null, status: "Connecting…", busy: true };

/** Why no model can be asked, as `{ status, message, busy }`, or null. Without a message there is no banner. */
export const setServerState = (serverState) => update({ serverState });
/** Why the last request failed, or null. */
export const setRequestError = (requestError) => update({ requestError });
export const setStatus = (status, busy = false) => update({ status, busy });

function update(change) {
  Object.assign(notices, change);
  const { status, busy, message } = notices.serverState ?? { ...notices, message: notices.requestError };
  setText("status", status);
  $("stage").classList.toggle("busy", Boolean(busy));
  $("problem").hidden = !message;
  setText("error", message ?? "");
}

/** Writing the same text again would make a screen reader repeat it at every poll. */
function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}
