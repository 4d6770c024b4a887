// Requests to the server. Every path is relative, so the page works under a proxy's prefix.

import { authorization } from "./key.js";

export class ServerError extends Error {
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

async function request(path, { headers, ...options }) {
  const response = await fetch(path, { cache: "no-store", headers: { ...headers, ...authorization() }, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error may be anything
  throw new ServerError(body?.error?.message ?? `The reply was HTTP ${response.status}.`, response.status, body?.error?.code);
}

export async function getJson(path, seconds) {
  return (await request(path, { signal: AbortSignal.timeout(seconds * 1000) })).json();
}

const post = (path, body, signal) =>
  request(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body), signal });

export async function postJson(path, body, seconds) {
  return (await post(path, body, AbortSignal.timeout(seconds * 1000))).json();
}

// Yields each chunk of a streamed completion. Throws unless the stream ends as it should.
export async function* stream(path, body, signal) {
  const response = await post(path, body, signal);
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
  if (!complete) throw new ServerError("The connection closed before the reply was complete.");
}
