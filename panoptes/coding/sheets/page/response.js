// The response: its text, the quotes marked in it, the words selected in it, and its scrolling.

import { byId, make } from "./elements.js";
import { MASK, wholeWords } from "./quotes.js";
import { codesOf, sheet } from "./sheet.js";
import { quoteOf } from "./work.js";

const responseBox = byId("response");
const SCREENFUL = 0.85; // leaves a few lines in view, to read on from

export function showResponse(row) {
  getSelection().removeAllRanges();
  byId("asked").hidden = row.prompt === undefined;
  byId("prompt").textContent = row.prompt ?? "";
  const picture = (name) => Object.assign(new Image(), { src: sheet.images[name], alt: `Image ${name}` });
  byId("images").replaceChildren(...(row.images ?? []).map(picture));
  responseBox.replaceChildren();
  row.response.split(MASK).forEach((part, index) => {
    if (index) responseBox.append(make("span", { className: "mask" }, MASK));
    if (part) responseBox.append(part);
  });
  markQuotes(row);
  for (const pane of ["panes", "reading", "form"]) byId(pane).scrollTo(0, 0);
}

// Highlights leave the text's nodes alone, and so the coder's selection too.
export function markQuotes(row) {
  const ranges = [];
  for (const code of codesOf(row)) {
    const quote = quoteOf(row, code);
    const start = quote ? row.response.indexOf(quote) : -1;
    if (start >= 0) ranges.push(rangeOf(start, start + quote.length));
  }
  CSS.highlights?.set("quote", new Highlight(...ranges));
}

// The part of the response that is selected, as whole words.
export function selectedWords() {
  const selection = getSelection();
  if (selection.isCollapsed) return "";
  const text = responseBox.textContent;
  const range = selection.getRangeAt(0);
  const start = offsetOf(range.startContainer, range.startOffset);
  const end = Math.min(offsetOf(range.endContainer, range.endOffset), text.length);
  return start < end ? wholeWords(text, start, end) : "";
}

// By screenfuls. On a narrow screen, the response and the questions scroll as one.
export function scrollResponse(screens) {
  const isOwnPane = getComputedStyle(byId("reading")).overflowY === "auto";
  const pane = byId(isOwnPane ? "reading" : "panes");
  const distance = screens * SCREENFUL * pane.clientHeight;
  pane.scrollBy(0, Math.max(-pane.scrollHeight, Math.min(distance, pane.scrollHeight)));
}

// So that nobody codes a response without knowing that it goes on.
export function showWhenThereIsMore() {
  const update = () => {
    const bottomOf = (element) => element.getBoundingClientRect().bottom;
    byId("more").hidden = bottomOf(responseBox) <= bottomOf(byId("panes")) + 1;
  };
  document.addEventListener("scroll", update, { capture: true });
  const observer = new ResizeObserver(update);
  for (const id of ["panes", "asked", "response"]) observer.observe(byId(id));
}

// How many characters of the response come before a point in the page.
function offsetOf(node, offset) {
  const before = new Range();
  before.selectNodeContents(responseBox);
  before.setEnd(node, offset);
  return before.toString().length;
}

function rangeOf(start, end) {
  const range = new Range();
  const nodes = document.createTreeWalker(responseBox, NodeFilter.SHOW_TEXT);
  for (let passed = 0; passed < end && nodes.nextNode(); passed += nodes.currentNode.length) {
    const node = nodes.currentNode;
    if (passed <= start) range.setStart(node, Math.min(start - passed, node.length));
    range.setEnd(node, Math.min(end - passed, node.length));
  }
  return range;
}
