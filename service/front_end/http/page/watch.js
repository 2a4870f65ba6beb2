// Keeps asking what is serving, so that the page learns of an outage, a recovery or new weights by itself.

import { request } from "./api.js";

const POLL_MS = 1500;
const PATIENCE_SECONDS = 5;

let watching = new AbortController();

/** Calls `onListing` or `onTrouble` after each poll, in place of any earlier watch. A refused key ends it. */
export async function watch(onListing, onTrouble) {
  watching.abort();
  const { signal } = (watching = new AbortController());
  while (!signal.aborted) {
    const outcome = await request("v1/models", { signal, seconds: PATIENCE_SECONDS }).catch((error) => error);
    if (signal.aborted) return;
    (outcome instanceof Error ? onTrouble : onListing)(outcome);
    if (outcome.status === 401) return;
    await new Promise((resume) => setTimeout(resume, POLL_MS));
    if (document.hidden) {
      await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
    }
  }
}
