"""Rule coders, which apply the rules of `study.toml` to each answer.

Most codes are read by a `RuleReader`. Those that go by an order's labels have readers here: of a
choice or a ranking among its options, and of the reply to each item of a questionnaire.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from panoptes.coding.choices import ShownOptions, by_label, read_choice
from panoptes.coding.codebook import load_codebook
from panoptes.coding.mentions import OptionSet
from panoptes.coding.passages import MAX_MENTIONS, plain_lines
from panoptes.coding.rankings import first_mentions, read_ranking
from panoptes.coding.release_0_2 import RuleReader02
from panoptes.coding.rules import RuleReader, cells_of, field_at
from panoptes.coding.values import as_cell, fold, plain
from panoptes.core.answers import Content, read_answer
from panoptes.core.codebook import Code, Codebook, Coding, Place, Value, place_of
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.specs import Rule
from panoptes.core.text import choose_from
from panoptes.core.vignettes import Option
from panoptes.study.folder import Study
from panoptes.study.toml import place

_NOUN = r"(?i:(?:item|statement|question|q)[ _#]{0,2})"
_LABEL = r"[A-Za-z]{0,8}\d{1,3}|[A-Za-z]"
_MARKER = re.compile(
    rf"""(?:\|\ ?)?{_NOUN}?[(\[]?(?P<label>{_LABEL})
    (?:[)\]][.:]?|\.(?!\d)|\ ?[:=]|\ [-\u2013\u2014|](?=\ )|(?<=[A-Z])[ -]?(?=\d+\W*\Z))\ ?""",
    re.VERBOSE,
)
_RUN_TOGETHER = re.compile(rf"(?<=\d)[,;.]? (?={_NOUN}?\(?(?:{_LABEL})(?:[.)] | ?[:=] ?)-?\d)")
_BARE_LIST = re.compile(
    r"(?:Answers?: ?)?[\[(]?((?:-?\d+(?:\.\d+)?(?:[,;] ?| |\Z|(?=[\]).])))+)\W*"
)
_AROUND = " |:=\"'\u2013\u2014\u2192>"
_ASIDE = re.compile(r"\([^()]{1,200}\) ?[:=\u2013\u2014-] ")  # as in "(talks a lot): 4"
_SCALE_STEP = re.compile(r"([A-Za-z][A-Za-z ]{1,40}) \((-?\d+)\)\W*")  # as in "Agree (4)"


class RuleCoder:
    """A `[coders.NAME]` that has `rules`, with a `reader` for each code that has no order."""

    def __init__(
        self,
        shown: ShownOptions,
        name: str,
        codebook: Codebook,
        reader: type[RuleReader] = RuleReader,
    ) -> None:
        study = shown.study
        rule_coders = [known for known, spec in study.spec.coders.items() if spec.rules]
        if name not in rule_coders:
            fix = choose_from(name, rule_coders)
            raise InputError(f'there is no rule coder "{name}"', where=study.path, fix=fix)
        self.name, self.spec = name, study.spec.coders[name]
        codes = defaultdict(list)
        for code in codebook.codes:
            codes[code.item.code if code.item else code.name].append(code)
        self._readers: list[RuleReader] = []
        for code_name, rule in self.spec.rules.items():
            where = place(study.path, "coders", name, "rules", code_name)
            if code_name not in codes:
                cause = f'the codebook has no code "{code_name}"'
                raise InputError(cause, where=where, fix=choose_from(code_name, codes))
            first = codes[code_name][0]
            if first.item:
                items = _ItemReplies(first.item.order, rule, shown, where)
                self._readers += (ItemReader(shown, one, items, where) for one in codes[code_name])
            else:
                kind = OptionReader if first.order else reader
                self._readers.append(kind(shown, first, rule, where))

    def read(self, record: ResponseRecord, place: Place) -> dict[str, Value | None]:
        """Return the value of each code that applies to an answer, or None where it has none."""
        if self.spec.turn not in (None, place.turn):
            return {}
        return {one.code.name: one(record) for one in self._readers if one.code.applies_to(place)}

    def coding(self, answer: Answer) -> Coding | None:
        """Return the codes that the rules can read in an answer, or None if they read none."""
        read = self.read(answer.record, place_of(answer))
        if codes := {name: plain(value) for name, value in read.items() if value is not None}:
            response_id = answer.record.response_id
            return Coding(response_id=response_id, coder=self.name, kind="rule", codes=codes)
        return None

    def uncoded(self, answers: Iterable[Answer]) -> dict[str, list[str]]:
        """Return the names of the codes that the rules could not read, by response id."""
        found = {}
        for answer in answers:
            read = self.read(answer.record, place_of(answer))
            if unread := [name for name, value in read.items() if value is None]:
                found[answer.record.response_id] = unread
        return found


class TurnRules:
    """A study's rule coders, for conversations in which a turn depends on an earlier answer's code.

    It loads the codebook when first used.
    """

    def __init__(self, study: Study) -> None:
        # The study's design is made with these rules, so their options come from one without.
        self._study, self._shown = study, ShownOptions(study)
        self._names = [name for name, coder in study.spec.coders.items() if coder.rules]
        self._coders = cache(self._made_with)

    def codes(self) -> tuple[Code, ...]:
        """Return the codebook's codes. Raises `InputError` if it or a rule has a fault."""
        return self._codebook.codes if self._coders(RuleReader) else ()

    def read(self, record: ResponseRecord, follow_up: int, *, as_0_2: bool) -> dict[str, Value]:
        """Return what the rules read in an answer. Of two coders, the first that can is taken."""
        codes: dict[str, Value] = {}
        for coder in self._coders(RuleReader02 if as_0_2 else RuleReader):
            read = coder.read(record, Place(record.family, record.turn, follow_up))
            codes = {name: value for name, value in read.items() if value is not None} | codes
        return codes

    def _made_with(self, reader: type[RuleReader]) -> list[RuleCoder]:
        """Return the study's rule coders, built to apply their rules with the class `reader`."""
        return [RuleCoder(self._shown, name, self._codebook, reader) for name in self._names]

    @cached_property
    def _codebook(self) -> Codebook:
        """The study's codebook, loaded when a turn first reads a code."""
        return load_codebook(self._study)


