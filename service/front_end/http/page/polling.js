// Polls the list of models, so that the page notices an outage, a recovery or new weights by itself.

import { request } from "./api.js";

const INTERVAL_MS = 1500;
/** Longer, because the server logs each refusal. */
const LOCKED_INTERVAL_MS = 5000;
const TIMEOUT_SECONDS = 5;

let polling = new AbortController();

/** Calls `onListing` or `onError` after each poll, and pauses while the tab is hidden. It ends any earlier polling. */
export async function poll(onListing, onError) {
  polling.abort();
  const { signal } = (polling = new AbortController());
  while (!signal.aborted) {
    const outcome = await request("v1/models", { signal, seconds: TIMEOUT_SECONDS }).catch((error) => error);
    if (signal.aborted) return;
    (outcome instanceof Error ? onError : onListing)(outcome);
    await new Promise((resume) => setTimeout(resume, outcome.status === 401 ? LOCKED_INTERVAL_MS : INTERVAL_MS));
    if (document.hidden) {
      await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
    }
  }
}
