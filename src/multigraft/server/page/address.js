// The picks in the address, as in #model=sql&model=pirate&strength=0.5.
// A browser sends no fragment to the server, so a long one meets no limit there.

// Returns a map from model to strength, or null if the address leaves the picks open.
export function readPicks() {
  if (!location.hash) return null;
  const picks = new Map();
  let model;
  for (const [field, value] of new URLSearchParams(location.hash.slice(1))) {
    if (field === "model") picks.set((model = value), 1);
    if (field === "strength" && model && value && isFinite(value)) picks.set(model, Number(value));
  }
  return picks;
}

export function writePicks(picks) {
  const fields = new URLSearchParams();
  for (const [model, strength] of picks) {
    fields.append("model", model);
    if (strength !== 1) fields.append("strength", strength);
  }
  const hash = `#${fields.size ? fields : "none"}`;
  if (hash !== location.hash) history.replaceState(null, "", hash); // Browsers limit its rate.
}