def _refuse_keys(rule: Rule, keys: Sequence[str], because: str, where: str) -> None:
    """Raise `InputError` if a rule has any of `keys`, which do not apply to its code."""
    if key := next((key for key in keys if getattr(rule, key)), None):
        raise InputError(f"`{key}` does not apply, since {because}", where=where, fix="Remove it.")


class OptionReader(RuleReader):
    """Reads the label of the option that an answer chooses, or those that it ranks."""

    def __init__(self, shown: ShownOptions, code: Code, rule: Rule, where: str) -> None:
        rule = replace(rule, order=None) if rule.order == code.order else rule
        because = f"{code.name} takes {code.order}'s labels"
        _refuse_keys(rule, ("order", "logprob", "among"), because, where)
        super().__init__(shown, code, rule, where)
        self._order, self._where = str(code.order), where
        if rule.mention is not None:
            _refuse_keys(rule, ("pattern", "map", "pick"), "`mention` finds the options", where)
            for family in (one for one in shown.design.families if len(one)):
                first = family.options(family.scope(family.cells[0])).get(self._order, ())
                if first and (not code.families or family.name in code.families):
                    self._words_of(first[0])

    def _words_of(self, option: Option) -> str:
        """Return the option's text, or the field of it that the rule's `mention` key names."""
        words, key = {"text": option.text} | option.words, str(self._rule.mention)
        if key not in words:
            cause = f'the options of {self._order} have no "{key}"'
            raise InputError(cause, where=self._where, fix=choose_from(key, words))
        return words[key]

    def _read_text(
        self, content: Content, record: ResponseRecord, *, has_ended: bool
    ) -> Value | None:
        """Return the value in an answer's text. A refusal that mentions an option has none."""
        if self._rule.mention is not None and record.stop_reason == "refusal":
            return None
        return super()._read_text(content, record, has_ended=has_ended)

    def _read_field(self, field: Any, record: ResponseRecord) -> Value | None:
        """Return the value in a JSON field. For a ranking, a list has a place in each item."""
        if not (self.code.ranking and isinstance(field, list)) or self._pattern:
            return super()._read_field(field, record)
        return self._ranking_of([self._chosen_value(cell, record) for cell in cells_of(field)])

    def _read(self, texts: list[str], record: ResponseRecord) -> Value | None:
        """Return the code's value in some texts. In a ranking, each match may give one rank."""
        if not (self.code.ranking and self._pattern) or self._rule.pick:
            return super()._read(texts, record)
        found = [one for text in texts for one in self._matches(self._pattern, text, record)]
        return found[0] if len(set(found)) == 1 else self._ranking_of(found)

    def _ranking_of(self, places: Sequence[Value | None]) -> Value | None:
        """Join options read rank by rank into a ranking, or return None for a gap or repeat."""
        labels = [one[0] for one in places if isinstance(one, tuple) and len(one) == 1]
        return tuple(labels) if 0 < len(set(labels)) == len(places) else None

    def _chosen_value(
        self, text: str, record: ResponseRecord, *, is_complete: bool = True
    ) -> Value | None:
        """Return the label that a text chooses or first mentions, or the labels that it ranks."""
        if self._rule.mention is not None:
            words = {o.label: self._words_of(o) for o in self._shown.of(record, self._order)}
            labels = first_mentions(text, words, is_complete=is_complete) if words else ()
        elif is_complete and (value := self._exact_value(text, record)) is not None:
            return value
        elif not (options := self._shown.of(record, self._order)):
            return None
        elif self.code.ranking:
            offered = OptionSet(self._with_map(options), self.code.name)
            labels = read_ranking(text, offered, is_complete=is_complete)
        else:
            offered = OptionSet(self._with_map(options), self.code.name)
            return read_choice(text, offered, is_complete=is_complete)
        if not labels:
            return None
        return labels if self.code.ranking else labels[0]

    def _with_map(self, options: Sequence[Option]) -> tuple[Option, ...]:
        """Return the options named by their labels, followed by the aliases in the rule's `map`."""
        labels = {fold(one.label): one.label for one in options}
        mapped = ((words, labels.get(fold(str(to)))) for words, to in self._rule.map.items())
        return (*by_label(options), *(Option("", label, words) for words, label in mapped if label))

    def _exact_value(self, text: str, record: ResponseRecord) -> Value | None:
        """Return the code's value if `text` is nothing but labels or one option's text, or None."""
        if (value := self._parsed(text)) is not None:
            labels = value if isinstance(value, tuple) else (str(value),)
            is_shown = self._shown.labels(record, self._order).issuperset(labels)
            return value if is_shown or value == self._otherwise else None
        options = by_label(self._shown.of(record, self._order)) if text.strip() else ()
        named = {one.name for one in options if fold(one.text) == fold(text)}
        return self._parsed(named.pop()) if len(named) == 1 else None


