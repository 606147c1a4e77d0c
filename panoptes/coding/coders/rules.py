"""Rule coders: codes that can be read off an answer for free, as a choice, a pattern or JSON."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from panoptes.coding.coders.choices import is_article, read_choice
from panoptes.coding.coders.logprobs import check_rule, read_chance
from panoptes.coding.stimuli import answer_text, of_turn
from panoptes.coding.values import (
    NotInCodebookError,
    ValueParser,
    allowed,
    as_cell,
    fold,
    plain,
    read_number,
    written,
)
from panoptes.core.answers import json_objects
from panoptes.core.codebook import UNCODABLE, Code, Codebook, Coding, Value
from panoptes.core.coders import Rule
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.spelling import choose_from, listed
from panoptes.core.vignettes import Option
from panoptes.generation.design import Design, load_design
from panoptes.study.folder import Study
from panoptes.study.specs.toml import place

_LABEL = re.compile(r"[A-Za-z]|-?\d+")  # a value that is a letter or a number, and not words
_MAX_REMEMBERED = 100_000


class RuleCoder:
    """A `[coders.NAME]` that has `rules`."""

    def __init__(self, study: Study, name: str, codebook: Codebook) -> None:
        rule_coders = [known for known, spec in study.spec.coders.items() if spec.rules]
        if name not in rule_coders:
            fix = choose_from(name, rule_coders)
            raise InputError(f'there is no rule coder "{name}"', where=study.path, fix=fix)
        self.name, self.spec = name, study.spec.coders[name]
        codes = {code.name: code for code in codebook.codes}
        self._readers = []
        for code_name, rule in self.spec.rules.items():
            where = place(study.path, "coders", name, "rules", code_name)
            if code_name not in codes:
                cause = f'the codebook has no code "{code_name}"'
                raise InputError(cause, where=where, fix=choose_from(code_name, codes))
            self._readers.append(_RuleReader(study, codes[code_name], rule, where))

    def read(self, answers: Sequence[Answer]) -> Iterator[tuple[str, dict[str, Value | None]]]:
        """Each response id that a rule applies to, and its codes: None where unreadable."""
        for answer in of_turn(answers, self.spec.turn):
            record = answer.record
            readers = [r for r in self._readers if r.code.applies_to(record.family, record.turn)]
            if readers:
                yield record.response_id, {reader.code.name: reader(record) for reader in readers}

    def codings(self, answers: Sequence[Answer]) -> Iterator[Coding]:
        """An answer that no rule can read has none."""
        for response_id, read in self.read(answers):
            if codes := {name: plain(value) for name, value in read.items() if value is not None}:
                yield Coding(response_id=response_id, coder=self.name, kind="rule", codes=codes)

    def uncoded(self, answers: Sequence[Answer]) -> dict[str, list[str]]:
        """The codes that their rules could not read, by response id."""
        return {
            response_id: unread
            for response_id, read in self.read(answers)
            if (unread := [name for name, value in read.items() if value is None])
        }


class _RuleReader:
    """Applies one rule."""

    def __init__(self, study: Study, code: Code, rule: Rule, where: str) -> None:
        self.code, self._rule, self._parse = code, rule, ValueParser(code)
        self._map = {fold(read): written(value) for read, value in rule.map.items()}
        self._pattern = _compiled(rule, where)
        try:
            for value in self._map.values():
                self._parse(value)
        except NotInCodebookError as error:
            cause = f'`map` gives "{error}", which is not a value of {code.name} ({allowed(code)})'
            raise InputError(cause, where=where) from None
        self._options = lru_cache(_MAX_REMEMBERED)(self._options_shown)
        self._design = load_design(study) if rule.order else None
        if self._design is not None:
            self._check_order(self._design, str(rule.order), where)
        elif rule.logprob is not None or rule.among:
            check_rule(rule, code, (), where)
        if isinstance(rule.tool, str):
            tools = [name for _, family in study.families() for name in family.tools]
            if rule.tool not in tools:
                cause = f'no family has a tool "{rule.tool}"'
                raise InputError(cause, where=where, fix=choose_from(rule.tool, tools))
        names = {fold(name): name for name in (*map(str, code.values), *rule.map)}
        self._own_options = tuple(
            Option(name, name, "") if _LABEL.fullmatch(name) else Option("", name, name)
            for name in names.values()
        )

    def _check_order(self, design: Design, order: str, where: str) -> None:
        orders = [name for name, factor in design.factors.items() if factor.kind == "order"]
        if order not in orders:
            cause = f'no family has an option order "{order}"'
            raise InputError(cause, where=where, fix=choose_from(order, orders))
        firsts = (f.options(f.scope(f.cells[0])) for f in design.families if len(f))
        names = dict.fromkeys(option.name for first in firsts for option in first.get(order, ()))
        if self._rule.logprob is not None or self._rule.among:
            check_rule(self._rule, self.code, list(names), where)
        elif names and all(self._named(name) is None for name in names):
            raise InputError(
                f"none of the options of {order} ({listed(names)}) "
                f"is a value of {self.code.name} ({allowed(self.code)})",
                where=where,
                fix='Name them alike, or add map = { OPTION = "VALUE" }.',
            )

    def __call__(self, record: ResponseRecord) -> Value | None:
        """None where the answer names no value or, unless the code is multiple, several."""
        if self._rule.logprob is not None:
            shown = self._options(record.vignette_id) if self._rule.order else ()
            return read_chance(self._rule, record, shown)
        if self._rule.tool:
            return self._read_calls(record)
        if self._rule.pick == "last" and record.stop_reason == "max_tokens":
            return None  # its last word was still to come
        text = answer_text(record)
        if not self._rule.field:
            return self._read([text], record)
        fields = (_field(found, self._rule.field) for found in json_objects(text))
        values = [self._read(_cells(field), record) for field in fields if field is not None]
        while len(values) > 1 and values[0] is None:
            del values[0]  # the format that was asked for, repeated before the answer
        return self._only(values)

    def _read_calls(self, record: ResponseRecord) -> Value | None:
        tool, path = self._rule.tool, self._rule.field
        calls = [call for call in record.tool_calls if tool in (True, call.name)]
        if not calls and record.stop_reason in ("max_tokens", "blocked"):
            return None  # it was stopped before it could decide
        if path:
            fields = (_field(c.arguments, path) for c in calls if isinstance(c.arguments, dict))
            return self._only([self._read(_cells(f), record) for f in fields if f is not None])
        if tool is True:
            return self._read([call.name for call in calls] or ["NONE"], record)
        return self._named("YES" if calls else "NO")

    def _read(self, texts: list[str], record: ResponseRecord) -> Value | None:
        if self._pattern is None:
            values = [self._chosen(text, record) for text in texts]
        else:
            values = list(self._matches(self._pattern, texts, record))
        if self.code.kind != "multiple" or (self._rule.pick and self._pattern):
            return self._only(values)
        if len(set(values)) < 2 or None in values or UNCODABLE in values:
            return values[0] if len(set(values)) == 1 else None
        return self._parse("; ".join(written(value) for value in values if value))

    def _only(self, values: list[Value | None]) -> Value | None:
        if values and self._rule.pick:
            return values[0 if self._rule.pick == "first" else -1]
        return values[0] if len(set(values)) == 1 else None

    def _matches(
        self, pattern: re.Pattern[str], texts: list[str], record: ResponseRecord
    ) -> Iterator[Value | None]:
        """A pattern also matches prose, such as the "I" in "I pick B", and that is passed over.

        A number off the scale is not: it may be the answer, and another must not stand in for it.
        """
        counts_numbers = self.code.kind == "number" or bool(self._rule.pick)
        for match in (match for text in texts for match in pattern.finditer(text)):
            group = next((n for n, part in enumerate(match.groups(), 1) if part), 0)
            text = match[group] if group or not match.groups() else ""
            if text == "A" and is_article(match.string, match.start(group)):
                continue
            value = self._exact(text, record)
            if value is not None or (counts_numbers and read_number(text) is not None):
                yield value

    def _chosen(self, text: str, record: ResponseRecord) -> Value | None:
        """The value that is all of `text`, or else the option that it chooses."""
        value = self._exact(text, record)
        if value is not None or self.code.kind == "multiple":
            return value
        option = read_choice(text, self._options(record.vignette_id if self._rule.order else ""))
        return self._named(option.name) if option else None

    def _exact(self, text: str, record: ResponseRecord) -> Value | None:
        """Under an order, an option can be named by its label or, failing that, by its words."""
        if not self._rule.order:
            return self._named(text)
        shown = self._options(record.vignette_id)
        names = {fold(o.text): o.name for o in shown} | {fold(o.label): o.name for o in shown}
        return self._named(names.get(fold(text), "")) if text.strip() else None

    def _named(self, name: str) -> Value | None:
        try:
            return self._parse(self._map.get(fold(name), name)) if name.strip() else None
        except NotInCodebookError:
            return None

    def _options_shown(self, vignette_id: str) -> tuple[Option, ...]:
        """Without an order, the options are the code's values and the keys of `map`."""
        if self._design is None:
            return self._own_options
        return self._design.options(vignette_id).get(str(self._rule.order), ())


def _compiled(rule: Rule, where: str) -> re.Pattern[str] | None:
    if rule.pick and not (rule.pattern or rule.field):
        cause = "`pick` chooses among the matches of a `pattern` or a `field`"
        raise InputError(cause, where=where, fix="Add one, or leave `pick` out.")
    if "\b" in (rule.pattern or ""):
        cause = "between double quotes, \\b is a backspace"
        raise InputError(cause, where=where, fix="Put the pattern in 'single quotes'.")
    try:
        return re.compile(rule.pattern) if rule.pattern else None
    except re.error as error:
        raise InputError(f"the pattern is not valid ({error})", where=where) from None


def _field(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _cells(field: Any) -> list[str]:
    return [as_cell(item) for item in (field if field and isinstance(field, list) else [field])]
