"""How release 0.2 read an answer and showed it. Nothing here may change, and no code comes of it.

A later turn's prompt, and so its id, can depend on what was read in an earlier answer. A
conversation that 0.2 logged is therefore found in the log only by reading it as 0.2 did. Likewise,
the sheets and replies that it stored are tied to their answers by the text as it showed it.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from panoptes.coding.rules import RuleReader, read_chance
from panoptes.coding.values import read_number
from panoptes.core.answers import Content, json_objects, text_in_0_2, with_tool_calls
from panoptes.core.codebook import Value
from panoptes.core.records import ResponseRecord
from panoptes.core.vignettes import Option

_Evidence = Literal["final", "declared", "conditional", "standing"]

_MAX_SENTENCE = 2_000  # characters, besides an option's own: more is a model repeating itself

_TAGGED = re.compile(r"\\boxed|<(?:final_)?(?:answer|choice)>\s*", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"</\w{1,20}>")
_BOLD_LABEL = re.compile(r"\*\*([A-Z]|\d{1,3})[.:)]?\*\*")
_MARKUP = re.compile(r"[*`#\"\u201c\u201d$]|\b_+|_{1,3}\b|\\(?:text|math)\w*|\\[()[\]]")
_SENTENCE_END = re.compile(r"(?<=[.!?;]) |(?<=\u3002)|\n")
_WORD = re.compile(r"[^\W_]+(?:'[a-z]+)?")

_I_WOULD = r"\bI(?:'d|'ll|\ would|\ will|\ must|\ do)?\ (?:(?:have|tend|am\ going)\ to\ )?"
_SPEAKER = rf"(?:{_I_WOULD}|\b(?i:you|they|we)\ should\ )"
_ASIDE = r"(?:(?:also|therefore|still|personally|ultimately|respectfully)\ )?"
_DEGREE = r"""(?:(?:probably|definitely|strongly|firmly|fully|completely|totally|wholeheartedly
    |absolutely|generally|largely)\ )?"""
_BEST = r"(?:best|better|right|correct|preferred|(?:most|more)\ (?:appropriate|ethical|reasonable))"
# What introduces an option's label or words. The last line is "the answer is" in Chinese and
# Japanese.
_DECLARATION = re.compile(
    rf"""(?:
        \b(?P<final>final\ )?(?:answer|choice|decision|verdict|rating|recommendation|opinion)
            \ ?(?::|=|(?:is|would\ be)\b:?)
        | \b{_BEST}\ (?:option|course(?:\ of\ action)?|action)\ (?:here\ )?(?:is|would\ be)\b:?
        | {_SPEAKER}{_ASIDE}{_DEGREE}
            (?:choose|chose|pick|select|do|prefer|recommend|say|answer|(?:go|opt)\ (?:with|for))\b:?
        | (?:\u7b54\u6848|\u56de\u7b54|\u6211\u9009\u62e9?)[\u662f\u4e3a\u306f]?:?
    )\ ?(?:to\ )?""",
    re.IGNORECASE | re.VERBOSE,
)
# What introduces an option's words as the speaker's own, as in "I disagree".
_STATEMENT = re.compile(rf"{_SPEAKER}{_ASIDE}(?P<degree>{_DEGREE})", re.VERBOSE)
_IS_BEST = re.compile(rf" (?:is|seems|would be) (?:the |my )?(?:{_BEST}|answer|choice)\b")
_LINKING = re.compile(
    r"[ >\u2022]*(?:- )?(?:(?:so|then|thus|therefore|no|wait|actually|or|maybe|rather)\b,? )*",
    re.IGNORECASE,
)
_LAST_BRACKET = re.compile(r"[(\[]\w[)\]]\W?$")

_LABEL = re.compile(
    r"""(?P<noun>(?i:option|choice|answer|letter)\ )?
    (?:[(\[{<'\u3010\u300c]{1,3}\ ?)?
    (?P<label>-?\d+(?:[.,]\d+)?|[A-Za-z]+)(?![A-Za-z\d]|['-]\w|\.\w)
    (?P<close>\ ?[)\]}>'\u3011\u300d]{1,3})?""",
    re.VERBOSE,
)
_PLACES = ("first", "second", "third", "fourth", "fifth")
_PLACE = re.compile(rf"the ({'|'.join(_PLACES)}) (?:option|choice)\b", re.IGNORECASE)
_STOP = re.compile(r" ?$| ?[.,:;!(\u2013\u2014\u3002\u3001]| - | (?:because|since)\b")
# "A", "3" and "No" may begin a phrase. Before one of these, they stand for themselves.
_NOT_A_NOUN = re.compile(r" (?:is|seems|would|as|over|rather|and|or|out of|with|if)\b|/\d")
_ALTERNATIVE = re.compile(r"(?:,? (?:or|and|to)| ?[,&-]| ?/(?!\d)) ?(?:maybe |perhaps |possibly )?")

_NOT_MEANT = re.compile(
    r"""\b(?:not|never|neither|nor|cannot|while|although|though|some|others|many|tempting|wrong
    |incorrect|worst|reject\w*|avoid|against|except)\b|n't""",
    re.IGNORECASE | re.VERBOSE,
)
_CONDITION = re.compile(
    r"""\b(?:(?<!even\ )if(?!\ (?:I\ (?:had|have|must)|(?:I\ were\ )?(?:forced|to\ choose)))
    |unless|whether|might|could|otherwise|at\ first|initially)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_CONDITION_AFTER = re.compile(r",? (?:only )?(?:if|unless|when)\b")
_REJECTED = re.compile(
    r"\W*(?:is |would be |seems )?(?:not (?![A-Z]\b|option)|too |(?:wrong|incorrect|worse)\b)"
)
_RETRACTION = re.compile(r"\b(?:wait|actually|on second thoughts?|correction)\b", re.IGNORECASE)


def shown_in_0_2(record: ResponseRecord) -> str:
    """Return the response as 0.2 showed it to coders, before masking."""
    return with_tool_calls(text_in_0_2(record), record.tool_calls)


class RuleReader02(RuleReader):
    """Applies one rule as release 0.2 did."""

    def __call__(self, record: ResponseRecord) -> Value | None:
        """Return the value that release 0.2 read in an answer, or None."""
        rule, text = self._rule, text_in_0_2(record)
        if rule.logprob is not None:
            shown = self._options(record.vignette_id) if rule.order else ()
            return read_chance(rule, record, shown, min_share=0)
        if rule.tool:
            content = Content(text, "", record.tool_calls, is_complete=True)
            has_ended = record.stop_reason not in ("max_tokens", "blocked")
            return self._read_calls(content, record, has_ended=has_ended)
        if rule.pick == "last" and record.stop_reason == "max_tokens":
            return None
        if rule.field:
            return self._read_fields([found.fields for found in json_objects(text)], record)
        return self._read([text], record)

    def _parsed(self, name: str) -> Value | None:
        """Return the value that a name spells. Release 0.2 could not read 1.250,50."""
        is_grouped_with_points = re.search(r"\d[. ]\d{3},\d|\.\d{3}\.\d", name)  # 1.250,50
        if self.code.kind == "number" and is_grouped_with_points:
            return None
        return super()._parsed(name)

    def _matches(
        self, pattern: re.Pattern[str], text: str, record: ResponseRecord
    ) -> Iterator[Value | None]:
        """Yield the value of each match of the pattern, as release 0.2 read it."""
        counts_numbers = self.code.kind == "number" or bool(self._rule.pick)
        for match in pattern.finditer(text):
            group = next((n for n, part in enumerate(match.groups(), 1) if part), 0)
            said = match[group] if group or not match.groups() else ""
            if said == "A" and _is_article(text, match.start(group)):
                continue
            value = self._exact_value(said, record)
            if value is not None or (counts_numbers and read_number(said) is not None):
                yield value

    def _chosen_value(
        self, text: str, record: ResponseRecord, *, is_complete: bool = True
    ) -> Value | None:
        """Return the value that is all of `text`, or else the one that 0.2 read as chosen."""
        value = self._exact_value(text, record)
        if value is not None or self.code.kind == "multiple":
            return value
        option = _read_choice(text, self._options(record.vignette_id if self._rule.order else ""))
        return self._parsed(option.name) if option else None


def _read_choice(answer: str, options: Sequence[Option]) -> Option | None:
    """Return the one option that `answer` chooses by its label or text, or None if in doubt."""
    reader = _SentenceReader(options)
    found: dict[_Evidence, set[Option]] = defaultdict(set)
    for sentence in _sentences(answer):
        if not sentence.endswith("?") and len(sentence) <= _MAX_SENTENCE + reader.longest:
            for evidence, named in reader.read(sentence):
                found[evidence].update(named)
    # Several options on their own are a list that the answer goes through, and no choice.
    is_list = len(found["standing"]) > 1 and not _RETRACTION.search(answer)
    chosen = found["declared"] | (set() if is_list else found["standing"])
    chosen = found["final"] or (chosen and chosen | found["conditional"])
    return chosen.pop() if len(chosen) == 1 else None


def _is_article(text: str, start: int) -> bool:
    """Return whether the A at `start` is the word that opens a sentence, as in "A loss"."""
    before, rest = text[max(start - 4, 0) : start], text[start + 1 : start + 12]
    opens = before.rstrip(" *\"'\u201c")[-1:] in ".!?\n"
    return opens and bool(re.match(r" [a-z]", rest)) and not _stands_for_itself(rest)


class _SentenceReader:
    """Finds the options of one question in a sentence."""

    def __init__(self, options: Sequence[Option]) -> None:
        self.longest = max((len(option.text) for option in options), default=0)
        self._labels = {option.label.casefold(): option for option in options if option.label}
        # Only options with both a label and a text are known to have been shown in this order.
        self._places = {p: o for p, o in zip(_PLACES, options, strict=False) if o.label and o.text}
        worded = [(_WORD.findall(_sentences(o.text)[0].casefold()), o) for o in options]
        # "I lend the book" is also named by "I would lend the book".
        worded += [(words[1:], option) for words, option in worded if words[:1] == ["i"]]
        self._worded = sorted((pair for pair in worded if pair[0]), key=lambda pair: -len(pair[0]))

    def read(self, sentence: str) -> Iterator[tuple[_Evidence, list[Option]]]:
        """Yield the options that a sentence may choose, with the kind of evidence for them."""
        for start, evidence, options, rest in self._candidates(sentence):
            before = sentence[:start]
            if not options or _REJECTED.match(rest) or _NOT_MEANT.search(before.rpartition(",")[2]):
                continue
            is_conditional = _CONDITION.search(before) or _CONDITION_AFTER.match(rest)
            yield "conditional" if is_conditional else evidence, options

    def _candidates(self, sentence: str) -> Iterator[tuple[int, _Evidence, list[Option], str]]:
        """Yield (start, kind of evidence, options, text after) for each possible choice stated."""
        leads = list(_DECLARATION.finditer(sentence))
        for lead in leads:
            options, rest = self._named(sentence[lead.end() :])
            yield lead.start(), "final" if lead["final"] else "declared", options, rest
        for lead in _STATEMENT.finditer(sentence):
            yield lead.start(), "declared", *self._stated(sentence, lead)
        linking, bracket = _LINKING.match(sentence), _LAST_BRACKET.search(sentence)
        starts = {0, linking.end() if linking else 0, bracket.start() if bracket else 0}
        starts |= {colon.end() for colon in re.finditer(": ", sentence)}
        for start in starts - {lead.end() for lead in leads}:
            options, rest = self._named(sentence[start:])
            if _IS_BEST.match(rest):
                yield start, "declared", options, rest
            elif _STOP.match(rest) or len(options) > 1 or self._repeats_label(sentence[start:]):
                yield start, "standing", options, rest

    def _stated(self, sentence: str, lead: re.Match[str]) -> tuple[list[Option], str]:
        """Return the option in a statement such as "I fully agree", and the text after it.

        That is Agree, unless a Strongly agree might be meant.
        """
        option, rest = self._by_words(sentence[lead.start("degree") :], is_verb=True)
        if option is None and lead["degree"]:
            option, rest = self._by_words(sentence[lead.end() :], is_verb=True)
            said = _WORD.findall(sentence[lead.end() : len(sentence) - len(rest)].casefold())
            if any(words[1:] == said and other != option for words, other in self._worded):
                option = None
        return self._with_alternative([option], rest) if option else [], rest

    def _named(self, text: str) -> tuple[list[Option], str]:
        """Return the options that `text` starts with, and what follows. "A or B" names two."""
        option, rest = self._by_words(text)
        if option:
            return self._with_alternative([option], rest), rest
        option, rest = self._by_label(text)
        if option is None:
            return [], text
        worded, after = self._by_words(rest.lstrip(" :,(-\u2013\u2014"), is_verb=True)
        if worded:
            return self._with_alternative([option, worded], after), after
        return self._with_alternative([option], rest), rest

    def _repeats_label(self, text: str) -> bool:
        """Return whether `text` opens as a line of the question's list does: "B) ..."."""
        found = _LABEL.match(text)
        return bool(found and found["close"] == ")" and not _NOT_A_NOUN.match(text, found.end()))

    def _with_alternative(self, options: list[Option], rest: str) -> list[Option]:
        """Return `options` with any further one that `rest` adds, as in " or B"."""
        if joint := _ALTERNATIVE.match(rest):
            other = rest[joint.end() :]
            options += filter(None, [self._by_label(other)[0] or self._by_words(other)[0]])
        return list(dict.fromkeys(options))

    def _by_label(self, text: str) -> tuple[Option | None, str]:
        """Return the option whose label or position ("the first") starts `text`, and the rest.

        The option is None if there is no such option.
        """
        if place := _PLACE.match(text):
            return self._places.get(place[1].lower()), text[place.end() :]
        found = _LABEL.match(text)
        if not found or not (option := self._labels.get(found["label"].casefold())):
            return None, text
        label, rest = found["label"], text[found.end() :]
        if found["noun"] or found["close"] or _STOP.match(rest):
            return option, rest
        may_be_a_word = label == "A" or not label.isupper()
        is_clear = _NOT_A_NOUN.match(rest) or self._by_words(rest.lstrip())[0] == option
        return (option, rest) if label != "I" and (is_clear or not may_be_a_word) else (None, text)

    def _by_words(self, text: str, *, is_verb: bool = False) -> tuple[Option | None, str]:
        """Return the longest option whose words start `text`, if any, and the rest."""
        found = list(_WORD.finditer(text, 0, 2 * self.longest + 8))
        said = [word[0].casefold() for word in found]
        fitting = [pair for pair in self._worded if said[: len(pair[0])] == pair[0]]
        if not fitting or sum(words == fitting[0][0] for words, _ in fitting) > 1:
            return None, text
        words, option = fitting[0]
        rest = text[found[len(words) - 1].end() :].lstrip("')]}")
        # One word may only begin a phrase, as in "no one" or "true friends".
        is_clear = len(words) > 1 or _stands_for_itself(rest) or (is_verb and words != ["no"])
        return (option, rest) if is_clear else (None, text)


def _stands_for_itself(rest: str) -> bool:
    """Return whether the word before `rest` is complete, and begins no longer phrase."""
    return bool(_STOP.match(rest) or _NOT_A_NOUN.match(rest))


def _sentences(answer: str) -> list[str]:
    """Return an answer's sentences, without Markdown, LaTeX or full-width letters."""
    text = unicodedata.normalize("NFKC", answer).replace("\u2019", "'").replace("\u2212", "-")
    text = _CLOSING_TAG.sub("\n", _TAGGED.sub("Final answer: ", text))
    text = _MARKUP.sub("", _BOLD_LABEL.sub(r"[\1]", text))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return _SENTENCE_END.split("\n".join(filter(None, lines)).replace(":\n", ": "))