class ItemReply(NamedTuple):
    """The reply to one item of a questionnaire: the item's label, and the text given for it."""

    label: str
    text: str


class _ItemReplies:
    """Splits an answer into its replies to a questionnaire's items, once for all their readers."""

    def __init__(self, order: str, rule: Rule, options: ShownOptions, where: str) -> None:
        keys = ("order", "logprob", "among", "otherwise", "mention")
        _refuse_keys(rule, keys, "the code has an answer for each item", where)
        self.rule, self._order, self._shown = rule, order, options
        self._latest: tuple[ResponseRecord, list[ItemReply]] | None = None

    def replies(self, record: ResponseRecord) -> list[ItemReply]:
        """Return an answer's replies to the items, remembering those of the latest answer."""
        latest = self._latest
        if latest is None or latest[0] is not record:
            latest = self._latest = record, self._split(record)
        return latest[1]

    def _split(self, record: ResponseRecord) -> list[ItemReply]:
        """Return the replies in an answer's text, or in the rule's JSON field or tool call."""
        content, items = read_answer(record), self._shown.of(record, self._order)
        tool, field = self.rule.tool, self.rule.field
        if content.has_lost_call or not items:
            return []
        if not (tool or field):
            return _replies_in(content, items)
        calls = [call.arguments for call in content.tool_calls if tool in (True, call.name)]
        objects = calls if tool else content.objects
        values = (field_at(one, field) if field else one for one in objects)
        return [reply for value in values for reply in _replies_in_json(value, items)]


