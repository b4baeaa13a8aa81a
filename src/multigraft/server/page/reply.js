// Asks one model for its reply to the last of a chat's turns.

import { call, stream } from "./api.js";

// Yields the whole reply so far: a classifier's `scores`, or else `text` and `reasoning`.
export async function* reply(card, strength, turns, settings, signal) {
  const blend = { model: card.parent, lora_weights: { [card.id]: strength } };
  const model = strength === 1 ? { model: card.id } : blend;
  if (card.kind === "classify") yield classify(card, model, turns.at(-1).question, signal);
  else yield* generate(card, model, turns, settings, signal);
}

async function classify(card, model, question, signal) {
  const input = question.image ? { messages: [await said(question)] } : { input: question.text };
  const { data } = await call("classify", { ...model, ...input }, signal);
  // The card may be of an older version, with other labels.
  const { labels } = await call(`v1/models/${encodeURIComponent(card.id)}`, undefined, signal);
  return { scores: data[0].probs.map((score, at) => [labels?.[at] ?? `Class ${at}`, score]) };
}

async function* generate(card, model, turns, { system, wantsChat, ...sampling }, signal) {
  const lacksTemplate = wantsChat && !(await hasTemplate(card, signal));
  const isChat = wantsChat && !lacksTemplate;
  const body = {
    ...model,
    ...(isChat ? { messages: await messages(system, turns) } : { prompt: plain(system, turns) }),
    ...sampling,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  const path = isChat ? "v1/chat/completions" : "v1/completions";
  let text = "";
  let reasoning = "";
  for await (const event of stream(path, body, signal)) {
    for (const choice of event.choices) {
      text += choice.text ?? choice.delta.content ?? "";
      reasoning += choice.delta?.reasoning ?? "";
      yield {
        ...(isChat && !reasoning ? splitReasoning(text) : { text, reasoning }),
        lacksTemplate,
        isCut: choice.finish_reason === "length",
        numTokens: event.usage.completion_tokens,
      };
    }
  }
}

// An adapter may bring a template that its base lacks, so each model is asked.
async function hasTemplate(card, signal) {
  const body = { model: card.id, messages: [{ role: "user", content: "Hello" }] };
  try {
    await call("tokenize", body, signal);
    return true;
  } catch (error) {
    if (error.status !== 400) throw error;
    return !error.message.includes("no chat template"); // The chat reports any other failure.
  }
}

async function messages(system, turns) {
  const all = system ? [{ role: "system", content: system }] : [];
  for (const { question, text } of turns) {
    all.push(await said(question), { role: "assistant", content: text });
  }
  return all.slice(0, -1); // The last answer is yet to come.
}

async function said({ text, image }) {
  if (!image) return { role: "user", content: text };
  const picture = { type: "image_url", image_url: { url: await image } };
  return { role: "user", content: [picture, { type: "text", text }] };
}

function plain(system, turns) {
  if (turns.some((turn) => turn.question.image)) throw new Error("An image needs a chat template.");
  const lines = turns.map(({ question, text }) => question.text + text);
  return (system ? [system, ...lines] : lines).join("\n");
}

// Without --reasoning-parser the markers stay in the text, and the first may have ended the prompt.
function splitReasoning(text) {
  const found =
    text.match(/^\s*<think>(.*?)(?:<\/think>\s*|$)/s) ?? text.match(/^(.*?)<\/think>\s*/s);
  return { text: text.slice(found?.[0].length), reasoning: found?.[1].trim() ?? "" };
}
