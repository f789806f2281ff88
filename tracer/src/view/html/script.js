"use strict";
const form = /** @type {HTMLFormElement} */ (document.querySelector("form"));
const flows = [...document.querySelectorAll("details")].filter((it) => it.matches(".flow"));
const texts = flows.map((flow) => flow.textContent.toLowerCase());

/** @param {string} name */
function field(name) {
  return /** @type {HTMLInputElement} */ (form.elements.namedItem(name));
}

function filter() {
  const words = field("search").value.toLowerCase().split(/\s+/);
  flows.forEach((flow, index) => {
    const matches = words.every((word) => texts[index].includes(word));
    flow.hidden = !(matches && field(flow.dataset.verdict ?? "").checked);
  });
  const shown = flows.filter((flow) => !flow.hidden).length;
  field("shown").value = `${shown} of ${flows.length} shown`;
}

/** @param {string} hash */
function reveal(hash) {
  const flow = flows.find((it) => `#${it.id}` === hash);
  if (!flow) return;
  if (flow.hidden) {
    form.reset();
    filter();
  }
  flow.open = true;
  flow.querySelector("summary")?.focus();
}

form.hidden = flows.length === 0;
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("click", ({ target }) => {
  if (target instanceof HTMLAnchorElement) reveal(target.hash);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== field("search")) {
    event.preventDefault();
    field("search").focus();
  }
});
filter();
reveal(location.hash);
