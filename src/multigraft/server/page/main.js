// Ties the list, the prompt and the columns together.

import { readPicks, writePicks } from "./address.js";
import { call, explain } from "./api.js";
import { Board } from "./board.js";
import { Composer } from "./composer.js";
import { keepDraft } from "./draft.js";
import { watchFigures } from "./figures.js";
import { isKeyWithheld } from "./key.js";
import { byName } from "./names.js";
import { Picker } from "./picker.js";

const NUM_FIRST_ADAPTERS = 3;
const REFRESH_MS = 15000; // Each listing is a line in the server's log.

const byId = (id) => document.getElementById(id);
const board = new Board(update);
const picker = new Picker(board);
const prompt = new Composer(byId("ask"), run);
const followUp = new Composer(byId("continue"), send);
let chat = null;
let firstPicks = null; // null until the list has come
let isListing = false;
let isListStale = false;
let wasBusy = false;

function update() {
  const { columns } = board;
  const isBusy = columns.some((column) => column.isBusy);
  writePicks(board.picks);
  picker.updateTicks();
  byId("picked").textContent = `· ${columns.length} picked`;
  byId("hint").hidden = columns.length > 0;
  byId("run").disabled = columns.length === 0;
  byId("stop").disabled = !isBusy;
  byId("send").disabled = isBusy;
  byId("continue").hidden = !chat || columns.length === 0;
  if (wasBusy && !isBusy) poll(); // A request may have found an adapter broken, mended or gone.
  wasBusy = isBusy;
}

async function list() {
  const { data } = await call("v1/models");
  const base = data.find((card) => !card.parent);
  const adapters = data.filter((card) => card.parent).sort(byName);
  picker.show([base, ...adapters]);
  board.agreeWith([base, ...adapters]);
  byId("base").textContent = base.id;
  for (const each of [prompt, followUp]) each.allowImages(base.input_modalities.includes("image"));
  if (firstPicks) return;
  const suits = (card) => card.kind === "generate" && !card.error;
  const cards = [base, ...adapters.filter(suits).slice(0, NUM_FIRST_ADAPTERS)].filter(suits);
  firstPicks = new Map(cards.map((card) => [card.id, 1]));
  followAddress();
}

// One listing runs at a time, so that none overtakes another or takes more connections.
async function refresh() {
  isListStale = isListing;
  if (isListing) return;
  isListing = true;
  const problem = await list().then(() => "", explain);
  if (problem !== byId("unlisted").textContent) {
    Object.assign(byId("unlisted"), { textContent: problem, hidden: !problem });
  }
  isListing = false;
  if (isListStale) poll();
}

function poll() {
  if (!document.hidden && !isKeyWithheld()) refresh();
}

function followAddress() {
  if (firstPicks) board.picks = readPicks() ?? firstPicks;
}

function run(question) {
  chat = { questions: [] };
  ask(question);
  byId("answers").scrollIntoView({ block: "nearest" });
}

function send(question) {
  if (!byId("temperature").reportValidity() || !byId("limit").reportValidity()) return;
  followUp.clear();
  ask(question);
}

function ask(question) {
  chat.questions.push(question);
  chat.settings = {
    system: byId("system").value,
    wantsChat: byId("chat").checked,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("limit").valueAsNumber,
  };
  for (const column of board.columns) column.answer(chat);
}

function stop() {
  for (const column of board.columns) column.stop();
}

document.addEventListener("keydown", (event) => {
  const isTaken = event.isComposing || event.target.closest("#search, dialog");
  if (event.key === "Escape" && !isTaken) stop();
});
document.addEventListener("visibilitychange", poll);
addEventListener("focus", poll);
addEventListener("hashchange", followAddress);
addEventListener("pagehide", stop);
byId("stop").addEventListener("click", stop);
byId("refresh").addEventListener("click", refresh);
byId("give-key").addEventListener("click", refresh);

keepDraft(["prompt", "system", "temperature", "limit", "chat"].map(byId));
byId("instructions").open = Boolean(byId("system").value);
watchFigures();
refresh();
setInterval(poll, REFRESH_MS);
