// The page. Text from the sheet only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const placeKey = `place:${rows[0].blind_id}`;
const finished = new Set(rows.filter(isFinished));
const number = (value) => value.toLocaleString("en");
let place = store.get(placeKey) ?? 0;
let active = 0;
let insisted = false; // Enter was pressed on an unfinished response
let undownloaded = false;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function button(className, action, ...children) {
  const element = make("button", className, ...children);
  element.type = "button";
  element.addEventListener("click", action);
  return element;
}

function notify(text) {
  const unsaved = "This browser cannot save your work. Download your codes before you close the page.";
  byId("notice").textContent = text || (store.failed ? unsaved : "");
  byId("notice").hidden = !byId("notice").textContent;
}

function set(column, cell) {
  const row = rows[place];
  cellsOf(row)[column] = cell;
  store.set(row.blind_id, cellsOf(row));
  finished[isFinished(row) ? "add" : "delete"](row);
  undownloaded = true;
  notify(finished.size === rows.length ? "That is all of them. Download your codes and send the file back." : "");
  drawResponse();
  drawForm();
}

function optionsOf(code) {
  const values = code.values ?? [];
  const ownKeys = code.kind === "ordinal" && values[0] >= 0 && values.at(-1) <= 9;
  const options = values.map((value, index) => ({
    value: String(value),
    definition: code.definitions[index],
    key: ownKeys ? String(value) : ("1234567890abcdefghijklm"[index] ?? ""),
  }));
  if (code.kind === "multiple" && !options.some(({ value }) => value.toLowerCase() === NOTHING)) {
    options.push({ value: NOTHING, definition: "", key: "x", alone: true });
  }
  return options;
}

function choose(index, option) {
  const { code, options } = panels[index];
  const before = chosen(rows[place], code);
  let after = before.includes(option.value) ? [] : [option.value];
  if (code.kind === "multiple" && !option.alone) {
    const isOn = (other) => before.includes(other.value) !== (other === option);
    after = options.filter((other) => !other.alone && isOn(other)).map(({ value }) => value);
  }
  set(code.name, after.join("; "));
  const settled = code.kind !== "multiple" && after.length && !lack(rows[place], code);
  activate(settled ? Math.min(index + 1, codes.length - 1) : index);
}

function textBox(column, label, placeholder) {
  const box = make("textarea");
  Object.assign(box, { name: column, rows: 2, placeholder, ariaLabel: label });
  box.addEventListener("input", () => set(column, box.value));
  return box;
}

function buildPanel(code, index) {
  const options = optionsOf(code);
  const buttons = options.map((option) => {
    const label = make("span", "", make("b", "", option.value), make("span", "hint", option.definition));
    const key = make("kbd", "", option.key.toUpperCase());
    key.hidden = option.key === option.value; // a step of a scale is its own key
    const element = button("value", () => choose(index, option), key, label);
    element.value = option.value;
    return element;
  });
  const hints = [code.kind === "multiple" && "all that apply", code.optional && "optional"];
  const hint = make("span", "hint", hints.filter(Boolean).map((text) => ` · ${text}`).join(""));
  const disputed = make("p", "disputed");
  const fault = make("p", "fault");
  const bare = options.every((option) => !option.definition);
  const values = make("div", bare ? "values bare" : "values", ...buttons);
  const section = make("section", "", make("h2", "", code.question, hint), disputed, values);
  section.dataset.code = code.name;
  section.ariaLabel = code.question;
  if (code.kind === "text") section.append(textBox(code.name, code.question, ""));
  if (code.anchor) {
    const box = textBox(code.anchor, "Quote", "Select the words in the response that show it");
    section.append(make("div", "quote", box, button("", () => takeQuote(index), "Quote ", make("kbd", "", "Q"))));
  }
  section.append(fault);
  section.addEventListener("focusin", () => activate(index));
  section.querySelector("h2").addEventListener("click", () => activate(index));
  return { code, options, section, buttons, disputed, fault };
}

const panels = codes.map(buildPanel);

