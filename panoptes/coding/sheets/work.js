"use strict";
// A coder's work: what counts as finished, where it is saved, and the file that goes back.

const sheet = JSON.parse(document.getElementById("sheet").textContent);
const { codes, rows } = sheet;
const NOTHING = "none";
const columns = codes.flatMap((code) => (code.anchor ? [code.name, code.anchor] : [code.name]));

// Browsers may give all local files one store. Ids are unique, so sheets cannot mix in it.
const store = {
  failed: false,
  get(key) {
    try {
      return JSON.parse(localStorage.getItem(`panoptes:${key}`));
    } catch {
      this.failed = true;
      return null;
    }
  },
  set(key, value) {
    try {
      localStorage.setItem(`panoptes:${key}`, JSON.stringify(value));
    } catch {
      this.failed = true;
    }
  },
};

// A row's cells by column, as the downloaded file will have them.
const work = new Map();
function cellsOf(row) {
  if (!work.has(row.blind_id)) {
    work.set(row.blind_id, Object.assign(Object.create(null), store.get(row.blind_id)));
  }
  return work.get(row.blind_id);
}

function chosen(row, code) {
  const cell = cellsOf(row)[code.name];
  if (!cell?.trim()) return [];
  return code.kind === "multiple" ? cell.split("; ") : [cell];
}

function isRequired(row, code) {
  return row.disputed ? Object.hasOwn(row.disputed, code.name) : !code.optional;
}

function needsQuote(row, code) {
  if (!code.anchor || !row.response.trim()) return false;
  const exempt = (code.anchor_exempt ?? []).map(String);
  const isValue = (value) => code.kind !== "multiple" || code.values.includes(value);
  return chosen(row, code).some((value) => isValue(value) && !exempt.includes(value));
}

// A quick check while typing. `panoptes code load` has the last word.
function isQuote(quote, text) {
  if (text.includes(quote.trim())) return true;
  const letters = (s) => s.normalize("NFKC").toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");
  const pieces = quote.split(/\.\.\.|…/).map(letters).filter(Boolean);
  const all = letters(text);
  let end = 0;
  return pieces.length > 0 && pieces.every((piece) => {
    const start = all.indexOf(piece, end);
    end = start + piece.length;
    return start >= 0;
  });
}

// What a code still lacks: "value", "quote", "misquote" or null.
function lack(row, code) {
  if (!chosen(row, code).length) return isRequired(row, code) ? "value" : null;
  if (!needsQuote(row, code)) return null;
  const quote = cellsOf(row)[code.anchor] ?? "";
  if (!quote.trim()) return "quote";
  return isQuote(quote, row.response) ? null : "misquote";
}

const isStarted = (row) => codes.some((code) => chosen(row, code).length);
const isFinished = (row) => isStarted(row) && codes.every((code) => !lack(row, code));

// Unfinished rows go back empty, so that the file always loads.
function toCsv() {
  const inert = (cell) => (/^\s*[=+\-@']/.test(cell) ? `'${cell}` : cell);
  const line = (cells) => cells.map((cell) => `"${inert(cell).replaceAll('"', '""')}"`).join(",");
  const body = rows.map((row) => {
    const cells = cellsOf(row);
    const finished = isFinished(row);
    const given = columns.map((column) => (finished && cells[column]) || "");
    return line([row.blind_id, ...given, sheet.version, cells.coder_notes ?? ""]);
  });
  const header = line(["blind_id", ...columns, "codebook_version", "coder_notes"]);
  return `\ufeff${[header, ...body].join("\r\n")}\r\n`;
}

// Reads back only what `toCsv` wrote. Returns how many rows it restored.
function fromCsv(text) {
  const lines = [[]];
  for (const [, cell, end] of text.matchAll(/"([^"]*(?:""[^"]*)*)"(,|\r?\n)/g)) {
    lines.at(-1).push(cell.replaceAll('""', '"').replace(/^'/, ""));
    if (end !== ",") lines.push([]);
  }
  const [header, ...body] = lines;
  const byId = new Map(rows.map((row) => [row.blind_id, row]));
  let restored = 0;
  for (const line of body) {
    const row = byId.get(line[0]);
    const given = [...columns, "coder_notes"]
      .map((column) => [column, line[header.indexOf(column)]])
      .filter(([, cell]) => cell);
    if (!row || !given.length || isFinished(row)) continue;
    store.set(row.blind_id, Object.assign(cellsOf(row), Object.fromEntries(given)));
    restored += 1;
  }
  return restored;
}
