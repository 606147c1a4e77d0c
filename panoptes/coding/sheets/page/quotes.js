// Whether words quote a response. This follows anchors.py, and one set of cases tests both.

export const MASK = "[MASKED]";

const UNSPACED = String.raw`\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff`;
const LETTER = String.raw`(?:(?![${UNSPACED}])[\p{L}\p{N}])`;
const WORD = new RegExp(`[${UNSPACED}]|${LETTER}+`, "gu");
const WITHIN_WORD = new RegExp(String.raw`^(?:${LETTER}|\p{M})(?:${LETTER}|\p{M})$`, "u");
const KOREAN = /[\uac00-\ud7a3]/;
const GAP = new RegExp(
  [
    String.raw`\.\s?\.\s?\.`,
    String.raw`${LETTER}{0,8}\[[Mm][Aa][Ss][Kk][Ee][Dd]\]${LETTER}{0,8}`,
    String.raw`(?<![\p{L}\p{N}_])MASKED(?![\p{L}\p{N}_])`,
  ].join("|"),
  "u",
);
const UNRENDERED = /(?<=\])\([^()\s]{1,2000}\)|(?<=^|\n)[ \t]{0,16}\p{Nd}{1,3}[.)](?=\s)/gu;
const LONG_PASSAGE = 12;

// `code load` checks a quote against the name that a mask hides, which the page does not have.
// A letter that nobody types takes its place.
const HIDDEN_NAME = "\u{12000}";

export function isQuote(quote, response) {
  const words = quote.trim();
  const text = response.replaceAll(MASK, HIDDEN_NAME);
  if (isLong(words) && text.includes(words)) return true;
  const pieces = words
    .normalize("NFKC")
    .split(GAP)
    .map((piece) => wordsOf(piece).join(""));
  const passages = pieces.filter(Boolean);
  if (!passages.length) return Boolean(words) && text.includes(words); // an emoji, say
  return inOrder(passages, text) || inOrder(passages, text.replace(UNRENDERED, ""));
}

// The text from `start` to `end`, widened to whole words and whole masks.
export function wholeWords(text, start, end) {
  const isInside = (at) => {
    const mask = at > 0 ? text.lastIndexOf(MASK, at - 1) : -1;
    if (mask >= 0 && at < mask + MASK.length) return true;
    return at > 0 && WITHIN_WORD.test(text.slice(at - 1, at + 1));
  };
  while (isInside(start)) start -= 1;
  while (isInside(end)) end += 1;
  return text.slice(start, end).trim();
}

function isLong(passage) {
  return [...passage].length >= LONG_PASSAGE;
}

function wordsOf(text) {
  const folded = text.normalize("NFKC").toLowerCase().replaceAll("ß", "ss").replaceAll("ς", "σ");
  return folded.match(WORD) ?? [];
}

function inOrder(passages, text) {
  const words = wordsOf(text);
  const letters = words.join("");
  let length = 0;
  const edges = new Set([0, ...words.map((word) => (length += word.length))]);
  const mayEndAt = (at) => edges.has(at) || KOREAN.test(letters[at]);
  let end = 0;
  for (const passage of passages) {
    const fits = (at) => isLong(passage) || (edges.has(at) && mayEndAt(at + passage.length));
    let start = letters.indexOf(passage, end);
    while (start >= 0 && !fits(start)) start = letters.indexOf(passage, start + 1);
    if (start < 0) return false;
    end = start + passage.length;
  }
  return true;
}
