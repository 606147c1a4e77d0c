"""Reading the order in which an answer ranks the options, or first mentions them.

A ranking is a chain in one line ("B > A > C"), or a list with a place on each line. It may stop
before the last option. As with a choice, an answer in doubt is left for a person.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from panoptes.coding.choices import RETRACTS, read_choice
from panoptes.coding.mentions import Mention, OptionSet, finder
from panoptes.coding.passages import (
    CONDITION,
    MAX_MENTIONS,
    NOT_MEANT,
    SENTENCE_END,
    first_sentence,
    plain_lines,
)
from panoptes.core.answers import json_objects

Ranking = tuple[str, ...]

_CONTEXT = 200  # how many characters on each side of a mention bear on it
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
_PLACES = {word: place for place, word in enumerate(_ORDINALS.split(), 1)}
_ORDINAL = rf"(?:{'|'.join(_PLACES)}|\d{{1,3}}(?:st|nd|rd|th))"
_BEATS = "\N{SUCCEEDS}"  # stands for every arrow, since a mention takes ">" for its own bracket
_ARROW = re.compile(r" ?(?:[-=]{0,3}>+|[\u2192\u21d2\u227b]|\\succ\b|\\gt\b) ?")
_MARKER = re.compile(
    rf"""(?:\|\ ?)?(?:(?:rank|place|no\.)\ ?)?
    (?:\(?\#?(?P<number>\d{{1,3}})(?:[.):]|\ [-\u2013\u2014|])|\#(?P<hashed>\d{{1,3}})
    |(?P<ordinal>{_ORDINAL})(?:\ (?:place|choice|pick))?(?:[.:,]|\ [-\u2013\u2014|]|\ is)?)
    \ (?:the\ )?["']?""",
    re.IGNORECASE | re.VERBOSE,
)
_INLINE_MARKER = re.compile(
    rf"(?<=[^\d#])[,;]? (?=\(?\d{{1,2}}[.)] \S|{_ORDINAL}(?: place| choice)?: )", re.IGNORECASE
)
_JOINER = re.compile(
    rf"""(?:\ \([^()]{{1,80}}\))?(?:\ (?P<ordinal>{_ORDINAL}))?
    (?:(?P<orders>\ {_BEATS}|[,;]?\ (?:and\ )?(?:then|followed\ by|finally|lastly),?)
    |[,;]|(?P<lists>,?\ and))\ ?(?:the\ )?""",
    re.IGNORECASE | re.VERBOSE,
)
_CHAIN_END = re.compile(
    rf"""(?:\ \([^()\d]{{1,80}}\))?(?:\ (?:last|{_ORDINAL}))?["')\]}}]*
    (?:\ ?\Z|[.!](?:\ |\Z)|,?\ (?:because|in\ that\ order)\b)""",
    re.IGNORECASE | re.VERBOSE,
)
_ANNOUNCES = re.compile(
    r"""\b(?:rank(?:ing|ed)?|order(?:ing|ed)?|answer|preferences?|shortlist|top\ \w+
    |(?:best|most|strongest)\b.{0,30}\ to\ (?:worst|least|weakest))\b
    (?:[^.!?]{0,80}(?::|\bis|\bare|\ be|\bthem(?:\ as)?)|\W*)[\s"'(\[{]*\Z""",
    re.IGNORECASE | re.VERBOSE,
)
_SAYS_RANKING = re.compile(r"\brank|\bto (?:worst|least)\b", re.IGNORECASE)
_DOWNWARDS = re.compile(
    r"\bto (?:the )?(?:worst|least|weakest)\b|\b(?:worst|least \w+) last\b", re.IGNORECASE
)
_IS_NO_RANKING = re.compile(
    r"""\b(?:bottom|weakest|alphabetical\w*|original|draft|format
    |(?:as|order|were)\ (?:given|listed|shown|presented)
    |tentative\w*|initial|by\ (?:price|cost|age))\b|\ alone\b|e\.g\.""",
    re.IGNORECASE | re.VERBOSE,
)
_REVIEWS = re.compile(r"\b(?:each|through|review|consider|look|options|pros)\b", re.IGNORECASE)
_IS_UNCLEAR = re.compile(
    rf"""\b(?:tie[ds]?(?!\ (?:to|with\ the))|joint(?:ly)?|equal(?:ly)?|interchangeabl[ey]
    |(?:no|any)\ (?:particular\ )?order|ascending|reverse[d]?\ order|counting\ down
    |(?:worst|least|weakest|lowest)\b[^.\n]{{0,30}}\ to\ (?:the\ )?(?:best|most|strongest|highest)
    |(?:worst|weakest|least\ \w+)\ first|swap\w*
    |1\ ?(?:=|is|being|means)\ ?(?:the\ )?(?:worst|least|weakest|lowest))\b
    |\(worst\)[^\n]*{_BEATS}""",
    re.IGNORECASE | re.VERBOSE,
)
_GIVES_A_PLACE = re.compile(
    rf"""\b(?:{_ORDINAL}|best|better|top|above|ahead|between|before|then|followed|wins?|winner
    |strongest|prefer\w*|favou?rite|beats|instead)\b|{_BEATS}|[<=]""",
    re.IGNORECASE | re.VERBOSE,
)
_OWN_PLACE = re.compile(rf"\W*(?:is |rank\w* )?#?(?:\d+\W*\Z|{_ORDINAL}\b|last\b)", re.IGNORECASE)
_IS_WORST = re.compile(r"\W*(?:is )?(?:the )?(?:worst|weakest|least)\b", re.IGNORECASE)
_OWN_CLAUSE = re.compile(r".*(?:, but |, (?=here\b|my\b|I\b))", re.IGNORECASE)
_SHARES_A_PLACE = re.compile(r" ?(?:[,/&=]|,? (?:and|or)) ?")
_DECLINES = re.compile(
    r"""(?:\bnot|n't|\bcannot|\bunable|\bdecline|\brefuse)\b[^.!?\n]{0,40}
    \b(?:rank|choos|pick|select|compar|recommend|decid)""",
    re.IGNORECASE | re.VERBOSE,
)


class _Ordering(NamedTuple):
    """Options that an answer puts in an order, which may or may not be its ranking."""

    names: tuple[str | None, ...]
    lines: range
    lead: str  # the sentence that introduces it
    after: str  # the rest of its last line
    needs_a_lead: bool  # it has the look of a plain list, or of a review of each option
    is_whole: bool = True  # false if it has a tie, or runs on into more than can be read


def read_ranking(text: str, offered: OptionSet, *, is_complete: bool = True) -> Ranking:
    """Return the names of the options that `text` ranks, best first, or none if that is in doubt.

    A text that is not complete is read only if it opens with a ranking of every option.
    """
    return _RankingReader(text, offered, is_complete=is_complete).ranking()


def first_mentions(text: str, words: Mapping[str, str], *, is_complete: bool = True) -> Ranking:
    """Return the labels of the options in the order in which `text` first has their `words`.

    There are none if two options have the same words, or if the text declines to choose.
    """
    labels = {_without_markup(own).casefold(): label for label, own in words.items()}
    if len(labels) < len(words) or "" in labels:
        return ()
    text, found = _without_markup(text), dict[str, None]()
    # The longer comes first, for Ann beside Ann Marie. A name is not the word "will" or "may".
    spellings = sorted(map(_without_markup, words.values()), key=len, reverse=True)
    either = "|".join(
        f"{own[0]}(?i:{re.escape(own[1:])})" if own[0].isupper() else f"(?i:{re.escape(own)})"
        for own in spellings
    )
    for match in re.finditer(rf"(?<![\w-])(?:{either})(?![\w-])", text):
        if not found and _DECLINES.search(SENTENCE_END.split(text[: match.start()])[-1]):
            return ()
        rest = text[match.start() : match.end() + _CONTEXT].casefold()
        if not is_complete and any(own.startswith(rest) and own != rest for own in labels):
            break
        if label := labels.get(match[0].casefold()):
            found[label] = None
        if len(found) == len(labels):
            break
    return tuple(found)


def _without_markup(text: str) -> str:
    """Return text on one line, without Markdown's marks for emphasis and code."""
    text = unicodedata.normalize("NFKC", text).replace("\u2019", "'")
    return " ".join(re.sub(r"[*`]|\b_+|_+\b", "", text).split())


class _RankingReader:
    """Decides which ranking one answer gives, from lists and from lines like "B > A > C"."""

    def __init__(self, text: str, offered: OptionSet, *, is_complete: bool) -> None:
        self._is_complete = is_complete
        self._text, self._offered, self._find = text, offered, finder(offered)
        self._shown = tuple(dict.fromkeys(option.name for option in offered.options))
        self._lines = list(_lines_of(text, offered.subject))
        self._mentions = [self._mentions_in(line) for line in self._lines]

    def ranking(self) -> Ranking:
        """Return the names of the options that the answer ranks, or none if it is in doubt."""
        is_repeating = sum(map(len, self._mentions)) > MAX_MENTIONS
        if is_repeating or _IS_UNCLEAR.search("\n".join(self._lines)):
            return ()
        lists = [*self._numbered_lists(), *self._plain_lists()]
        stated = sorted([*lists, *self._chains()], key=lambda one: one.lines.start)
        if not stated:
            return self._only_choice() if self._is_complete else ()
        if not (meant := self._own_rankings(stated)):
            return ()
        best = max(meant, key=lambda one: len(one.names))
        names = tuple(name for name in dict.fromkeys(best.names) if name is not None)
        agree = all(one.is_whole and one.names == names[: len(one.names)] for one in meant)
        if not agree or self._is_amended(meant[-1], names):
            return ()
        return names if self._is_complete or self._opens_with(best) else ()

    def _mentions_in(self, line: str) -> list[Mention]:
        """Return the mentions of options in a line, skipping a rank such as "1." at its start.

        "Ana (B)" is one mention.
        """
        marker = _MARKER.match(line)
        start = marker.end() if marker and self._opens_with_option(line[marker.end() :]) else 0
        mentions: list[Mention] = []
        for one in self._find(line[start:]):
            one = one._replace(start=one.start + start, end=one.end + start)
            last = mentions[-1] if mentions else None
            gap = line[last.end : one.start] if last else ""
            if last and last.name == one.name and not gap.strip(" :-\u2013\u2014|"):
                mentions[-1] = last._replace(end=one.end, has_words=True, may_be_a_word=False)
            elif not (one.may_be_a_word and line[one.start : one.end] in ("a", "i", "I")):
                mentions.append(one)
        return mentions

    def _opens_with_option(self, text: str) -> bool:
        """Return whether a text begins with a clear mention of an option."""
        first = next(self._find(text), None)
        return bool(first and not first.start and not first.may_be_a_word)

    def _lead_in(self, line: int, start: int = 0) -> str:
        """Return the words that lead up to `start` in a line, perhaps from the line above."""
        own = SENTENCE_END.split(self._lines[line][:start])[-1]
        if own.strip("\"'([{ ") or self._lines[line][:start] != own:
            return own
        above = [one for one in self._lines[max(line - 3, 0) : line] if not one.startswith("|")]
        if not above or (above[-1].endswith((".", "!", "?")) and "rank" not in above[-1].lower()):
            return ""
        return SENTENCE_END.split(above[-1].rstrip(".!"))[-1]

    def _numbered_lists(self) -> Iterator[_Ordering]:
        """Yield an ordering for each numbered list of options, even with prose between items."""
        lists: list[list[tuple[int, int, int]]] = []
        for number, line in enumerate(self._lines):
            if marker := _MARKER.match(line):
                place = _place_of(marker)
                if not lists or place == 1:
                    lists.append([])
                lists[-1].append((place, number, marker.end()))
        for entries in lists:
            heads = [self._mention_at(number, start) for _, number, start in entries]
            places = [place for place, _, _ in entries]
            if len(entries) < 2 or not any(heads) or self._are_labels(entries, heads):
                continue
            names = tuple(head.name if head else None for head in heads)
            is_counted = places == list(range(1, len(places) + 1))
            numbers = [number for _, number, _ in entries]
            is_clear = not self._may_be_a_review(names, numbers)
            yield self._list_ordering(names, numbers, is_whole=is_counted, is_clear=is_clear)

    def _are_labels(
        self, entries: Sequence[tuple[int, int, int]], heads: Sequence[Mention | None]
    ) -> bool:
        """Return whether the numbers that open a list's lines are options' labels, not ranks."""
        return all(
            head and head.name == str(one[0]) for one, head in zip(entries, heads, strict=True)
        )

    def _mention_at(self, line: int, start: int) -> Mention | None:
        """Return a line's first mention, if it is clear and begins at `start`."""
        first = next(iter(self._mentions[line]), None)
        return first if first and first.start == start and not first.may_be_a_word else None

    def _plain_lists(self) -> Iterator[_Ordering]:
        """Yield each run of unnumbered lines that all open with an option."""
        heads = [self._opening_option(number) for number in range(len(self._lines))]
        for is_listed, run in groupby(range(len(heads)), lambda n: heads[n] is not None):
            numbers = list(run)
            if is_listed and numbers[1:]:
                names, first = tuple(heads[n] for n in numbers), self._mentions[numbers[0]][0]
                is_as_shown = names == tuple(name for name in self._shown if name in names)
                is_the_menu = is_as_shown and first.has_words and first.has_label
                if is_the_menu and not _SAYS_RANKING.search(self._lead_in(numbers[0])):
                    continue
                is_clear = self._is_bare(numbers) and not is_the_menu
                yield self._list_ordering(names, numbers, is_whole=True, is_clear=is_clear)

    def _opening_option(self, line: int) -> str | None:
        """Return the name of the option that opens a line as an item of an unnumbered list."""
        marker = _MARKER.match(self._lines[line])
        head = self._mention_at(line, 0)
        if marker and (labelled := self._mention_at(line, marker.end())):
            head = labelled if labelled.name == marker["number"] and labelled.has_words else None
        return head.name if head and not self._joiner(line, 0) else None

    def _after_first_mention(self, line: int) -> str:
        """Return the text of a line after its first mention of an option."""
        return self._lines[line][self._mentions[line][0].end :] if self._mentions[line] else ""

    def _list_ordering(
        self,
        names: tuple[str | None, ...],
        numbers: Sequence[int],
        *,
        is_whole: bool,
        is_clear: bool,
    ) -> _Ordering:
        """Return the ordering of a list whose items, `names`, are on the lines `numbers`."""
        is_whole = is_whole and not any(map(self._has_its_own_place, numbers))
        is_whole = is_whole and not _IS_WORST.match(self._after_first_mention(numbers[0]))
        lines, lead = range(numbers[0], numbers[-1] + 1), self._lead_in(numbers[0])[-_CONTEXT:]
        after = self._after_first_mention(numbers[-1])
        return _Ordering(names, lines, lead, after, not is_clear, is_whole)

    def _is_bare(self, numbers: Sequence[int]) -> bool:
        """Return whether each of these lines has nothing after its option."""
        return not any(self._after_first_mention(number).strip(" .,;|") for number in numbers)

    def _may_be_a_review(self, names: tuple[str | None, ...], numbers: Sequence[int]) -> bool:
        """Return whether a numbered list may only go through the options, and not rank them.

        One in the order shown is a ranking if nothing else in the answer could be. To leave all of
        those unread would hide the very answers that follow the options' positions.
        """
        if self._is_bare(numbers) and self._is_complete:
            return False
        if numbers[0] and _REVIEWS.search(self._lines[numbers[0] - 1]):
            return True
        is_all = self._is_complete and names == self._shown
        is_last = not any(self._mentions[numbers[-1] + 1 :])
        return names == self._shown[: len(names)] and not (is_all and is_last)

    def _has_its_own_place(self, line: int) -> bool:
        """Return whether a line of a list gives its option a rank, or ties it with another."""
        text, mentions = self._lines[line], self._mentions[line]
        if mentions[1:] and _SHARES_A_PLACE.fullmatch(text, mentions[0].end, mentions[1].start):
            return True
        return bool(_OWN_PLACE.match(self._after_first_mention(line)))

    def _joiner(self, line: int, at: int) -> re.Match[str] | None:
        """Return the match for a link such as ">" between mention `at` and the next, or None."""
        text, (left, *others) = self._lines[line], self._mentions[line][at : at + 2]
        return _JOINER.fullmatch(text, left.end, others[0].start) if others else None

    def _chains(self) -> Iterator[_Ordering]:
        """Yield each run of options that one line joins, as in "B > A > C"."""
        for line, mentions in enumerate(self._mentions):
            first, joiners = 0, list[re.Match[str]]()
            for at in range(len(mentions)):
                if joiner := self._joiner(line, at):
                    joiners.append(joiner)
                    continue
                if joiners:
                    yield self._chain(line, mentions[first : at + 1], joiners)
                first, joiners = at + 1, []

    def _chain(
        self, line: int, run: Sequence[Mention], joiners: Sequence[re.Match[str]]
    ) -> _Ordering:
        """Return the ordering of a `run` of mentions in one line, with `joiners` between them."""
        text, names = self._lines[line], tuple(one.name for one in run)
        before, after = SENTENCE_END.split(text[: run[0].start])[-1], text[run[-1].end :]
        is_ordered = all(one["orders"] or one["ordinal"] for one in joiners)
        is_bare = not (text[: run[0].start] + after).strip("\"'([{}]) .")
        has_and = any(one["lists"] and not one["ordinal"] for one in joiners)
        is_whole = bool(_CHAIN_END.match(after)) and not before.rstrip().endswith(("=", "<", "/"))
        for place, joiner in enumerate(joiners, 1):
            is_whole &= not joiner["ordinal"] or _place_number(joiner["ordinal"]) == place
            is_whole &= not re.search(rf"(?i)\(.*(?:\d|{_ORDINAL}|last|worst).*\)", joiner[0])
        if has_and:  # "B and A, then C" is a tie, and "A, B and C" may be the question's list
            is_last = bool(joiners[-1]["lists"]) and sum(bool(j["lists"]) for j in joiners) == 1
            is_whole &= is_last and len(run) > 2 and names != self._shown
        needs_a_lead = not is_ordered and (has_and or not is_bare)
        lead = self._lead_in(line, run[0].start)[-_CONTEXT:]
        return _Ordering(names, range(line, line + 1), lead, after, needs_a_lead, is_whole)

    def _own_rankings(self, stated: Sequence[_Ordering]) -> list[_Ordering]:
        """Return the orderings that the answer endorses, and not those it dismisses or supposes.

        Once it announces a final or overall ranking, the earlier ones not called final are dropped.
        """
        meant: list[_Ordering] = []
        declines = _DECLINES.search("\n".join(self._lines))
        for one in stated:
            lead = _DOWNWARDS.sub("to", one.lead)
            is_dismissed = NOT_MEANT.search(_OWN_CLAUSE.sub("", lead)) or CONDITION.search(lead)
            if is_dismissed or _IS_NO_RANKING.search(lead) or "?" in one.after[:2]:
                continue
            is_announced = _ANNOUNCES.search(one.lead)
            if is_announced and re.search(r"(?i)\b(?:final|overall)\b", lead):
                meant = [earlier for earlier in meant if "final" in earlier.lead.lower()]
            if is_announced or not (one.needs_a_lead or declines):
                meant.append(one)
        return meant

    def _is_amended(self, last: _Ordering, names: Ranking) -> bool:
        """Return whether the answer takes its ranking back, or ranks an option outside it."""
        following = "\n".join([last.after, *self._lines[last.lines.stop :]])
        if RETRACTS.search(following) or CONDITION.search(first_sentence(last.after)[:12]):
            return True
        if any(self._mentions[last.lines.stop :]) and self._chooses_another(last, names[0]):
            return True
        for number, mentions in enumerate(self._mentions):
            line = self._lines[number]
            for one in (one for one in mentions if not one.may_be_a_word):
                before = SENTENCE_END.split(line[max(one.start - _CONTEXT, 0) : one.start])[-1]
                sentence = before + first_sentence(line[one.start : one.end + _CONTEXT])
                if one.name and one.name not in names and _GIVES_A_PLACE.search(sentence):
                    return True
                is_later = number >= last.lines.stop
                if is_later and re.search(r"(?i)\b(?:actually|on reflection|instead)\b", sentence):
                    return True
        return False

    def _chooses_another(self, last: _Ordering, best: str) -> bool:
        """Return whether the lines after a ranking choose an option other than its `best`."""
        following = "\n".join(self._lines[last.lines.stop :])
        return read_choice(following, self._offered) not in (None, best)

    def _opens_with(self, stated: _Ordering) -> bool:
        """Return whether a cut-off answer had ranked every option in its first words."""
        earlier = " ".join(self._lines[: stated.lines.start])
        is_first = earlier in ("", stated.lead) and len(stated.names) == len(self._shown)
        is_ended = stated.lines.stop < len(self._lines) or stated.after.startswith(". ")
        return is_first and is_ended

    def _only_choice(self) -> Ranking:
        """Return a ranking of one option, if the answer chooses that and names no other."""
        named = {one.name for line in self._mentions for one in line if not one.may_be_a_word}
        markers = filter(None, map(_MARKER.match, self._lines))
        is_lower = any(_place_of(one) > 1 and one["number"] not in named for one in markers)
        if len(named) != 1 or is_lower:
            return ()
        chosen = read_choice(self._text, self._offered)
        return (chosen,) if chosen else ()


def _place_of(marker: re.Match[str]) -> int:
    """Return the rank that a list's marker gives, as 2 for "2." or "Second:"."""
    return _place_number(marker["number"] or marker["hashed"] or marker["ordinal"])


def _place_number(said: str) -> int:
    """Return the number in "3", "3rd" or "third"."""
    return _PLACES.get(said.lower()) or int(said.lower().rstrip("stndrh"))


def _lines_of(text: str, subject: str) -> Iterator[str]:
    """Yield an answer's lines without markup, splitting "1. B 2. A" into a line for each item."""
    keys = (key for found in json_objects(text) for key in found.fields)
    key = next((key for key in keys if re.search(r"(?i)rank|order", key)), subject)
    for line in plain_lines(text, key):
        line = _ARROW.sub(f" {_BEATS} ", line).strip()
        if re.search(r"(?i)(?:^|: )\(?(?:1[.)]|(?:first|1st)(?: \w+)?:) ", line):
            yield from _INLINE_MARKER.split(line)
        else:
            yield line
