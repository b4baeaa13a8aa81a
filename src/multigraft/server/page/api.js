// Calls to the server. Paths are relative, so that the page works under a proxy's prefix.

import { currentKey, newKey } from "./key.js";

const RETRY_MS = 1000; // as the server's Retry-After says

async function request(path, body, signal) {
  const key = currentKey();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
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
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function listModels() {
  const { data } = await (await checked(await request("v1/models"))).json();
  return { base: data.find((card) => !card.parent), adapters: data.filter((card) => card.parent) };
}

export async function canChat() {
  const response = await request("tokenize", { messages: [{ role: "user", content: "Hello" }] });
  return response.status !== 400;
}

export async function* generate(model, { prompt, isChat, ...sampling }, signal) {
  const body = {
    model,
    ...(isChat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    ...sampling,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  const path = isChat ? "v1/chat/completions" : "v1/completions";
  for await (const event of events(await checked(await request(path, body, signal)))) {
    if (event.error) throw new Error(event.error.message);
    for (const choice of event.choices) {
      yield {
        text: isChat ? (choice.delta.reasoning ?? "") + (choice.delta.content ?? "") : choice.text,
        reason: choice.finish_reason,
        numTokens: event.usage.completion_tokens,
      };
    }
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let isWhole = false;
  for (let read; !(read = await reader.read()).done; ) {
    const parts = (rest + read.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      isWhole = part === "data: [DONE]";
      if (!isWhole) yield JSON.parse(part.slice("data: ".length));
    }
  }
  if (!isWhole) throw new Error("The connection closed before the answer ended.");
}

// fetch reports every failure of the network as a TypeError, in words that differ by browser.
export function explain(error) {
  return error instanceof TypeError ? `No answer from the server (${error.message}).` : error.message;
}
