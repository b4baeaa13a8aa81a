// The searchable list of models.

const MAX_ROWS = 100; // A thousand would be slow to draw at every key, and nobody reads them.

const search = document.getElementById("search");
const list = document.getElementById("models");
const template = document.getElementById("row").content.firstElementChild;

export const title = (card) => (card.parent ? card.id : "Base model");
export const writes = (card) => card.kind === "generate";

export class Picker {
  #cards = [];
  #isPicked;
  #toggle;

  constructor(isPicked, toggle) {
    this.#isPicked = isPicked;
    this.#toggle = toggle;
    search.addEventListener("input", () => this.#draw());
    search.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && !event.isComposing) list.querySelector("input")?.click();
    });
    document.getElementById("picker").addEventListener("keydown", moveFocus);
  }

  show(cards) {
    this.#cards = cards;
    this.#draw();
  }

  updateTicks() {
    for (const box of list.querySelectorAll("input")) box.checked = this.#isPicked(box.value);
  }

  #draw() {
    const query = search.value.trim().toLowerCase();
    const words = query.split(/\s+/);
    const name = (card) => title(card).toLowerCase();
    const found = this.#cards
      .filter((card) => words.every((word) => name(card).includes(word)))
      .sort((a, b) => (name(b) === query) - (name(a) === query)); // Enter takes the first.
    list.replaceChildren(...found.slice(0, MAX_ROWS).map((card, at) => this.#row(card, at)));
    list.scrollTop = 0;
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
    box.addEventListener("change", () => this.#toggle(card));
    name.textContent = title(card);
    note.textContent = card.error ? "error" : writes(card) ? "" : card.kind;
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
