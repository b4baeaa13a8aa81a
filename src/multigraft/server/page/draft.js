// Keeps what was typed through a reload or Back, for as long as the tab is open.

export function keepDraft(fields) {
  const property = (field) => (field.type === "checkbox" ? "checked" : "value");
  withStorage((storage) => {
    for (const field of fields) {
      field[property(field)] = JSON.parse(storage.getItem(field.id)) ?? field[property(field)];
    }
  });
  const save = (storage) => {
    for (const field of fields) storage.setItem(field.id, JSON.stringify(field[property(field)]));
  };
  addEventListener("input", () => withStorage(save));
}

function withStorage(use) {
  try {
    use(sessionStorage);
  } catch {
    // The page works without a draft where the browser's storage is blocked or full.
  }
}
