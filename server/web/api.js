// Requests to the server. Every path is relative, so the page works under a proxy's prefix.

import { authorization } from "./key.js";

export class ServerError extends Error {
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

// The server was not reached, or was lost on the way.
export class ConnectionError extends Error {}

const GATEWAY_STATUSES = [502, 503, 504];

async function request(path, { headers, ...options }) {
  const response = await fetch(path, { cache: "no-store", headers: { ...headers, ...authorization() }, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error may be anything
  if (!body?.error && GATEWAY_STATUSES.includes(response.status)) throw new ConnectionError(`A proxy answered HTTP ${response.status}.`);
  throw new ServerError(body?.error?.message ?? `The reply was HTTP ${response.status}.`, response.status, body?.error?.code);
}

export async function getJson(path, seconds) {
  return (await request(path, { signal: AbortSignal.timeout(seconds * 1000) })).json();
}

// Yields each chunk of a streamed completion. Throws unless the stream ends as it should.
export async function* stream(path, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let complete = false;
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      complete = data === "[DONE]";
      if (complete) break;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(chunk.error.message);
      yield chunk;
    }
  }
  if (!complete) throw new ConnectionError("The connection closed before the reply was complete.");
}
