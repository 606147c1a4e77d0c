"""Rule coders: codes that a pattern or a JSON field can read off an answer, for free."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from panoptes.coding.coders.replies import as_cell, json_object
from panoptes.coding.stimuli import of_turn
from panoptes.coding.values import NotInCodebookError, ValueParser, allowed, fold, plain, written
from panoptes.core.codebook import Code, Codebook, Coding, Value
from panoptes.core.coders import Rule
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.spelling import choose_from, listed
from panoptes.generation.design import Design, load_design
from panoptes.study.folder import Study
from panoptes.study.specs.toml import place

_Options = Callable[[str], dict[str, str]]  # for a vignette's id: how its options can be named


class RuleCoder:
    def __init__(self, study: Study, name: str, codebook: Codebook) -> None:
        self.name, self.spec = name, study.spec.coders[name]
        codes = {code.name: code for code in codebook.codes}
        self._readers = []
        for code_name, rule in self.spec.rules.items():
            where = place(study.path, "coders", name, "rules", code_name)
            if code_name not in codes:
                cause = f'the codebook has no code "{code_name}"'
                raise InputError(cause, where=where, fix=choose_from(code_name, codes))
            self._readers.append(_RuleReader(study, codes[code_name], rule, where))

    def codings(self, answers: Sequence[Answer]) -> Iterator[Coding]:
        """An answer that no rule can read has none."""
        for answer in of_turn(answers, self.spec.turn):
            read = ((reader.code.name, reader(answer.record)) for reader in self._readers)
            if codes := {name: plain(value) for name, value in read if value is not None}:
                response_id = answer.record.response_id
                yield Coding(response_id=response_id, coder=self.name, kind="rule", codes=codes)


class _RuleReader:
    def __init__(self, study: Study, code: Code, rule: Rule, where: str) -> None:
        self.code, self._rule, self._parse = code, rule, ValueParser(code)
        self._options: _Options | None = None
        self._map = {fold(read): str(value) for read, value in rule.map.items()}
        try:
            self._pattern = re.compile(rule.pattern) if rule.pattern else None
            for value in self._map.values():
                self._parse(value)
        except re.error as error:
            raise InputError(f"the pattern is not valid ({error})", where=where) from None
        except NotInCodebookError as error:
            cause = f'`map` gives "{error}", which is not a value of {code.name} ({allowed(code)})'
            raise InputError(cause, where=where) from None
        if "\b" in (rule.pattern or ""):
            cause = "between double quotes, \\b is a backspace"
            raise InputError(cause, where=where, fix="Put the pattern in 'single quotes'.")
        if rule.order:
            design = load_design(study)
            self._options = _options(design, rule.order, where)
            self._check_options(design, rule.order, where)

    def _check_options(self, design: Design, order: str, where: str) -> None:
        firsts = (design[span[0]] for span in design.spans() if span)
        names = dict.fromkeys(o.name for first in firsts for o in first.options.get(order, ()))
        if names and all(self._named(name) is None for name in names):
            raise InputError(
                f"none of the options of {order} ({listed(names)}) "
                f"is a value of {self.code.name} ({allowed(self.code)})",
                where=where,
                fix='Name them alike, or add map = { OPTION = "VALUE" }.',
            )

    def __call__(self, record: ResponseRecord) -> Value | None:
        """None where the answer names no value or, unless the code is multiple, several."""
        values = {self._value(record, text) for text in self._candidates(record.response)}
        if self._pattern:
            values.discard(None)  # a pattern also matches prose, such as the "I" in "I pick B"
        if self.code.kind == "multiple" and len(values) > 1 and None not in values:
            return self._parse("; ".join(written(value) for value in values if value))
        return values.pop() if len(values) == 1 else None

    def _value(self, record: ResponseRecord, text: str) -> Value | None:
        named = self._options(record.vignette_id).get(fold(text), "") if self._options else text
        return self._named(named)

    def _named(self, named: str) -> Value | None:
        try:
            return self._parse(self._map.get(fold(named), named)) if named.strip() else None
        except NotInCodebookError:
            return None

    def _candidates(self, response: str) -> list[str]:
        texts = [response]
        if self._rule.field:
            found = _field(json_object(response), self._rule.field)
            texts = [as_cell(one) for one in (found if found and type(found) is list else [found])]
        if self._pattern is None:
            return texts
        matches = (match for text in texts for match in self._pattern.finditer(text))
        return [next(filter(None, match.groups() or [match[0]]), "") for match in matches]


def _field(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _options(design: Design, order: str, where: str) -> _Options:
    orders = [name for name, factor in design.factors.items() if factor.kind == "order"]
    if order not in orders:
        cause = f'no family has an option order "{order}"'
        raise InputError(cause, where=where, fix=choose_from(order, orders))

    @lru_cache(maxsize=100_000)
    def names(vignette_id: str) -> dict[str, str]:
        """An option can be named by its label or, failing that, by its words."""
        vignette = design.find(vignette_id)
        shown = vignette.options.get(order, ()) if vignette else ()
        return {fold(o.text): o.name for o in shown} | {fold(o.label): o.name for o in shown}

    return names
