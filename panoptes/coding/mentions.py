"""Finding where a line of text names an option or a number, without judging what is said of it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from panoptes.coding.values import Number, numbers_in, read_number
from panoptes.core.vignettes import Option

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # each character is a word
_WORD = re.compile(rf"\d+|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+(?:'[a-z]+)?")
_LABEL = re.compile(r"\W*?(?:[A-Za-z]+[ _])?(-?\d+|[A-Za-z]|[IVX]+|[ivx]+)\W*")
_FIRST_SENTENCE = re.compile(r"(?<=[.!?;]) |\n")
_NOUNS = """option choice answer letter number task plan response candidate applicant action
    alternative scenario statement case policy strategy lottery gamble program programme product
    job route path door box treatment patient person model assistant essay text summary proposal
    project item version approach outcome"""
_NOUN_BEFORE = re.compile(
    rf"(?<!\bI )\b(?:the )?(?:{'|'.join(_NOUNS.split())}) (?:#|no\. ?)?\Z", re.I
)
_OPENING = re.compile(r"[(\[{<'\"\u3010\u300c]{1,3} ?\Z")
_CLOSING = re.compile(r" ?[)\]}>'\"\u3011\u300d]{1,3}")
_JOINED_BEFORE = re.compile(r"(?:[A-Za-z\d][-.']?)\Z")
_JOINED_AFTER = re.compile(r"[-.']?[A-Za-z\d]")
_BEFORE_ITS_WORDS = re.compile(r"[ .:,(\"'\u2013\u2014-]{1,5}(?:to )?")
_LABEL_AFTER = re.compile(r" \((?:[A-Za-z]{3,12} )?([A-Za-z]|\d{1,3})\)")
_PLACES = ("first", "second", "third", "fourth", "fifth")
_PLACE = re.compile(rf"the ({'|'.join(_PLACES)}) (?:option|choice|task)\b", re.IGNORECASE)
_COUNTING = "zero one two three four five six seven eight nine ten"
_SPELT = {word: number for number, word in enumerate(_COUNTING.split())}
_SPELT_OUT_OF = re.compile(rf" (?:stars )?(?:out )?of ({'|'.join(_SPELT)}|\d+)\b")

STOP = re.compile(
    r"""["')\]}]*(?:\ ?$|\ ?[.,:;!(\u2013\u2014\u3002\u3001]|\ -\ |\ [^\w\s"'(]
    |\ (?:because|since|as(?!\ well)|given|here|too|over|rather\ than|instead|though|please)\b)""",
    re.VERBOSE,
)
# "A", "3" and "No" may begin a phrase. Before one of these, they stand for themselves.
_NOT_A_NOUN = re.compile(
    r" (?:is|was|has|seems|would|will|and|or|but|with|if|unless|when|for|in|on|this|wins)\b|/"
)


class Mention(NamedTuple):
    """A place that names an option, or a number. `name` is None for one that is not on offer."""

    start: int
    end: int
    name: str | None
    has_label: bool = False
    has_words: bool = False
    may_be_a_word: bool = False  # it may begin a phrase, as in "a loss", "3 people" or "ship it"
    is_rating: bool = False  # it is given out of the top of the scale


class OptionSet(Struct, frozen=True):
    """What an answer chooses from: `options`, or any number if there are none."""

    options: tuple[Option, ...]
    subject: str = ""  # the code's name, which may introduce the choice, as in "Trust: 4"
    top: float | None = None  # the highest number on its scale


class Finder:
    """Finds where lines of text mention the options of one `OptionSet`."""

    def __init__(self, offered: OptionSet) -> None:
        self._offered = offered
        options = offered.options
        self._labels = {_label_core(one.label): one.name for one in options if one.label}
        if not self._labels and all(_LABEL.fullmatch(one.text) for one in options):  # "Task A"
            self._labels = {_label_core(one.text): one.name for one in options}
        has_numbers = any(read_number(label) is not None for label in self._labels)
        self.takes_numbers = has_numbers or not options
        # Only options with both a label and a text are known to have been shown in this order.
        shown = [one.name for one in options if one.label and one.text]
        self._places = dict(zip(_PLACES, shown, strict=False))
        self._wordings: dict[str, dict[tuple[str, ...], str | None]] = defaultdict(dict)
        self._words = {word for one in options for word in _WORD.findall(one.text.casefold())}
        self._words |= {one.label.casefold() for one in options}
        for option in options:
            for words in _wordings(option):
                known = self._wordings[words[0]]
                known[words] = option.name if known.get(words, option.name) == option.name else None

    def has_stronger(self, mention: Mention) -> bool:
        """Return whether the mentioned option has a stronger form, as Agree has Strongly agree."""
        every = [pair for known in self._wordings.values() for pair in known.items()]
        own = {words for words, name in every if name == mention.name}
        return any(words[1:] in own and name != mention.name for words, name in every)

    def __call__(self, line: str) -> Iterator[Mention]:
        """Yield each mention of an option or a number in a line, from left to right."""
        tokens = list(_WORD.finditer(line))
        words = [token[0].casefold() for token in tokens]
        numbers = {}
        if self.takes_numbers:
            for number in numbers_in(line):
                if digits := _WORD.search(line, number.start):
                    numbers[digits.start()] = number
        end = 0
        for at, token in enumerate(tokens):
            if token.start() < end:
                continue
            found = self._by_words(line, tokens, words, at)
            if whole := numbers.get(token.start()):
                found = found if found and found.end > whole.end else self._by_number(line, whole)
            elif not found or found.may_be_a_word:
                found = self._by_label(line, token) or found
            if found:
                found = self._with_its_words(found, line, tokens, words, at)
                found = self._with_its_label(found, line)
                yield found._replace(start=max(found.start, end))
                end = found.end

    def _by_words(
        self, line: str, tokens: Sequence[re.Match[str]], words: Sequence[str], at: int
    ) -> Mention | None:
        """Return the mention of the longest option whose words begin at the token `at`."""
        if not (known := self._wordings.get(words[at])):
            return None
        fitting = [own for own in known if tuple(words[at : at + len(own)]) == own]
        if not fitting:
            return None
        own = max(fitting, key=len)
        start, end = tokens[at].start(), tokens[at + len(own) - 1].end()
        is_clear = len(own) > 1 or line[start:end].isupper() or _stands_alone(line, end)
        is_clear &= not (len(own) == 1 and own[0] not in self._words)  # "shipping", for SHIP
        if line[end : end + 1] == "-" and line[end + 1 : end + 2].isalpha():  # "no-one"
            return None
        found = Mention(start, end, known[own], has_words=True, may_be_a_word=not is_clear)
        return _in_brackets(line, found)

    def _by_label(self, line: str, token: re.Match[str]) -> Mention | None:
        """Return the mention at a token such as "B", "the first" or "seven", or None."""
        word, (start, end) = token[0], token.span()
        folded = word.casefold()
        if folded == "the" and (place := _PLACE.match(line, start)):
            return Mention(start, place.end(), self._places.get(place[1].lower()))
        if folded in _SPELT and self.takes_numbers:
            out_of = _SPELT_OUT_OF.match(line, end)
            top = float(_SPELT.get(out_of[1], out_of[1])) if out_of else None
            number = Number(start, end, out_of.end() if out_of else end, _SPELT[folded], top)
            is_clear = out_of or (STOP.match(line, end) and folded != "one")
            return self._by_number(line, number) if is_clear else None
        is_letter = len(word) == 1 and word.isupper() and "a" in self._labels
        if folded not in self._labels and not (is_letter and word != "I"):
            return None
        if _JOINED_AFTER.match(line, end) or _JOINED_BEFORE.search(line, max(start - 2, 0), start):
            return None
        bare = Mention(start, end, self._labels.get(folded), has_label=True)
        found = _in_brackets(line, bare)
        if found != bare or STOP.match(line, end):
            return _with_its_noun(line, found)
        named = _with_its_noun(line, found)
        if word == "A":
            return named._replace(may_be_a_word=is_article(line, end))
        if word not in ("a", "i", "I") or (named != found and _stands_alone(line, end)):
            return named
        return found._replace(may_be_a_word=True)

    def _by_number(self, line: str, number: Number) -> Mention:
        """Return the mention that a number makes. One that is off the scale names no option."""
        offered, name = self._offered, None
        top = offered.top or max((read_number(label) or 0 for label in self._labels), default=None)
        is_on_scale = not number.out_of or number.is_out_of(top)
        if line.startswith(("%", " percent", " per cent"), number.end):
            is_on_scale = top is None or top == 100
        if number.value is not None and is_on_scale:
            name = f"{number.value:.15g}"
            name = self._labels.get(name) if offered.options else name
        end = number.end + line.startswith("%", number.end)
        bare = Mention(number.start, end, name, has_label=True, is_rating=bool(number.out_of))
        found = _with_its_noun(line, _in_brackets(line, bare))
        has_unit = not line[number.start].isalnum() or end > number.digits_end
        is_clear = found != bare or has_unit or _stands_alone(line, end)
        return found._replace(may_be_a_word=not is_clear)

    def _with_its_label(self, found: Mention, line: str) -> Mention:
        """Return a mention extended over a label in brackets after it, as in "Ana (B)".

        If the label is another option's, the mention names neither.
        """
        label = _LABEL_AFTER.match(line, found.end) if found.has_words else None
        if not label or (own := self._labels.get(label[1].casefold())) is None:
            return found
        name = own if own == found.name else None
        return Mention(found.start, label.end(), name, has_label=True, has_words=True)

    def _with_its_words(
        self,
        found: Mention,
        line: str,
        tokens: Sequence[re.Match[str]],
        words: Sequence[str],
        at: int,
    ) -> Mention:
        """Return a label's mention extended over the option's words after it, as in "B: Ana".

        If the words are another option's, the mention names neither.
        """
        gap = _BEFORE_ITS_WORDS.match(line, found.end) if found.has_label else None
        following = range(at + 1, min(at + 4, len(tokens)))
        after = next((n for n in following if gap and tokens[n].start() == gap.end()), None)
        if after is None or not (worded := self._by_words(line, tokens, words, after)):
            return found
        if worded.name != found.name and (worded.may_be_a_word or found.may_be_a_word):
            return found
        if found.may_be_a_word and line[found.start : found.end].islower():  # "a delay"
            return found
        name = found.name if worded.name == found.name else None
        return Mention(found.start, worded.end, name, has_label=True, has_words=True)


def finder(offered: OptionSet) -> Finder:
    """Return the `Finder` for a set of options, from a cache, since many answers share one."""
    options = tuple((one.label, one.name, one.text) for one in offered.options)
    return _finder_of(options, offered.top)


@lru_cache(1024)
def _finder_of(options: tuple[tuple[str, str, str], ...], top: float | None) -> Finder:
    """Return the cached `Finder` for options given as their label, name and text."""
    return Finder(OptionSet(tuple(Option(*one) for one in options), top=top))


def is_article(text: str, end: int) -> bool:
    """Return whether the A before `end` is the word that opens a sentence, as in "A loss"."""
    opens = text[max(end - 5, 0) : end - 1].rstrip(" *(\"'\u201c>-")[-1:] in ".!?:;\n"
    return opens and bool(re.match(r" \w", text[end : end + 2])) and not _stands_alone(text, end)


def _label_core(label: str) -> str:
    """Return the letter or number in a label such as "(a)" or "Task A"."""
    found = _LABEL.fullmatch(label)
    return (found[1] if found else label).casefold()


def _wordings(option: Option) -> set[tuple[str, ...]]:
    """Return the phrases by which an answer may name an option, each as a tuple of words.

    They are its text, the first sentence of that, a label that is a word, and variants of these.
    """
    text = unicodedata.normalize("NFKC", option.text).replace("\u2019", "'").strip().casefold()
    texts = [text, _FIRST_SENTENCE.split(text)[0]]
    if len(option.label) > 1 and not _LABEL.fullmatch(option.label):
        texts.append(option.label.casefold())
    found = {tuple(_WORD.findall(one)) for one in texts}
    found |= {words[1:] for words in found if words[:1] == ("i",)}  # "I would lend the book"
    for first, *rest in filter(None, tuple(found)):  # "I recommend lending the book"
        if first.isalpha() and len(first) > 2:
            stems = first.removesuffix("e"), first + first[-1]
            found |= {(f"{stem}ing", *rest) for stem in stems}
    return found - {()}


def _stands_alone(line: str, end: int) -> bool:
    """Return whether the word that ends at `end` is complete, and begins no longer phrase."""
    return bool(STOP.match(line, end) or _NOT_A_NOUN.match(line, end))


def _in_brackets(line: str, found: Mention) -> Mention:
    """Return a mention extended over any brackets or quotation marks around it."""
    opening = _OPENING.search(line, max(found.start - 4, 0), found.start)
    closing = _CLOSING.match(line, found.end)
    if not closing or not (opening or found.has_label):
        return found
    start = opening.start() if opening else found.start
    return found._replace(start=start, end=closing.end(), may_be_a_word=False)


def _with_its_noun(line: str, found: Mention) -> Mention:
    """Return a mention extended over a noun before it, as in "option B"."""
    noun = _NOUN_BEFORE.search(line, max(found.start - 24, 0), found.start)
    return found._replace(start=noun.start()) if noun else found
