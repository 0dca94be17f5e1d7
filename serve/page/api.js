// Calls to the server.

import { $ } from "./dom.js";

/** A call that failed. `status` is HTTP's, or 0 if the server was not reached. The rest is from OpenAI's error object. */
export class Failure extends Error {
  constructor(status, { message = "", code, param } = {}) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

/** A GET, or with a body a POST. */
export async function call(path, body, signal) {
  // A header holds bytes, so the key goes as its UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode($("#key").value.trim()));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) };
  const response = await fetch(path, options).catch(() => { throw new Failure(0); });
  if (response.ok) return response;
  throw new Failure(response.status, (await response.json().catch(() => null))?.error ?? {});
}

/** Yields a stream's events in lists, one for each read. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure(0, { code: "connection_lost" });
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    const payloads = lines.filter(line => line.startsWith("data: ")).map(line => line.slice(6));
    yield payloads.filter(payload => payload !== "[DONE]").map(payload => JSON.parse(payload));
    if (payloads.includes("[DONE]")) return;
  }
}
