// The API key. It stays in memory, and goes with the tab.

const dialog = document.getElementById("key-dialog");
const input = document.getElementById("key");
const button = document.getElementById("give-key");
let key = "";
let asking = null; // Requests that are refused together share one question.

export const currentKey = () => key;
export const isKeyWithheld = () => !button.hidden;

// The promise resolves to whether there is a key to try after the refused one.
export async function newKey(refused) {
  if (refused !== key) return true;
  asking ??= ask().finally(() => (asking = null));
  return asking;
}

async function ask() {
  document.getElementById("key-refused").hidden = !key;
  dialog.returnValue = input.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  button.hidden = Boolean(dialog.returnValue);
  if (isKeyWithheld()) {
    button.focus();
    return false;
  }
  // A header holds bytes, and the server compares them as UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(input.value.trim()));
  return true;
}

document.getElementById("key-cancel").addEventListener("click", () => dialog.close());
