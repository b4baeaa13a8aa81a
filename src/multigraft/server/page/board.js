// The columns of the picked models, kept in agreement with the server's list.

import { Column } from "./column.js";

const answers = document.getElementById("answers");
const gone = document.getElementById("gone");

export class Board {
  #cards = new Map(); // by model
  #columns = new Map(); // by model
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get columns() {
    return [...this.#columns.values()];
  }

  get picks() {
    return new Map(this.columns.map((column) => [column.card.id, column.strength]));
  }

  set picks(picks) {
    for (const model of this.#columns.keys()) if (!picks.has(model)) this.#remove(model);
    for (const [model, strength] of picks) {
      if (!this.#cards.has(model)) continue;
      const column = this.#columns.get(model) ?? this.#create(model);
      this.#columns.delete(model); // The order is that of the picks.
      this.#columns.set(model, column);
      answers.append(column.element);
      column.strength = strength;
    }
    this.#tellGone([...picks.keys()].filter((model) => !this.#cards.has(model)));
    this.#onChange();
  }

  has(model) {
    return this.#columns.has(model);
  }

  toggle(model) {
    if (this.has(model)) this.#remove(model);
    else answers.append(this.#create(model).element);
    this.#tellGone([]);
    this.#onChange();
  }

  // A column outlives its model until its answer ends, as the server's request does.
  agreeWith(cards) {
    this.#cards = new Map(cards.map((card) => [card.id, card]));
    const dead = [];
    for (const [model, column] of this.#columns) {
      if (this.#cards.has(model)) column.card = this.#cards.get(model);
      else if (!column.isBusy) dead.push(model);
    }
    if (!dead.length) return;
    for (const model of dead) this.#remove(model);
    this.#tellGone(dead);
    this.#onChange();
  }

  #create(model) {
    const column = new Column(this.#cards.get(model));
    column.addEventListener("change", this.#onChange);
    column.addEventListener("remove", () => {
      answers.focus();
      this.toggle(model);
    });
    this.#columns.set(model, column);
    return column;
  }

  #remove(model) {
    const column = this.#columns.get(model);
    this.#columns.delete(model);
    column.stop();
    column.element.remove();
  }

  #tellGone(models) {
    gone.textContent = models.length ? `Not on the server: ${models.join(", ")}` : "";
  }
}
