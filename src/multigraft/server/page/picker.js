// The searchable list of models.

import { matching, title } from "./names.js";

const MAX_ROWS = 100; // A thousand would be slow to draw at every key, and nobody reads them.

const picker = document.getElementById("picker");
const search = document.getElementById("search");
const list = document.getElementById("models");
const template = document.getElementById("row").content.firstElementChild;
const narrow = matchMedia("(width < 46rem)"); // as in style.css

export class Picker {
  #cards = [];
  #board;

  constructor(board) {
    this.#board = board;
    search.addEventListener("input", () => {
      this.#draw();
      list.scrollTop = 0;
    });
    search.addEventListener("keydown", (event) => {
      const picksFirst = event.key === "Enter" && !event.isComposing && search.value.trim();
      if (picksFirst) list.querySelector("input")?.click();
    });
    picker.addEventListener("keydown", moveFocus);
    narrow.addEventListener("change", () => (picker.open = !narrow.matches));
    picker.open = !narrow.matches;
  }

  show(cards) {
    const shown = (each) => JSON.stringify(each.map((card) => [card.id, card.error, card.kind]));
    if (shown(cards) === shown(this.#cards)) return;
    const focused = list.querySelector(":focus")?.value;
    this.#cards = cards;
    this.#draw();
    [...list.querySelectorAll("input")].find((box) => box.value === focused)?.focus();
  }

  updateTicks() {
    for (const box of list.querySelectorAll("input")) box.checked = this.#board.has(box.value);
  }

  #draw() {
    const found = matching(this.#cards, search.value);
    list.replaceChildren(...found.slice(0, MAX_ROWS).map((card, at) => this.#row(card, at)));
    this.updateTicks();
    const total = found.length.toLocaleString("en");
    document.getElementById("count").textContent =
      found.length > MAX_ROWS
        ? `First ${MAX_ROWS} of ${total}`
        : `${total} ${found.length === 1 ? "model" : "models"}`;
  }

  #row(card, at) {
    const row = template.cloneNode(true);
    const [box, name, note] = row.children;
    box.value = card.id;
    box.tabIndex = at ? -1 : 0; // The list is one stop for Tab, and the arrows move within it.
    box.addEventListener("change", () => this.#board.toggle(card.id));
    name.textContent = title(card);
    note.textContent = card.error ? "error" : card.kind === "generate" ? "" : card.kind;
    note.classList.toggle("bad", Boolean(card.error));
    row.title = card.error ?? card.id;
    return row;
  }
}

function moveFocus(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [search, ...list.querySelectorAll("input")];
  if (!step || event.isComposing || !stops.includes(event.target)) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
}
