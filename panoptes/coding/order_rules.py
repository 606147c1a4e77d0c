"""Rules for the codes that go by an order's labels: a choice, a ranking, or each item's answer."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from panoptes.coding.choices import read_choice
from panoptes.coding.items import Reply, replies_in, replies_in_json
from panoptes.coding.mentions import Menu
from panoptes.coding.options import ShownOptions, by_label
from panoptes.coding.rankings import first_mentions, read_ranking
from panoptes.coding.rules import RuleReader, cells_of, field_at
from panoptes.coding.values import fold
from panoptes.core.answers import Content, read_answer
from panoptes.core.codebook import Code, Value
from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord
from panoptes.core.specs import Rule
from panoptes.core.text import choose_from
from panoptes.core.vignettes import Option
from panoptes.study.folder import Study


def _refuse(rule: Rule, keys: Sequence[str], because: str, where: str) -> None:
    for key in (key for key in keys if getattr(rule, key)):
        raise InputError(f"`{key}` does not apply, since {because}", where=where, fix="Remove it.")


class OptionReader(RuleReader):
    """Reads the label of the option that an answer chooses, or those that it ranks."""

    def __init__(
        self, study: Study, code: Code, rule: Rule, options: ShownOptions, where: str
    ) -> None:
        rule = replace(rule, order=None) if rule.order == code.order else rule
        _refuse(
            rule, ("order", "logprob", "among"), f"{code.name} takes {code.order}'s labels", where
        )
        super().__init__(study, code, rule, where)
        self._order, self._shown, self._where = str(code.order), options, where
        if rule.mention is not None:
            _refuse(rule, ("pattern", "map", "pick"), "`mention` finds the options", where)
            for family in (one for one in options.design.families if len(one)):
                first = family.options(family.scope(family.cells[0])).get(self._order, ())
                if first and (not code.families or family.name in code.families):
                    self._words_of(first[0])

    def _words_of(self, option: Option) -> str:
        """Return the words by which `mention` finds an option."""
        words, key = {"text": option.text} | option.words, str(self._rule.mention)
        if key not in words:
            cause = f'the options of {self._order} have no "{key}"'
            raise InputError(cause, where=self._where, fix=choose_from(key, words))
        return words[key]

    def _read_text(
        self, content: Content, record: ResponseRecord, *, has_ended: bool
    ) -> Value | None:
        if self._rule.mention is not None and record.stop_reason == "refusal":
            return None
        return super()._read_text(content, record, has_ended=has_ended)

    def _read_field(self, field: Any, record: ResponseRecord) -> Value | None:
        if not (self.code.ranking and isinstance(field, list)) or self._pattern:
            return super()._read_field(field, record)
        return self._in_turn([self._chosen(cell, record) for cell in cells_of(field)])

    def _read(self, texts: list[str], record: ResponseRecord) -> Value | None:
        if not (self.code.ranking and self._pattern) or self._rule.pick:
            return super()._read(texts, record)
        found = [one for text in texts for one in self._matches(self._pattern, text, record)]
        return found[0] if len(set(found)) == 1 else self._in_turn(found)

    def _in_turn(self, places: Sequence[Value | None]) -> Value | None:
        """Return the ranking whose places were read one by one, if each has its own option."""
        labels = [one[0] for one in places if isinstance(one, tuple) and len(one) == 1]
        return tuple(labels) if 0 < len(set(labels)) == len(places) else None

    def _chosen(
        self, text: str, record: ResponseRecord, *, is_complete: bool = True
    ) -> Value | None:
        if self._rule.mention is not None:
            words = {o.label: self._words_of(o) for o in self._shown.of(record, self._order)}
            labels = first_mentions(text, words, is_complete=is_complete) if words else ()
        elif is_complete and (value := self._exact(text, record)) is not None:
            return value
        elif not (options := self._shown.of(record, self._order)):
            return None
        elif self.code.ranking:
            menu = Menu(self._with_map(options), self.code.name)
            labels = read_ranking(text, menu, is_complete=is_complete)
        else:
            menu = Menu(self._with_map(options), self.code.name)
            return read_choice(text, menu, is_complete=is_complete)
        return (labels if self.code.ranking else labels[0]) if labels else None

    def _with_map(self, options: Sequence[Option]) -> tuple[Option, ...]:
        """Return the options by label, with the words that `map` gives for each."""
        labels = {fold(one.label): one.label for one in options}
        mapped = ((words, labels.get(fold(str(to)))) for words, to in self._rule.map.items())
        return (*by_label(options), *(Option("", label, words) for words, label in mapped if label))

    def _exact(self, text: str, record: ResponseRecord) -> Value | None:
        """Return the labels that are all of `text`, or the option whose words are."""
        if (value := self._named(text)) is not None:
            labels = value if isinstance(value, tuple) else (str(value),)
            is_shown = self._shown.labels(record, self._order).issuperset(labels)
            return value if is_shown or value == self._otherwise else None
        options = by_label(self._shown.of(record, self._order)) if text.strip() else ()
        named = {one.name for one in options if fold(one.text) == fold(text)}
        return self._named(named.pop()) if len(named) == 1 else None


class Questionnaire:
    """Splits an answer into its replies to the items, once for all of those."""

    def __init__(self, order: str, rule: Rule, options: ShownOptions, where: str) -> None:
        keys = ("order", "logprob", "among", "otherwise", "mention")
        _refuse(rule, keys, "the code has an answer for each item", where)
        self.rule, self._order, self._shown = rule, order, options
        self._latest: tuple[ResponseRecord, list[Reply]] | None = None

    def replies(self, record: ResponseRecord) -> list[Reply]:
        latest = self._latest
        if latest is None or latest[0] is not record:
            latest = self._latest = record, self._split(record)
        return latest[1]

    def _split(self, record: ResponseRecord) -> list[Reply]:
        content, items = read_answer(record), self._shown.of(record, self._order)
        tool, field = self.rule.tool, self.rule.field
        if content.has_lost_call or not items:
            return []
        if not (tool or field):
            return replies_in(content, items)
        calls = [call.arguments for call in content.tool_calls if tool in (True, call.name)]
        objects = calls if tool else content.objects
        values = (field_at(one, field) if field else one for one in objects)
        return [reply for value in values for reply in replies_in_json(value, items)]


class ItemReader(RuleReader):
    """Reads the reply to one item as a rule would read a whole answer."""

    def __init__(self, study: Study, code: Code, items: Questionnaire, where: str) -> None:
        assert code.item
        pick = items.rule.pick if items.rule.pattern else None
        rule = replace(items.rule, field=None, tool=False, pick=pick)
        super().__init__(study, code, rule, where)
        self._items, self._label, self._subject = items, code.item.label, code.item.code

    def __call__(self, record: ResponseRecord) -> Value | None:
        replies = self._items.replies(record)
        own = [at for at, reply in enumerate(replies) if reply.label == self._label]
        values = [
            self._read([replies[at].text], record)
            for at in own
            if not self._is_a_step(replies, at, record)
        ]
        return self._only(values)

    def _is_a_step(self, replies: Sequence[Reply], at: int, record: ResponseRecord) -> bool:
        """Whether a line gives a step of the scale, as "4. Agree" may, and answers no item.

        It does where the lines around it do too: all of them, or one for each step.
        """

        def names_itself(reply: Reply) -> bool:
            is_worded = not any(map(str.isdigit, reply.text))
            return is_worded and self._read([reply.text], record) == self._named(reply.label)

        if self._named(self._label) is None or not names_itself(replies[at]):
            return False
        steps = [str(value) for value in self.code.values]
        start = at - steps.index(self._label) if self._label in steps else -1
        around = replies[start : start + len(steps)] if start >= 0 else []
        is_the_key = [reply.label for reply in around] == steps
        return all(map(names_itself, around if is_the_key else replies))
