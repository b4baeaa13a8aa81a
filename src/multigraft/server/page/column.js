// One model's answer.

import { explain, generate } from "./api.js";
import { title } from "./picker.js";

const template = document.getElementById("column").content.firstElementChild;

export class Column {
  element = template.cloneNode(true);
  #model;
  #removal = new AbortController();

  constructor(card, onRemove) {
    this.#model = card.id;
    this.#part("h2").textContent = title(card);
    this.element.setAttribute("aria-label", title(card));
    this.#part("button").setAttribute("aria-label", `Remove ${title(card)}`);
    this.#part("button").addEventListener("click", onRemove);
    this.reset("Ready");
  }

  remove() {
    this.#removal.abort();
    this.element.remove();
  }

  reset(state) {
    this.#part(".text").textContent = this.#part(".speed").textContent = "";
    this.#part(".error").hidden = true;
    this.#setState(state);
  }

  async answer(question, stopping) {
    const signal = AbortSignal.any([stopping, this.#removal.signal]);
    const output = this.#part(".text").appendChild(new Text());
    let first;
    this.#setState("Starting");
    try {
      for await (const { text, reason, numTokens } of generate(this.#model, question, signal)) {
        const now = { numTokens, seconds: performance.now() / 1000 };
        if (!first) this.#setState("Writing");
        if (!first?.numTokens) first = now;
        output.appendData(text);
        this.#part(".speed").textContent = speed(first, now);
        if (reason) this.#setState(reason === "length" ? "Cut off" : "Done");
      }
    } catch (error) {
      this.#setState(signal.aborted ? "Stopped" : "Failed");
      if (signal.aborted) return;
      this.#part(".error").textContent = explain(error);
      this.#part(".error").hidden = false;
    }
  }

  #setState(state) {
    this.element.dataset.state = this.#part(".state").textContent = state;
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
