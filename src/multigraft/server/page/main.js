// Ties the list, the prompt and the columns together.

import { canChat, explain, listModels } from "./api.js";
import { Column } from "./column.js";
import { watchFigures } from "./figures.js";
import { Picker, writes } from "./picker.js";

// A browser opens six connections to a host, and the figures need one of them.
const MAX_STREAMS = 5;
const NUM_FIRST_ADAPTERS = 3;

const byId = (id) => document.getElementById(id);
const columns = new Map(); // by model
const picker = new Picker((model) => columns.has(model), toggle);
let stopping = new AbortController();
let running = Promise.resolve();

function toggle(card) {
  if (columns.has(card.id)) {
    columns.get(card.id).remove();
    columns.delete(card.id);
  } else {
    columns.set(card.id, new Column(card, () => toggle(card)));
    byId("answers").append(columns.get(card.id).element);
  }
  picker.updateTicks();
  byId("hint").hidden = columns.size > 0;
  byId("run").disabled = columns.size === 0;
}

async function refresh() {
  byId("unlisted").hidden = true;
  try {
    const { base, adapters } = await listModels();
    picker.show([base, ...adapters]);
    if (!(await canChat())) Object.assign(byId("chat"), { checked: false, disabled: true });
    if (!byId("base").textContent) {
      const usable = adapters.filter((card) => writes(card) && !card.error);
      [base, ...usable.slice(0, NUM_FIRST_ADAPTERS)]
        .filter((card) => writes(card) && !columns.has(card.id))
        .forEach(toggle);
    }
    byId("base").textContent = base.id;
  } catch (error) {
    Object.assign(byId("unlisted"), { textContent: explain(error), hidden: false });
  }
}

async function run(signal) {
  const question = {
    prompt: byId("prompt").value,
    isChat: byId("chat").checked,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("limit").valueAsNumber,
  };
  const queue = [...columns.values()];
  for (const column of queue) column.reset(`Queued: ${MAX_STREAMS} run at a time`);
  const worker = async () => {
    while (queue.length) await queue.shift().answer(question, signal);
  };
  byId("stop").disabled = false;
  await Promise.all(Array.from({ length: MAX_STREAMS }, worker));
  byId("stop").disabled = true;
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  stopping.abort();
  const { signal } = (stopping = new AbortController());
  running = running.then(() => run(signal)); // The last run lets go of the columns first.
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("run").click();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && event.target !== byId("search")) {
    stopping.abort();
  }
});
byId("stop").addEventListener("click", () => stopping.abort());
byId("refresh").addEventListener("click", refresh);

watchFigures();
refresh();
