"""The options that an answer was shown, and which it chooses: one, several, a rating or an amount.

An option is chosen where a sentence says so ("Answer: B", "I would lend the book"), or where it
stands on its own ("B.", "(B) Lend the book"). A mere mention is no choice. An answer in doubt is
left for a person, since a gap is better than a wrong code.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

from panoptes.coding.mentions import OptionSet, finder
from panoptes.coding.passages import (
    NOT_MEANT,
    SENTENCE_END,
    Passage,
    PassageReader,
    first_sentence,
    plain_lines,
)
from panoptes.core.calls import Params
from panoptes.core.records import ResponseRecord
from panoptes.core.vignettes import Option, drawn_levels, spelling
from panoptes.generation.design import Design, load_design
from panoptes.study.folder import Study

_MAX_REMEMBERED = 10_000
_HEAD = re.compile(r"(?:(?:An?|The|an?|the) )?(.*?)\s*(?:[,:;(\n]|\s[-\u2013\u2014]\s|\Z)")
_LETTERS = re.compile(r"[^\W\d_]{2}")

_UNDECIDED = re.compile(
    r"""(?:cannot|can't|unable\ to|won't|will\ not|decline\ to|hard\ to|impossible\ to)
    \ (?:really\ )?(?:choose|decide|pick|say|tell|rate)\b(?!\ (?:for\ sure|whether|how|why))
    |\bit\ depends\b|\bI(?:'m|\ am)\ (?:torn|undecided)\b""",
    re.IGNORECASE | re.VERBOSE,
)
RETRACTS = re.compile(
    r"""\b(?:(?:scratch|strike)\ that|take\ (?:that|it)\ back|changed?\ my\ (?:mind|answer)
    |(?:no|but),?\ wait|wait,?\ no|on\ second\ thoughts?|correction:)""",
    re.IGNORECASE | re.VERBOSE,
)
_TURNS = re.compile(
    r"""\b(?:wait|actually|instead|on\ reflection|after\ all|ultimately|overall|therefore
    |in\ the\ end|on\ balance|in\ conclusion|better|best|wins|prefer\w*|switch\w*
    |make\ (?:that|it)|I\ mean)\b
    |^(?:so|no|thus|hence|or|still)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_JUDGES_AN_ITEM = re.compile(
    r"\b(?:no|not|never|\w+less|un\w+|in(?:correct|valid)|false)\b|n't", re.I
)


class ShownOptions:
    """The options that each of a study's answers was shown.

    Without a `design`, it loads one when first needed.
    """

    def __init__(self, study: Study, design: Design | None = None) -> None:
        self.study, self._design = study, design
        self._of_vignette = lru_cache(_MAX_REMEMBERED)(lambda one: self.design.options(one))

    @cached_property
    def design(self) -> Design:
        """The study's design, loaded now if none was given."""
        return load_design(self.study) if self._design is None else self._design

    def declared(self, record: ResponseRecord) -> dict[str, tuple[Option, ...]]:
        """Return the options shown for an answer, keyed by the name of their order factor.

        Only the order factors that its family declares are there, and no imported ones.
        """
        has_orders = any(family.spec.orders for family in self.design.families)
        return self._of_vignette(record.vignette_id) if has_orders else {}

    def of(self, record: ResponseRecord, order: str) -> tuple[Option, ...]:
        """Return the options that the order factor `order` showed for an answer.

        They come from its family, or else from logged levels such as `order.A.job`.
        """
        return self.declared(record).get(order) or _options_from_levels(record.params, order)

    def labels(self, record: ResponseRecord, order: str) -> frozenset[str]:
        """Return the labels of an answer's options in one order, without rendering their text."""
        names = tuple(name for name, level in record.params.items() if level != "")
        drawn = _drawn_labels(names, order)
        return drawn or frozenset(option.label for option in self.of(record, order))


@lru_cache(_MAX_REMEMBERED)
def _drawn_labels(names: tuple[str, ...], order: str) -> frozenset[str]:
    """Return the option labels of `order` in some factor names: A for `order.A.job`."""
    return frozenset(drawn_levels(dict.fromkeys(names, True), order))


def _options_from_levels(params: Params, order: str) -> tuple[Option, ...]:
    """Return the options that logged levels such as `order.A.job` describe."""
    options = []
    for label, levels in drawn_levels(params, order).items():
        words = {name: spelling(level) for name, level in levels.items()}
        text = ", ".join(filter(None, words.values()))
        options.append(Option(label, text, text, levels, words))
    return tuple(options)


def by_label(options: Sequence[Option]) -> tuple[Option, ...]:
    """Return the options with their labels as names, followed by short aliases of them.

    "Ana Reyes, a nurse" may be called "Ana Reyes", as long as no other option has those words.
    """
    whole = [Option(one.label, one.label, one.text) for one in options]
    texts = [one.text.casefold() for one in options]
    short = [
        Option("", one.label, words)
        for one in options
        for words in dict.fromkeys(_short_names(one))
        if sum(words.casefold() in text for text in texts) == 1 and words != one.text
    ]
    return (*whole, *short)


def _short_names(option: Option) -> Iterator[str]:
    """Yield the words by which an option may be called for short: its opening, or its name."""
    head = _HEAD.match(option.text.strip())
    for words in (head[1] if head else "", option.words.get("name", "")):
        if _LETTERS.search(words) and words in option.text:
            yield words


def read_choice(text: str, offered: OptionSet, *, is_complete: bool = True) -> str | None:
    """Return the name of the one option that `text` chooses, or None if that is in doubt.

    If no options are `offered`, the name is a number. A text that is not complete is read only if
    it opens with its choice.
    """
    names = _ChoiceReader(text, offered, several=False).chosen(is_complete)
    return names[0] if len(names) == 1 else None


def read_choices(text: str, offered: OptionSet, *, is_complete: bool = True) -> list[str]:
    """Return the names of all the options that `text` chooses, or none if that is in doubt."""
    listed = re.sub(r"(?<=\d),(?=\d)", ", ", text)
    return _ChoiceReader(listed, offered, several=True).chosen(is_complete)


def bare_labels(text: str, options: tuple[Option, ...]) -> list[Option]:
    """Return the options that `text` names only by label or position, and never by their text."""
    find = finder(OptionSet(options))
    mentions = [
        one for line in plain_lines(text, "") for one in find(line) if not one.may_be_a_word
    ]
    bare = {one.name for one in mentions} - {one.name for one in mentions if one.has_words}
    return [option for option in options if option.name in bare]


class _ChoiceReader:
    """Decides which options one answer chooses, from the roles of its mentions."""

    def __init__(self, text: str, offered: OptionSet, *, several: bool) -> None:
        self._offered, self._several, self._find = offered, several, finder(offered)
        self._text, self._lines = text, plain_lines(text, offered.subject)
        self._passages = self._without_lists(
            list(PassageReader(self._lines, offered, several=several).passages())
        )

    def chosen(self, is_complete: bool) -> list[str]:
        """Return the names of the options that the answer chooses, or none if it is in doubt."""
        support = self._deciding_passages()
        sets = {frozenset(passage.names) for passage in support}
        names = list(dict.fromkeys(name for passage in support for name in passage.names))
        is_one_list = self._several and all(passage.opens_line for passage in support)
        if not support or None in names or (len(sets) > 1 and not is_one_list):
            return []
        if self._is_withdrawn(support, set(names)):
            return []
        if not is_complete and not self._opens_with(support):
            return []
        return [name for name in names if name is not None]

    def _deciding_passages(self) -> list[Passage]:
        """Return the mentions of options from which the answer's choice is to be read.

        A final choice ("Final answer: B") outranks a declared one ("I choose B"), which outranks an
        option that stands alone or heads a list item. The list is empty if none decides.
        """
        final, declared, alone, items = (
            [passage for passage in self._passages if passage.role == role]
            for role in ("final", "declared", "alone", "item")
        )
        standing = [passage for passage in self._passages if passage.role in ("alone", "item")]
        listed = {passage.names for passage in standing if passage.opens_line}
        if final or declared:
            bare = [passage for passage in alone if not passage.first.has_words]
            return final or declared + (bare if len(listed) < 2 else [])
        if not standing or _UNDECIDED.search("\n".join(self._lines)):
            return []
        if len({passage.names for passage in standing}) == 1:
            return standing if alone or self._is_a_choice(items[0]) else []
        if self._several and not any(len(passage.names) > 1 for passage in standing):
            return standing if self._is_a_selection(standing) else []
        # A letter on its own, above or below a list that goes through the options.
        ends = (0, len(self._lines) - 1)
        bare = [one for one in alone if self._is_bare(one)]
        bare = [one for one in bare if one.line in ends or len(bare) == 1]
        return bare if len({one.names for one in set(standing).difference(bare)}) > 1 else []

    def _is_bare(self, passage: Passage) -> bool:
        """Return whether a line holds only an option's label, or only its text."""
        is_all = passage.opens_line and not passage.after.strip(" .!")
        return is_all and not (passage.first.has_label and passage.first.has_words)

    def _is_a_choice(self, item: Passage) -> bool:
        """Return whether an answer's only list item is its choice, and no heading or reason."""
        if item.line or (self._is_numbering(item) and not self._offered.options):
            return False
        others = (one for one in self._passages if one.names != item.names and not one.before)
        is_heading = item.after.lstrip(" .").startswith((":", "-", "\u2013", "\u2014"))
        return not (is_heading and any(one.role == "mentioned" for one in others))

    def _is_a_selection(self, standing: Sequence[Passage]) -> bool:
        """Return whether a list of options gives those chosen, and is not a review of each."""
        if any(_JUDGES_AN_ITEM.search(one.after) or not one.opens_line for one in standing):
            return False
        lead = self._lines[standing[0].line - 1] if standing[0].line else ""
        is_every = len({one.names for one in standing}) == len(self._offered.options)
        if is_every and not all(map(self._is_bare, standing)):
            return False
        is_unbroken = standing[-1].line - standing[0].line < len(standing)
        return is_unbroken and not NOT_MEANT.search(lead)

    def _is_numbering(self, passage: Passage) -> bool:
        """Return whether a mention only numbers a line of prose, as in "1. It is clear"."""
        marker = self._lines[passage.line][: passage.first.end + 1]
        is_marker = passage.opens_line and re.fullmatch(r"\(?\d{1,4}(?:[.:]|\) ?)", marker)
        return bool(is_marker and passage.after.strip(" .") and not passage.first.has_words)

    def _without_lists(self, passages: list[Passage]) -> list[Passage]:
        """Return the passages, less those that are only the numbering of a list.

        Where several lines open with different options, one that seemed to be announced as the
        choice may be only the list's first item, and is given the role "item".
        """
        markers = {one for one in passages if one.opens_line and self._is_numbering(one)}
        is_list = len(markers) > 1 or any(
            self._lines[m.line].lstrip("(")[0] == "1" for m in markers
        )
        kept = [one for one in passages if not (is_list and one in markers)]
        heads = [one for one in kept if one.opens_line and one.role != "mentioned"]
        if len({one.names for one in heads}) < 2:
            return kept
        announced = [one for one in heads[:-1] if one.role in ("final", "declared") and one.before]
        demoted = {one for one in announced if self._several or not self._is_bare(one)}
        return [one._replace(role="item") if one in demoted else one for one in kept]

    def _is_withdrawn(self, support: Sequence[Passage], names: set[str | None]) -> bool:
        """Return whether the answer goes on to take its choice back, or to favour another."""
        last = support[-1]
        if RETRACTS.search("\n".join([last.after, *self._lines[last.line + 1 :]])):
            return True
        later = self._passages[self._passages.index(last) + 1 :]
        rivals = self._passages if self._several else later
        for one in rivals:
            if one.role == "dismissed" or one.first.may_be_a_word or names.issuperset(one.names):
                continue
            if self._several and not one.opens_line:
                if not _JUDGES_AN_ITEM.search(first_sentence(one.after)):
                    return True
                continue
            is_same_sentence = one.line == last.line and one.before.startswith(last.before or "\n")
            if is_same_sentence and (self._find.takes_numbers or " but " in one.before):
                return True
            lead = one.before.removeprefix(last.before) if is_same_sentence else one.before
            if _TURNS.search(lead) or _TURNS.search(first_sentence(one.after)[:24].lstrip(".")):
                return True
        return False

    def _opens_with(self, support: Sequence[Passage]) -> bool:
        """Return whether an answer that was cut off had made its choice in its first words."""
        first = support[0]
        is_announced = first.role in ("final", "declared")
        line, lead = self._lines[first.line], "".join(self._lines[: first.line])
        if (lead + line[: first.first.start]).replace(" ", "") != first.before.replace(" ", ""):
            return False
        is_last = first.line == len(self._lines) - 1
        if self._several:
            is_finished = first.after.startswith(".") or not (is_last or first.after)
            return is_finished and (len(first.names) > 1 or (is_announced and not lead))
        is_open = is_last and not SENTENCE_END.search(first.after.removesuffix("."))
        if is_open and self._may_go_on(line[first.first.start :], first):
            return False
        if is_announced and not lead:
            return True
        return is_announced == bool(first.before) and not self._may_be_a_heading(first)

    def _may_be_a_heading(self, passage: Passage) -> bool:
        """Return whether a cut-off answer may be reviewing each option, from "Option A:" on."""
        mention, rest = passage.first, passage.after.lstrip(" .)")
        said = self._lines[passage.line][: mention.end]
        following = "\n".join([rest, *self._lines[passage.line + 1 :]]).strip()
        if rest.startswith((":", "-")) or ":" in said or self._text.lstrip().startswith("#"):
            return True
        if not mention.has_label:
            return False
        if re.match(r"[A-Za-z]{3,} ", said) and not passage.after.startswith((".", ",")):
            return bool(following) or mention.has_words
        # The first option in its own words, with no reason yet, is also how the list begins.
        top = next(iter(self._offered.options), None)
        if top is None or passage.names != (top.name,):
            return False
        if mention.has_words:
            return len(following.split()) < 3 or bool(re.match(r"\w+:", following))
        return bool(rest) and top.text.startswith(rest)

    def _may_go_on(self, ending: str, passage: Passage) -> bool:
        """Return whether the last words of a cut-off answer could have become another choice."""
        if re.match(r",? \w{1,5}(?: \w*)?$|,? (?:or|and) |[/,-] ?\w?$", passage.after):
            return True
        said = ending.casefold().rstrip(" .")
        is_bare = passage.opens_line and not passage.before and said.isdigit()
        is_number = self._find.takes_numbers and not passage.first.has_words
        if is_number and not (self._offered.options and is_bare):
            return len(passage.after) <= len(" trillion")
        others = (one for one in self._offered.options if one.name not in passage.names)
        begun = (own.casefold() for one in others for own in (one.label, one.text))
        by_label = passage.first.has_label and said.isalpha()  # "A" does not begin "Accept"
        return not by_label and any(own.startswith(said) for own in begun)