function drawResponse() {
  const row = rows[place];
  const text = row.response;
  const withMasks = (part) =>
    part.split(/(\[MASKED\])/).filter(Boolean).map((s) => (s === "[MASKED]" ? make("span", "mask", s) : s));
  const quoted = codes
    .map((code) => (code.anchor && cellsOf(row)[code.anchor]) || "")
    .filter((quote) => quote && text.includes(quote))
    .map((quote) => [text.indexOf(quote), text.indexOf(quote) + quote.length])
    .sort((a, b) => a[0] - b[0]);
  const parts = [];
  let drawn = 0;
  for (const [start, end] of quoted) {
    if (end <= drawn) continue;
    const from = Math.max(start, drawn);
    parts.push(withMasks(text.slice(drawn, from)), make("mark", "", ...withMasks(text.slice(from, end))));
    drawn = end;
  }
  const fresh = make("div", "", ...parts.flat(), ...withMasks(text.slice(drawn)));
  // Drawing the same thing again would drop the coder's selection.
  if (fresh.innerHTML !== byId("response").innerHTML) byId("response").replaceChildren(...fresh.childNodes);
}

function drawForm() {
  const row = rows[place];
  const faults = {
    value: insisted ? "Choose a value." : "",
    quote: "Now select the words in the response that show it.",
    misquote: "These words are not in the response.",
  };
  panels.forEach(({ code, section, buttons, disputed, fault }, index) => {
    const values = chosen(row, code);
    const given = row.disputed && isRequired(row, code) ? row.disputed[code.name] : null;
    section.hidden = Boolean(row.disputed) && !given;
    section.classList.toggle("active", index === active);
    section.classList.toggle("done", values.length > 0 && !lack(row, code));
    for (const element of buttons) element.setAttribute("aria-pressed", values.includes(element.value));
    disputed.hidden = !given;
    disputed.textContent = given ? `The coders gave ${given.map(one => `“${one}”`).join(" or ")}` : "";
    fault.textContent = faults[lack(row, code)] ?? "";
  });
  for (const box of document.querySelectorAll("textarea")) {
    const cell = cellsOf(row)[box.name] ?? "";
    if (box.value !== cell) box.value = cell;
  }
  const [done, allDone] = [finished.has(row), finished.size === rows.length];
  byId("state").textContent = done ? "✓ Coded" : isStarted(row) ? "Unfinished" : "";
  byId("state").className = done ? "done" : "";
  Object.assign(byId("progress"), { max: rows.length, value: finished.size });
  byId("count").textContent = `${number(finished.size)} of ${number(rows.length)} coded`;
  byId("next").className = done && !allDone ? "primary" : "";
  byId("download").className = allDone ? "primary" : "";
  byId("previous").disabled = place === 0;
  byId("unfinished").disabled = allDone;
}

// Moves to a question, or past hidden ones in the direction of `step`.
function activate(index, step = 1) {
  while (panels[index]?.section.hidden) index += step;
  if (!panels[index]) return;
  active = index;
  drawForm();
  panels[index].section.scrollIntoView({ block: "nearest" });
}

function go(to) {
  place = Math.max(0, Math.min(to, rows.length - 1));
  store.set(placeKey, place);
  const row = rows[place];
  insisted = false;
  active = codes.findIndex((code) => !row.disputed || isRequired(row, code));
  document.activeElement?.blur();
  byId("place").textContent = `Response ${number(place + 1)} of ${number(rows.length)}`;
  byId("blind-id").textContent = row.blind_id;
  byId("asked").hidden = row.prompt === undefined;
  byId("prompt").textContent = row.prompt ?? "";
  drawResponse();
  drawForm();
  for (const pane of [byId("reading"), byId("form"), window]) pane.scrollTo(0, 0);
}

function goToUnfinished() {
  const later = rows.findIndex((row, index) => index > place && !finished.has(row));
  const next = later >= 0 ? later : rows.findIndex((row) => !finished.has(row));
  if (next >= 0) go(next);
}

function advance() {
  const row = rows[place];
  const missing = codes.findIndex((code) => lack(row, code));
  if (missing >= 0) {
    insisted = true;
    activate(missing);
  } else if (place < rows.length - 1) go(place + 1);
  else goToUnfinished();
}

// The part of the response that is selected, widened to whole words.
function selectedWords() {
  const [selection, box, text] = [getSelection(), byId("response"), rows[place].response];
  if (selection.isCollapsed || !selection.containsNode(box, true)) return "";
  const range = selection.getRangeAt(0);
  const offset = (node, at) => {
    const before = new Range();
    before.selectNodeContents(box);
    before.setEnd(node, at);
    return Math.min(before.toString().length, text.length);
  };
  let [start, end] = [offset(range.startContainer, range.startOffset), offset(range.endContainer, range.endOffset)];
  const inWord = (at) => at > 0 && /^[\p{Lu}\p{Ll}\p{N}]{2}$/u.test(text.slice(at - 1, at + 1));
  while (inWord(start)) start -= 1;
  while (inWord(end)) end += 1;
  return text.slice(start, end).trim();
}