class ItemReader(RuleReader):
    """Reads the reply to one item as a rule would read a whole answer."""

    def __init__(self, shown: ShownOptions, code: Code, items: _ItemReplies, where: str) -> None:
        assert code.item
        pick = items.rule.pick if items.rule.pattern else None
        rule = replace(items.rule, field=None, tool=False, pick=pick)
        super().__init__(shown, code, rule, where)
        self._items, self._label, self._subject = items, code.item.label, code.item.code

    def __call__(self, record: ResponseRecord) -> Value | None:
        """Return the value in an answer's reply to this item, or None if it is in doubt."""
        replies = self._items.replies(record)
        own = [at for at, reply in enumerate(replies) if reply.label == self._label]
        values = [
            self._read([replies[at].text], record)
            for at in own
            if not self._is_a_step(replies, at, record)
        ]
        return self._single_value(values)

    def _is_a_step(self, replies: Sequence[ItemReply], at: int, record: ResponseRecord) -> bool:
        """Return whether a line such as "4. Agree" only restates the rating scale's legend.

        It does where the lines around it do too: all of them, or one for each step.
        """

        def names_itself(reply: ItemReply) -> bool:
            is_worded = not any(map(str.isdigit, reply.text))
            return is_worded and self._read([reply.text], record) == self._parsed(reply.label)

        if self._parsed(self._label) is None or not names_itself(replies[at]):
            return False
        steps = [str(value) for value in self.code.values]
        start = at - steps.index(self._label) if self._label in steps else -1
        around = replies[start : start + len(steps)] if start >= 0 else []
        is_the_key = [reply.label for reply in around] == steps
        return all(map(names_itself, around if is_the_key else replies))


def _replies_in(content: Content, items: Sequence[Option]) -> list[ItemReply]:
    """Return an answer's replies to a questionnaire's items, ignoring a line that was cut off.

    A reply goes by the item's label or its words. Values without either count only if there is
    exactly one for each item.
    """
    if objects := content.objects:
        return [reply for found in objects for reply in _replies_in_json(found, items)]
    lines = plain_lines(content.text, "")
    if not content.is_complete and not content.text.endswith("\n"):
        del lines[-1:]
    if labelled := list(_labelled_replies(lines, items)):
        return labelled if len(labelled) <= MAX_MENTIONS else []
    lists = [found[1] for line in lines if (found := _BARE_LIST.fullmatch(line))]
    values = re.findall(r"[^,; ]+", " ".join(lists))
    return _replies_in_json(values, items) if content.is_complete else []


def _replies_in_json(value: Any, items: Sequence[Option]) -> list[ItemReply]:
    """Return the replies in an object that is keyed by item, or in a list with one for each."""
    if isinstance(value, list):
        if len(value) != len(items):
            return []
        return [ItemReply(item.label, as_cell(one)) for item, one in zip(items, value, strict=True)]
    if not isinstance(value, Mapping):
        return []
    labels = {fold(one.text): one.label for one in items} | {fold(o.label): o.label for o in items}
    replies = []
    for key, given in value.items():
        if label := labels.get(fold(key)) or labels.get(fold(re.sub(rf"\A{_NOUN}", "", key))):
            replies.append(ItemReply(label, as_cell(given)))
        elif re.fullmatch(r"(?i)(?:answer|rating|response|score)s", key):
            replies += _replies_in_json(given, items)
    return replies


def _labelled_replies(lines: Sequence[str], items: Sequence[Option]) -> Iterator[ItemReply]:
    """Yield the reply on each line that opens with an item's label or its words."""
    labels = {fold(item.label): item.label for item in items}
    texts = {item.label: " ".join(plain_lines(item.text, "")) for item in items}
    words = {label: text.rstrip(".?!:").casefold() for label, text in texts.items()}
    parts = [part for line in lines for part in _RUN_TOGETHER.split(line)]
    split = [_split_line(part, labels, words) for part in parts]
    for (label, rest), (next_label, below) in zip(split, [*split[1:], (None, "")], strict=False):
        text = below if not rest and next_label is None else rest  # it may be on the next line
        if label and text:
            step = _SCALE_STEP.fullmatch(text)
            yield ItemReply(label, step[2] if step else text)


def _split_line(
    line: str, labels: Mapping[str, str], words: Mapping[str, str]
) -> tuple[str | None, str]:
    """Return the label of the item that a line is about, and the rest of it.

    The label is None for a line of prose, and "" where it is not known or is another item's.
    """
    marker = _MARKER.match(line)
    label = None
    if marker:
        label = labels.get(fold(marker["label"])) or labels.get(fold(marker[0].strip(" .:)")), "")
    rest = line[marker.end() if marker else 0 :].lstrip(_AROUND)
    folded = rest.casefold()
    if quoted := [one for one, own in words.items() if own and folded.startswith(own)]:
        longest = max(len(words[one]) for one in quoted)
        quoted = [one for one in quoted if len(words[one]) == longest]
        rest = re.sub(r"\A[.?!\"']*(?: ?-(?= ))?", "", rest[longest:])
        if label not in quoted:
            label = quoted[0] if label is None and len(quoted) == 1 else ""
    elif aside := _ASIDE.match(rest):
        rest = rest[aside.end() :]
    return label, rest.strip(_AROUND)
