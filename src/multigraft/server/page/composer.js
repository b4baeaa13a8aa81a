// A form in which a question is written: its text, and perhaps an image.

const MAX_IMAGE_MIB = 32; // as the server's limit

const template = document.getElementById("attachment").content.firstElementChild;

export class Composer {
  #text;
  #attachment = template.cloneNode(true);
  #image = null; // a promise of its data URL

  constructor(form, onQuestion) {
    const chooser = this.#part("input");
    this.#text = form.querySelector("textarea");
    form.querySelector(".buttons").prepend(this.#attachment);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      onQuestion({ text: this.#text.value, image: this.#image });
    });
    this.#text.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.querySelector(".primary").click();
    });
    this.#text.addEventListener("paste", ({ clipboardData }) => {
      // A spreadsheet copies its cells both as text and as a picture.
      const [file] = clipboardData.types.includes("text/plain") ? [] : clipboardData.files;
      if (file && !this.#attachment.hidden) this.#attach(file);
    });
    chooser.addEventListener("change", () => {
      this.#attach(chooser.files[0]);
      chooser.value = ""; // The same file can then be chosen again.
    });
    this.#part("button").addEventListener("click", () => {
      if (this.#image) this.#attach(null);
      else chooser.click();
    });
    this.#attach(null);
  }

  allowImages(isAllowed) {
    this.#attachment.hidden = !isAllowed;
    if (!isAllowed) this.#attach(null);
  }

  clear() {
    this.#text.value = "";
    this.#attach(null);
  }

  #attach(file) {
    const isTooLarge = file?.size > MAX_IMAGE_MIB * 2 ** 20;
    const image = (this.#image = file && !isTooLarge ? dataUrl(file) : null);
    this.#complain(isTooLarge ? `Choose an image of up to ${MAX_IMAGE_MIB} MiB.` : "");
    this.#part("button").textContent = image ? "Remove image" : "Add image";
    this.#part("img").hidden = true;
    image?.then(
      (src) => image === this.#image && Object.assign(this.#part("img"), { src, hidden: false }),
      (error) => this.#complain(error.message),
    );
  }

  #complain(message) {
    Object.assign(this.#part(".error"), { textContent: message, hidden: !message });
  }

  #part(selector) {
    return this.#attachment.querySelector(selector);
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(reader.error));
    reader.readAsDataURL(file);
  });
}