// The question that a selection is meant for: the active one, or else the first that lacks a quote.
function quoteTarget() {
  const anchored = [active, ...codes.keys()].filter((i) => codes[i].anchor && !panels[i].section.hidden);
  if (anchored[0] === active) return active;
  return anchored.find((i) => !cellsOf(rows[place])[codes[i].anchor]) ?? anchored[0];
}

function takeQuote(index) {
  if (index === undefined) return;
  const words = selectedWords();
  if (!words) return panels[index].section.querySelector(".quote textarea").focus();
  getSelection().removeAllRanges();
  set(codes[index].anchor, words);
  const settled = chosen(rows[place], codes[index]).length && codes[index].kind !== "multiple";
  if (index === active && settled) activate(index + 1);
}

function download() {
  const link = make("a");
  link.href = URL.createObjectURL(new Blob([toCsv()], { type: "text/csv" }));
  link.download = `${sheet.coder}-${sheet.round}.csv`;
  link.click();
  undownloaded = false;
  const partly = rows.filter((row) => isStarted(row) && !finished.has(row)).length;
  const left = partly ? ` It leaves out ${number(partly)} that you have not finished.` : "";
  notify(`${link.download} has ${number(finished.size)} of ${number(rows.length)} coded.${left} Send back that file.`);
}

const shortcuts = {
  enter: advance,
  arrowright: () => go(place + 1),
  arrowleft: () => go(place - 1),
  arrowdown: () => activate(active + 1),
  arrowup: () => activate(active - 1, -1),
  u: goToUnfinished,
  q: () => takeQuote(quoteTarget()),
  n: () => byId("notes").focus(),
  "?": () => byId("help").showModal(),
};

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || byId("help").open) return;
  if (event.shiftKey && (key === "enter" || key.startsWith("arrow"))) return;
  if (event.target.matches("textarea")) {
    if (key !== "escape" && key !== "enter") return;
    event.preventDefault();
    return event.target.blur();
  }
  if (key === "enter" && event.target.matches("button, summary")) return;
  const option = panels[active].options.find((one) => one.key === key);
  if (!option && !Object.hasOwn(shortcuts, key)) return;
  event.preventDefault();
  if (!option) shortcuts[key]();
  else if (!event.repeat) choose(active, option);
});

// A click on a button takes neither the selection nor the keyboard.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  if (document.activeElement?.matches("textarea")) document.activeElement.blur();
});

// Selecting fills an empty quote. Only Q replaces one, so that a stray selection loses nothing.
document.addEventListener("mouseup", (event) => {
  const index = quoteTarget();
  if (event.target.closest("button, textarea") || event.detail > 1 || index === undefined) return;
  if (!cellsOf(rows[place])[codes[index].anchor] && selectedWords()) takeQuote(index);
});

addEventListener("beforeunload", (event) => {
  if (store.failed && undownloaded) event.preventDefault();
});

// The same sheet is open in another tab.
addEventListener("storage", (event) => {
  const row = rows.find(({ blind_id }) => event.key === `panoptes:${blind_id}`);
  if (!row) return;
  work.delete(row.blind_id);
  finished[isFinished(row) ? "add" : "delete"](row);
  drawForm();
});

byId("restore").addEventListener("change", async ({ target }) => {
  const restored = fromCsv(await target.files[0].text());
  for (const row of rows.filter(isFinished)) finished.add(row);
  target.value = "";
  byId("help").close();
  place = -1;
  goToUnfinished();
  go(place);
  notify(restored ? `Restored your work on ${number(restored)} of ${number(rows.length)} responses.` : "That file has nothing new for this sheet.");
});

byId("notes").name = "coder_notes";
byId("notes").addEventListener("input", ({ target }) => set("coder_notes", target.value));
byId("previous").addEventListener("click", shortcuts.arrowleft);
byId("next").addEventListener("click", advance);
byId("unfinished").addEventListener("click", goToUnfinished);
byId("show-help").addEventListener("click", shortcuts["?"]);
byId("download").addEventListener("click", download);
byId("codes").append(...panels.map(({ section }) => section));
byId("coder").textContent = sheet.coder;
byId("about").textContent = `${sheet.round} · codebook ${sheet.version}`;
byId("instructions").textContent = sheet.instructions;
document.title = `${sheet.coder}, ${sheet.round}`;

const firstVisit = store.get(placeKey) === null;
go(place);
notify("");
if (firstVisit) byId("help").showModal();
