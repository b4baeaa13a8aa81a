// How models' names are shown, sorted and searched.

const collator = new Intl.Collator("en", { numeric: true });

export const title = (card) => (card.parent ? card.id : "Base model");
export const byName = (a, b) => collator.compare(a.id, b.id);

// Exact matches come first, because Enter takes the first.
export function matching(cards, text) {
  const query = plain(text.trim());
  const words = query.split(/\s+/);
  const names = (card) => [card.id, title(card)].map(plain);
  const closeness = (card) => (card.id === text.trim()) + names(card).includes(query);
  return cards
    .filter((card) => words.every((word) => names(card).some((name) => name.includes(word))))
    .sort((a, b) => closeness(b) - closeness(a));
}

function plain(text) {
  return text.normalize("NFKD").replace(/\p{Mark}/gu, "").toLowerCase();
}
