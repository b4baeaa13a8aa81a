// One model's side of the chat.

import { explain } from "./api.js";
import { withConnection } from "./connections.js";
import { title } from "./names.js";
import { reply } from "./reply.js";
import { Turn } from "./turn.js";

const template = document.getElementById("column").content.firstElementChild;

// It dispatches "change" when its strength changes or its work starts or ends, and "remove".
export class Column extends EventTarget {
  element = template.cloneNode(true);
  #strength;
  #chat = null;
  #turns = [];
  #stopping = null;

  constructor(card) {
    super();
    const [name, field] = [title(card), this.#part(".strength input")];
    this.card = card;
    this.#part("h2").textContent = this.element.ariaLabel = name;
    this.#part("h2").title = card.id;
    this.#part(".turns").ariaLabel = `Answers of ${name}`;
    this.#part(".remove").ariaLabel = `Remove ${name}`;
    this.#part(".remove").addEventListener("click", () => this.dispatchEvent(new Event("remove")));
    this.#part(".limit").addEventListener("click", () => document.getElementById("limit").focus());
    this.#part(".retry").addEventListener("click", () => {
      this.#part(".turns").focus();
      this.answer(this.#chat);
    });
    this.#part(".strength").hidden = !card.parent;
    field.ariaLabel = `Strength of ${name}`;
    field.addEventListener("change", () => {
      this.strength = field.validity.valid ? field.valueAsNumber : this.strength;
    });
    this.strength = 1;
    this.#setState("Ready");
  }

  get isBusy() {
    return Boolean(this.#stopping);
  }

  get strength() {
    return this.#strength;
  }

  // The chat is answered again, so that no answer stands under a strength that did not give it.
  set strength(value) {
    const strength = (this.#part(".strength input").value = this.card.parent ? value : 1);
    if (strength === this.#strength) return;
    this.#strength = strength;
    this.#clear();
    if (this.#chat) this.answer(this.#chat);
    this.dispatchEvent(new Event("change"));
  }

  stop() {
    if (!this.isBusy) return;
    this.#stopping.abort();
    this.#turns.at(-1).isAnswered = Boolean(this.#turns.at(-1).text);
    this.#end("Stopped");
  }

  // Answers the chat's questions that have no answer here, so a late or failed column catches up.
  async answer(chat) {
    if (chat !== this.#chat) this.#clear();
    if (this.#turns.at(-1)?.isAnswered === false) this.#turns.pop().element.remove();
    this.#chat = chat;
    const { signal } = (this.#stopping = new AbortController());
    this.dispatchEvent(new Event("change"));
    try {
      let last;
      while (this.#turns.length < chat.questions.length) {
        const turn = new Turn(chat.questions[this.#turns.length]);
        this.#turns.push(turn);
        this.#part(".turns").append(turn.element);
        this.#part(".turns").scrollTop = this.#part(".turns").scrollHeight;
        this.#part(".speed").textContent = "";
        this.#setState("Queued for a connection");
        last = await withConnection(() => this.#fill(turn, chat.settings, signal), signal);
        signal.throwIfAborted();
        turn.isAnswered = true;
      }
      const isAtLimit = last.numTokens >= chat.settings.max_tokens;
      // That limit is the context, or a max_new_tokens that the operator has set.
      this.#end(!last.isCut ? "Done" : isAtLimit ? "Cut off" : "Cut off at the server's limit");
    } catch (error) {
      if (!signal.aborted) this.#end("Failed", explain(error));
    }
  }

  async #fill(turn, settings, signal) {
    const view = this.#part(".turns");
    let first, last;
    signal.throwIfAborted();
    this.#setState("Waiting for the server");
    for await (last of reply(this.card, this.strength, this.#turns, settings, signal)) {
      signal.throwIfAborted();
      const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
      turn.show(last);
      if (last.scores) {
        view.scrollTop += turn.element.getBoundingClientRect().y - view.getBoundingClientRect().y;
        break;
      }
      const now = { numTokens: last.numTokens, seconds: performance.now() / 1000 };
      if (!first?.numTokens) first = now;
      this.#part(".speed").textContent = speed(first, now);
      this.#setState(last.reasoning && !last.text ? "Reasoning" : "Writing");
      if (isAtEnd) view.scrollTop = view.scrollHeight;
    }
    return last;
  }

  #clear() {
    this.stop();
    this.#turns = [];
    this.#part(".turns").replaceChildren();
  }

  #end(state, error) {
    this.#stopping = null;
    this.#setState(state, error);
    this.dispatchEvent(new Event("change"));
  }

  #setState(state, error = "") {
    if (state === this.element.dataset.state) return; // A screen reader would say it again.
    this.element.dataset.state = this.#part(".state").textContent = state;
    this.#part(".limit").hidden = state !== "Cut off";
    this.#part(".retry").hidden = !error;
    Object.assign(this.#part(".error"), { textContent: error, hidden: !error });
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

function speed(first, now) {
  const count = `${now.numTokens} ${now.numTokens === 1 ? "token" : "tokens"}`;
  const seconds = now.seconds - first.seconds;
  // Over a shorter time, the figure tells only how the network grouped the pieces.
  if (seconds < 0.1) return count;
  return `${count} · ${Math.round((now.numTokens - first.numTokens) / seconds)}/s`;
}
