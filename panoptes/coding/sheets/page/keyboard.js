// What each key does. Enter never changes an answer.

import { byId } from "./elements.js";
import {
  clearAnswer,
  highlighted,
  isTypedIn,
  mayChange,
  moveBy,
  moveTo,
  openAfter,
  pressKey,
  shownRow,
} from "./form.js";
import { showHelp } from "./help.js";
import { goBy, goToUnfinished, stepOn } from "./navigation.js";
import { notify } from "./notice.js";
import { quoteForHighlighted } from "./quoting.js";
import { scrollResponse } from "./response.js";
import { faultOf, needsQuote } from "./work.js";

const NUMBER_KEY = /^[\d.,-]$/;
const OPTION_KEY = /^[\d.x/-]$/;
const TYPING_PAUSE_MS = 800;

// These may be held down.
const MOVES = new Map([
  ["arrowright", () => goBy(1)],
  ["arrowleft", () => goBy(-1)],
  ["arrowdown", () => moveBy(1)],
  ["arrowup", () => moveBy(-1)],
  [" ", (event) => scrollResponse(event.shiftKey ? -1 : 1)],
  ["pagedown", () => scrollResponse(1)],
  ["pageup", () => scrollResponse(-1)],
  ["end", () => scrollResponse(Infinity)],
  ["home", () => scrollResponse(-Infinity)],
]);
const COMMANDS = new Map([
  ["enter", stepOn],
  ["backspace", clearHighlighted],
  ["delete", clearHighlighted],
  ["q", quoteForHighlighted],
  ["u", goToUnfinished],
  ["n", () => byId("notes").focus()],
  ["?", showHelp],
]);

let lastStrayKey = -Infinity; // when a letter that is no shortcut was typed outside a box

export function listenForKeys() {
  document.addEventListener("keydown", (event) => {
    const isBrowsers = event.ctrlKey || event.metaKey || event.altKey || event.isComposing;
    if (isBrowsers || !event.key || document.querySelector("dialog[open]")) return;
    const handle = event.target.matches("textarea, input") ? keyInBox : keyOnPage;
    if (handle(event, event.key.toLowerCase())) event.preventDefault();
  });
}

// Each of these returns whether it took the key from the browser.

function keyInBox(event, key) {
  const box = event.target;
  if (key === "escape" || (key === "enter" && box === highlighted?.quoteBox)) {
    leave(box, key);
    return true;
  }
  if (box === byId("notes")) return false;
  if (box === highlighted?.valueBox && isShortcutInBox(box, key) && run(event, key)) return true;
  const edits = key.length === 1 || ["enter", "backspace", "delete"].includes(key);
  return edits && !mayChange(box);
}

// The keys that a box has no use for, and so leaves to the page.
function isShortcutInBox(box, key) {
  const isEmpty = box.value === "";
  const movesOn = ["enter", "arrowup", "arrowdown", "pageup", "pagedown"].includes(key);
  if (highlighted.code.kind === "text") return isEmpty && (movesOn || key.startsWith("arrow"));
  return movesOn || (isEmpty && !NUMBER_KEY.test(key));
}

// Enter stays with a quote that is missing or wrong. Escape always leaves.
function leave(box, key) {
  if (key === "enter" && faultOf(shownRow, highlighted.code)) return;
  if (box !== byId("notes") && isTypedIn(highlighted)) moveTo(openAfter(highlighted));
  else if (highlighted) highlighted.section.focus();
  else box.blur();
}

function keyOnPage(event, key) {
  if (isStrayTyping(event, key)) return true;
  if (event.shiftKey && key.startsWith("arrow")) return false; // it extends a selection
  const isControl = event.target.matches("button, summary");
  if (isControl && (key === " " || (key === "enter" && !event.target.matches(".value, .other"))))
    return false;
  if (!startsTyping(key)) return run(event, key);
  if (!mayChange()) return true;
  highlighted.focusValueBox();
  return false;
}

function startsTyping(key) {
  if (!highlighted?.valueBox) return false;
  if (highlighted.code.kind !== "text") return NUMBER_KEY.test(key);
  const isQuoting = key === "q" && needsQuote(shownRow, highlighted.code);
  return key.length === 1 && key !== " " && !isQuoting;
}

function run(event, key) {
  if (MOVES.has(key)) {
    MOVES.get(key)(event);
  } else if (COMMANDS.has(key)) {
    if (!event.repeat) COMMANDS.get(key)();
  } else if (OPTION_KEY.test(key)) {
    if (!event.repeat && mayChange()) pressKey(key);
  } else {
    return false;
  }
  return true;
}

function clearHighlighted() {
  if (mayChange()) clearAnswer(highlighted);
}

// A coder who believes that they are in a box types sentences. From the first letter that is no
// shortcut until they pause, no key counts.
function isStrayTyping(event, key) {
  const isShortcut = COMMANDS.has(key) || OPTION_KEY.test(key) || startsTyping(key);
  const begins = /^\p{L}$/u.test(key) && !isShortcut;
  const isTyping = key.length === 1 || key === "enter" || key === "backspace";
  const goesOn = isTyping && event.timeStamp - lastStrayKey < TYPING_PAUSE_MS;
  if (!begins && !goesOn) return false;
  lastStrayKey = event.timeStamp;
  notify("You are not in a box, so that typing was ignored. To write a note, press N.");
  return true;
}
