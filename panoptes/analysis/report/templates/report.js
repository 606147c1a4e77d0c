"use strict";
// The browser of answers. Their text only ever becomes `textContent`.
const data = JSON.parse(document.getElementById("data").textContent);
const [form, search, cards, matches, more] = ["filters", "search", "cards", "matches", "more"].map(
  (id) => document.getElementById(id),
);
const PAGE = 5;
let found = [];

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(
    Object.assign(document.createElement(tag), { textContent: text, className }),
  );
}

const filters = data.fields.flatMap((name, field) => {
  const values = [...new Set(data.answers.flatMap((answer) => answer.values[field]))];
  if (values.length < 2) return [];
  values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const select = add(add(form, "label", name), "select");
  select.name = name;
  for (const value of ["any", ...values]) add(select, "option", value);
  return [{ field, select, values }];
});

function card(answer) {
  const article = add(cards, "article");
  const heading = add(article, "h4", answer.values[0][0]);
  add(heading, "span", answer.title);
  const tags = add(article, "p", "", "tags");
  data.fields.forEach((name, field) => {
    const value = answer.values[field].join("; ");
    const usual = field === data.fields.length - 1 && ["end", "unknown"].includes(value);
    if (field && value && !usual) {
      add(tags, "span", `${name}: ${value}`, field < data.conditions ? "" : "code");
    }
  });
  add(article, "p", answer.text || "(empty)", "text").dir = "auto";
  const details = add(article, "details");
  const parts = answer.reasoning ? "Prompt, reasoning" : "Prompt";
  add(details, "summary", `${parts} and each coder's codes`);
  for (const digest of answer.images) {
    const alt = `Image ${digest.slice(0, 12)}, in logs/images`;
    if (digest in data.images) Object.assign(add(details, "img", "", "shown"), { src: data.images[digest], alt });
    else add(details, "p", alt, "note");
  }
  add(details, "p", data.prompts[answer.prompt], "text").dir = "auto";
  if (answer.reasoning) add(details, "p", `[reasoning] ${answer.reasoning}`, "text").dir = "auto";
  add(details, "p", [...answer.coders, answer.id].join("\n"), "text note");
}

function extend(count) {
  const shown = cards.children.length;
  found.slice(shown, shown + count).forEach(card);
  more.hidden = cards.children.length >= found.length;
}

function refresh() {
  const words = search.value.toLowerCase();
  const chosen = filters.filter(({ select }) => select.selectedIndex > 0);
  found = data.answers.filter(
    (answer) =>
      chosen.every(({ field, select, values }) =>
        answer.values[field].includes(values[select.selectedIndex - 1]),
      ) && `${answer.text} ${answer.title} ${answer.id}`.toLowerCase().includes(words),
  );
  const [some, held, total] = [found.length, data.answers.length, data.total].map((count) =>
    count.toLocaleString("en"),
  );
  const sample = held === total ? "" : `, a random sample of all ${total} in tidy.csv`;
  matches.textContent = `${some} of ${held} answers${sample}.`;
  cards.replaceChildren();
  extend(PAGE);
}

// A browser would refill the form after Back without telling the list, so the page keeps its own.
const controls = [search, ...filters.map(({ select }) => select)];
if (history.state?.length === controls.length) {
  controls.forEach((control, index) => (control.value = history.state[index]));
}
form.addEventListener("input", () => {
  history.replaceState(controls.map((control) => control.value), "");
  refresh();
});
form.addEventListener("submit", (event) => event.preventDefault());
more.addEventListener("click", () => extend(PAGE * 4));
refresh();

// On a phone a figure fits the screen, and a tap makes it large enough to read.
for (const image of document.images) {
  image.addEventListener("click", () => image.classList.toggle("zoomed"));
}

// Paper cannot unfold, so the short tables print open.
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("section > details:not(.long, [open])")) {
    details.open = true;
    addEventListener("afterprint", () => (details.open = false), { once: true });
  }
});
