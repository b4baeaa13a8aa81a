// A question and one model's reply to it.

const MAX_LABELS = 10;

const template = document.getElementById("turn").content.firstElementChild;
const labelTemplate = document.getElementById("label").content.firstElementChild;

export class Turn {
  element = template.cloneNode(true);
  text = "";
  isAnswered = false;

  constructor(question) {
    this.question = question;
    this.#part(".question").append(question.text);
    question.image?.then((src) => Object.assign(this.#part("img"), { src, hidden: false }));
  }

  show({ text = "", reasoning = "", lacksTemplate, scores }) {
    this.text = text;
    write(this.#part(".text"), text);
    write(this.#part(".reasoning"), reasoning);
    this.#part("details").hidden = !reasoning;
    this.#part(".note").hidden = !lacksTemplate;
    if (!scores) return;
    const likeliest = scores.toSorted((a, b) => b[1] - a[1]).slice(0, MAX_LABELS);
    this.#part(".labels").replaceChildren(...likeliest.map(bar));
    this.#part(".labels").hidden = false;
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

// Appending keeps what the reader has selected.
function write(element, text) {
  const node = element.firstChild ?? element.appendChild(new Text());
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function bar([label, score]) {
  const row = labelTemplate.cloneNode(true);
  const [name, figure, meter] = row.children;
  name.textContent = label;
  figure.textContent = score.toFixed(3); // A regression's score is no percentage.
  meter.value = score;
  return row;
}
