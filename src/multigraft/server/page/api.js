// Calls to the server. Paths are relative, so that the page works under a proxy's prefix.

import { currentKey, newKey } from "./key.js";

const RETRY_MS = 1000; // as the server's Retry-After says

async function request(path, body, signal) {
  const key = currentKey();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    cache: "no-store",
    signal,
  });
  // A tenant may have more columns than it may have requests. After a stop, the next fetch throws.
  if (response.status === 429) {
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    return request(path, body, signal);
  }
  const retries = response.status === 401 && (await newKey(key));
  return retries ? request(path, body, signal) : response;
}

async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error is not JSON.
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function call(path, body, signal) {
  return (await checked(await request(path, body, signal))).json();
}

export async function* stream(path, body, signal) {
  const response = await checked(await request(path, { ...body, stream: true }, signal));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true })); // A cut ends it too soon.
  let rest = "";
  let isWhole = false;
  for (let read; !(read = await next()).done; ) {
    const parts = (rest + read.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      if ((isWhole = part === "data: [DONE]")) break;
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  if (!isWhole) throw new Error("The connection closed before the answer ended.");
}

// fetch reports every failure of the network as a TypeError, in words that differ by browser.
export function explain(error) {
  const { message } = error;
  return error instanceof TypeError ? `No answer from the server (${message}).` : message;
}
