"""Rules, which read a code off an answer: as a choice, by a pattern, from JSON or logprobs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import exp
from typing import Any

import msgspec
from msgspec import Struct

from panoptes.coding.choices import ShownOptions, read_choice, read_choices
from panoptes.coding.mentions import OptionSet, is_article
from panoptes.coding.values import (
    NotInCodebookError,
    Number,
    Numbers,
    ValueParser,
    allowed,
    as_cell,
    fold,
    read_number,
    written,
)
from panoptes.core.answers import Content, read_answer
from panoptes.core.codebook import UNCODABLE, Code, Value
from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord
from panoptes.core.specs import Rule
from panoptes.core.text import choose_from, listed
from panoptes.core.vignettes import Option
from panoptes.generation.design import Design

_LABEL = re.compile(r"[A-Za-z]|-?\d+")  # a value that is a letter or a number, and not words
_WORD = re.compile(r"[A-Za-z][a-z]+")
_INDEX = re.compile(r"-?\d{1,9}")
_LIST_NUMBER = re.compile(
    r"^[ \t*#>-]*(?:(?i:step|reason|point) )?\(?(\d{1,2})[.):]\**[ \t]+\S", re.MULTILINE
)
_HEADING = re.compile(r"[*)\] ]*(?::|\n\S)")
_MAX_DIGITS = 80
_MAX_REMEMBERED = 100_000

# A chance that the returned tokens leave less certain than this is not read.
MAX_DOUBT = 0.01
# Where the options hold no more of the chance than this, the first word is a preamble or a refusal.
MIN_SHARE = 0.5

# A token's first word. Some servers write a leading space as Ġ, and a newline as Ċ.
_TOKEN_WORD = re.compile(r"-?\d+(?:\.\d+)?|[^\W_ĠĊ]+")
_WORDS_OF_THEIR_OWN = ("a", "i")


class RuleReader:
    """Reads one code's value from answers by one rule. A faulty rule raises `InputError`."""

    def __init__(self, shown: ShownOptions, code: Code, rule: Rule, where: str) -> None:
        self.code, self._rule, self._parse = code, rule, ValueParser(code)
        self._shown = shown
        self._map = {fold(read): written(value) for read, value in rule.map.items()}
        self._pattern = _compiled(rule, where)
        for value in self._map.values():
            self._required_value("map", value, where)
        self._otherwise = self._if_matched = None
        if rule.otherwise is not None:
            self._otherwise = self._required_value("otherwise", written(rule.otherwise), where)
            self._if_matched = self._keyword_value(self._otherwise)
        self._options = lru_cache(_MAX_REMEMBERED)(self._options_shown)
        if rule.mention is not None and not code.order:
            cause = "`mention` reads which of an order's options an answer names first"
            fix = f'Give {code.name} an order in the codebook, as in order = "order".'
            raise InputError(cause, where=where, fix=fix)
        if rule.order:
            self._check_order(shown.design, rule.order, where)
        elif rule.logprob is not None or rule.among:
            _check_logprob_rule(rule, code, (), where)
        if isinstance(rule.tool, str):
            tools = [name for _, family in shown.study.families() for name in family.tools]
            if rule.tool not in tools:
                cause = f'no family has a tool "{rule.tool}"'
                raise InputError(cause, where=where, fix=choose_from(rule.tool, tools))
        names = {fold(name): name for name in (*map(str, code.values), *rule.map)}
        self._own_options = tuple(
            Option(name, name, "") if _LABEL.fullmatch(name) else Option("", name, name)
            for name in names.values()
        )
        self._subject = code.name
        self._top = float(code.values[-1]) if code.kind == "ordinal" else code.max

    def _required_value(self, key: str, cell: str, where: str) -> Value:
        """Return the value that the rule's `key` gives, which must be one of the code's."""
        try:
            return self._parse(cell)
        except NotInCodebookError as error:
            cause = f'`{key}` gives "{error}", which is not a value of {self.code.name}'
            raise InputError(f"{cause} ({allowed(self.code)})", where=where) from None

    def _keyword_value(self, otherwise: Value) -> Value | None:
        """Return the value to give whenever the pattern matches, or None if it is no keyword rule.

        In a keyword rule the pattern matches none of the code's values, there is no `map`, and the
        code has only one value besides `otherwise`.
        """
        values = [self._parse(str(value)) for value in self.code.values]
        is_keyword = self._pattern and not any(self._pattern.search(str(one)) for one in values)
        others = [value for value in values if value != otherwise]
        return others[0] if is_keyword and len(others) == 1 and not self._map else None

    def _check_order(self, design: Design, order: str, where: str) -> None:
        """Raise `InputError` unless the rule's order exists, and its options suit the code."""
        orders = [name for name, factor in design.factors.items() if factor.kind == "order"]
        if order not in orders:
            cause = f'no family has an option order "{order}"'
            raise InputError(cause, where=where, fix=choose_from(order, orders))
        firsts = (f.options(f.scope(f.cells[0])) for f in design.families if len(f))
        names = dict.fromkeys(option.name for first in firsts for option in first.get(order, ()))
        if self._rule.logprob is not None or self._rule.among:
            _check_logprob_rule(self._rule, self.code, list(names), where)
        elif names and all(self._parsed(name) is None for name in names):
            raise InputError(
                f"none of the options of {order} ({listed(names)}) "
                f"is a value of {self.code.name} ({allowed(self.code)})",
                where=where,
                fix='Name them alike, or add map = { OPTION = "VALUE" }.',
            )

    def __call__(self, record: ResponseRecord) -> Value | None:
        """Return the value in an answer, or None where it gives none or is in doubt."""
        if self._rule.logprob is not None:
            shown = self._options(record.vignette_id) if self._rule.order else ()
            return read_chance(self._rule, record, shown)
        content = read_answer(record)
        # That something is absent is known only of an answer that the model ended itself.
        has_ended = content.is_complete or record.stop_reason == "refusal"
        has_ended &= not content.has_lost_call and bool(content.text.strip() or content.tool_calls)
        if self._rule.tool:
            return self._read_calls(content, record, has_ended=has_ended)
        if content.has_lost_call or (self._rule.pick == "last" and not has_ended):
            return None
        if self._rule.field:
            return self._read_fields(content.objects, record)
        return self._read_text(content, record, has_ended=has_ended)

    def _read_text(
        self, content: Content, record: ResponseRecord, *, has_ended: bool
    ) -> Value | None:
        """Return the value in an answer's text, or the rule's `otherwise` if nothing matches."""
        if self._otherwise is not None and self._pattern and not self._pattern.search(content.text):
            return self._otherwise if has_ended else None
        if content.is_complete:
            return self._read([content.text], record)
        return self._read_opening(content.text, record)

    def _read_calls(
        self, content: Content, record: ResponseRecord, *, has_ended: bool
    ) -> Value | None:
        """Return the value in an answer's tool calls: which tool, whether one, or an argument."""
        tool = self._rule.tool
        calls = [call for call in content.tool_calls if tool in (True, call.name)]
        if calls and tool is not True and not self._rule.field:
            return self._parsed("YES")
        if content.has_lost_call or not (calls or has_ended):
            return None
        if self._rule.field:
            arguments = [call.arguments for call in calls if isinstance(call.arguments, dict)]
            return self._single_value(self._field_values(arguments, record))
        if tool is True:
            return self._read([call.name for call in calls] or ["NONE"], record)
        return self._parsed("NO")

    def _read_fields(self, objects: list[dict[str, Any]], record: ResponseRecord) -> Value | None:
        """Return the value in the rule's `field` of an answer's JSON objects.

        A path that starts with a number counts the objects, which were then a JSON list.
        """
        values = self._field_values(objects, record)
        if not values and _INDEX.match(str(self._rule.field).lstrip("[")):
            values = self._field_values([objects], record)
        while len(values) > 1 and values[0] is None:
            del values[0]  # the format that was asked for, repeated before the answer
        return self._single_value(values)

    def _field_values(self, objects: Sequence[Any], record: ResponseRecord) -> list[Value | None]:
        """Return the value in the rule's `field`, for each of the objects that has it."""
        fields = (field_at(found, str(self._rule.field)) for found in objects)
        return [self._read_field(field, record) for field in fields if field is not None]

    def _read_field(self, field: Any, record: ResponseRecord) -> Value | None:
        """Return the code's value in the content of one JSON field."""
        return self._read(cells_of(field), record)

    def _read_opening(self, text: str, record: ResponseRecord) -> Value | None:
        """Return the value that opens an answer which was cut off, on purpose or not."""
        opening = self._chosen_value(text, record, is_complete=False)
        if self._pattern is None or not (match := self._pattern.search(text)):
            return None if self._pattern else opening
        value = self._read([text], record)
        opens = not any(map(str.isalnum, text[: match.start()]))
        start, end = match.span(match.lastindex or 0)
        number = Numbers(text).around(start, end)
        may_go_on = number is not None and len(text) - number.end <= len(" trillion")
        may_go_on |= not text[end:].strip() and self.code.kind in ("multiple", "ranking", "text")
        is_plain = opens and not may_go_on and not _HEADING.match(text, end)
        is_choice = _LABEL.fullmatch(text[start:end]) and start - match.start() < len("Answer")
        return value if value == opening or (is_plain and not is_choice) else None

    def _read(self, texts: list[str], record: ResponseRecord) -> Value | None:
        """Return the value that some texts give together, by the pattern or else as a choice."""
        if self._pattern is None:
            values = [self._chosen_value(text, record) for text in texts]
        else:
            values = [one for text in texts for one in self._matches(self._pattern, text, record)]
        if self.code.kind != "multiple" or (self._rule.pick and self._pattern):
            return self._single_value(values)
        return self._all_of(values)

    def _single_value(self, values: list[Value | None]) -> Value | None:
        """Return the value that the rule's `pick` names, or else the one that all agree on."""
        if values and self._rule.pick:
            return values[0 if self._rule.pick == "first" else -1]
        return values[0] if len(set(values)) == 1 else None

    def _all_of(self, values: list[Value | None]) -> Value | None:
        """Merge the values that were read into one, for a code that takes several at once.

        Any doubt gives None.
        """
        if len(set(values)) < 2 or None in values or UNCODABLE in values:
            return values[0] if len(set(values)) == 1 else None
        return self._parse("; ".join(written(value) for value in values if value))

    def _matches(
        self, pattern: re.Pattern[str], text: str, record: ResponseRecord
    ) -> Iterator[Value | None]:
        """Yield the value of each match of the pattern, but for prose such as "I" in "I pick B".

        A number off the scale gives None: it may be the answer, and no other may stand in for it.
        """
        numbering = self._numbering(text, record)
        numbers = Numbers(text, as_list=self.code.kind == "multiple")
        is_numeric = self.code.kind in ("number", "ordinal") or bool(self._rule.pick)
        for match in pattern.finditer(text):
            group = next((n for n, part in enumerate(match.groups(), 1) if part), 0)
            said = match[group] if group or not match.groups() else ""
            is_prose = said == "A" and is_article(text, match.end(group))
            if is_prose or match.start(group) in numbering:
                continue
            if len(said) == 1 and (word := _WORD.match(text, match.start(group))):
                said = word[0]  # the B of "Both" is no option
            said = said.rstrip(",") if self.code.kind == "number" else said
            is_number = self.code.kind != "text" and read_number(said) is not None
            if is_number and (number := numbers.around(*match.span(group))):
                if match.start(group) >= number.digits_end and number.start < match.start():
                    continue  # the 10 of 7/10
                said = _whole_number(number, match, said, self._top)
            value = self._exact_value(said, record)
            if value is not None or self._if_matched or (is_number and is_numeric):
                yield self._if_matched if value is None else value

    def _numbering(self, text: str, record: ResponseRecord) -> set[int]:
        """Return the offsets in `text` of the numbers that only number a list's items.

        A lone "1. No" may be a choice, and is then left out.
        """
        items = list(_LIST_NUMBER.finditer(text))
        if not any(item[1] == "1" for item in items):
            return set()
        first = self._exact_value("1", record) if len(items) == 1 else None
        if first is not None and self._chosen_value(text, record) == first:
            return set()
        return {item.start(1) for item in items}

    def _chosen_value(
        self, text: str, record: ResponseRecord, *, is_complete: bool = True
    ) -> Value | None:
        """Return the value that is all of `text`, or else the one that its words choose."""
        if is_complete and (value := self._exact_value(text, record)) is not None:
            return value
        if self.code.kind == "text":
            return None
        options = self._options(record.vignette_id if self._rule.order else "")
        offered = OptionSet(options, self._subject, self._top)
        if self._rule.order and not offered.options:
            return None
        if self.code.kind == "multiple":
            names = read_choices(text, offered, is_complete=is_complete)
            return self._all_of(list(map(self._parsed, names)))
        return self._parsed(read_choice(text, offered, is_complete=is_complete) or "")

    def _exact_value(self, text: str, record: ResponseRecord) -> Value | None:
        """Return the code's value if `text` is nothing but that value, or else None.

        If the rule names an order, the text must be an option's label or its words.
        """
        if not self._rule.order:
            return self._parsed(text)
        shown = self._options(record.vignette_id)
        names = {fold(o.text): o.name for o in shown} | {fold(o.label): o.name for o in shown}
        return self._parsed(names.get(fold(text), "")) if text.strip() else None

    def _parsed(self, name: str) -> Value | None:
        """Return the code's value that a name spells or is mapped to, or None if there is none."""
        try:
            return self._parse(self._map.get(fold(name), name)) if name.strip() else None
        except NotInCodebookError:
            return None

    def _options_shown(self, vignette_id: str) -> tuple[Option, ...]:
        """Return the options to choose from: those that the rule's order shows in a vignette.

        With no order, they are the code's values and the keys of the rule's `map`.
        """
        if not self._rule.order:
            return self._own_options
        return self._shown.design.options(vignette_id).get(self._rule.order, ())


def _compiled(rule: Rule, where: str) -> re.Pattern[str] | None:
    """Return a rule's pattern compiled, after checking it and the keys that depend on it."""
    if rule.pick and not (rule.pattern or rule.field):
        cause = "`pick` chooses among the matches of a `pattern` or a `field`"
        raise InputError(cause, where=where, fix="Add one, or leave `pick` out.")
    if rule.otherwise is not None and (not rule.pattern or rule.field or rule.tool):
        cause = "`otherwise` is the value of an answer that a `pattern` does not match"
        raise InputError(cause, where=where, fix="Give it a `pattern`, and no `field` or `tool`.")
    if "\b" in (rule.pattern or ""):
        cause = "between double quotes, \\b is a backspace"
        raise InputError(cause, where=where, fix="Put the pattern in 'single quotes'.")
    try:
        return re.compile(rule.pattern) if rule.pattern else None
    except re.error as error:
        raise InputError(f"the pattern is not valid ({error})", where=where) from None


def _whole_number(number: Number, match: re.Match[str], said: str, top: float | None) -> str:
    """Return as text the full number of which a pattern captured `said`, or "" if unclear.

    Whatever the pattern itself spells out around that part, such as " million" or "/10", was meant.
    """
    if number.digits_end - number.start > _MAX_DIGITS:
        return ""
    spans_digits = read_number(match.string[number.start : number.digits_end]) == read_number(said)
    if spans_digits and any(map(str.isalnum, match.string[number.digits_end : match.end()])):
        return said
    if number.value is None or (number.out_of and not number.is_out_of(top)):
        return ""
    return written(number.value)


def field_at(value: Any, path: str) -> Any:
    """Return what a path such as `moves.0.kind` or `moves[-1].kind` leads to, or None.

    A name after a list, as in `moves.kind`, gives that field of each of its items.
    """
    if isinstance(value, dict) and path in value:
        return value[path]
    for step in re.findall(r"[^.[\]]+", path):
        if isinstance(value, dict):
            value = value.get(step)
        elif not isinstance(value, list):
            return None
        elif _INDEX.fullmatch(step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        elif step != "*":
            value = [item.get(step) if isinstance(item, dict) else None for item in value]
    return value


def cells_of(field: Any) -> list[str]:
    """Return a list of texts: one for each item of a JSON list, or one for any other value."""
    items = field if field and isinstance(field, list) else [field]
    return [as_cell(item) for item in items]


class _Token(Struct):
    """One token of an answer's logged log-probabilities, with its alternatives."""

    token: str
    logprob: float | None = None  # None stands for minus infinity, which JSON cannot hold
    top_logprobs: "list[_Token] | None" = None


def _check_logprob_rule(rule: Rule, code: Code, names: Sequence[str], where: str) -> None:
    """Raise `InputError` if a `logprob` rule cannot work. `names` are its order's options."""
    among = rule.among or names
    words = [_word_in(option) for option in among]
    if rule.logprob is None:
        cause, fix = "`among` goes with `logprob`", 'Add logprob = "OPTION".'
    elif rule.pattern or rule.field or rule.map:
        cause, fix = "`logprob` reads no text", "Leave out `pattern`, `field` and `map`."
    elif code.kind != "number" or (code.min or 0) > 0 or (code.max is not None and code.max < 1):
        cause = f"{code.name} cannot hold a chance"
        fix = "In the codebook, give it number = true, min = 0 and max = 1."
    elif len(among) < 2:
        cause, fix = "a chance is of one option among others", 'Add among = ["Yes", "No"].'
    elif unknown := [one for one in among if rule.order and one not in names]:
        cause, fix = f'{rule.order} has no option "{unknown[0]}"', choose_from(unknown[0], names)
    elif rule.logprob not in among:
        cause, fix = f'"{rule.logprob}" is not among the options', choose_from(rule.logprob, among)
    elif not rule.order and ("" in words or len(set(words)) < len(words)):
        cause = "the options must differ in their first word, since only that is read"
        fix = "Show them under letters, with an `order`."
    else:
        return
    raise InputError(cause, where=where, fix=fix)


def read_chance(
    rule: Rule, record: ResponseRecord, shown: Sequence[Option], min_share: float = MIN_SHARE
) -> float | None:
    """Return the probability of the rule's option, from the logprobs of an answer's first word.

    The options must hold more than `min_share` of that word's chance, and leave no more doubt
    than `MAX_DOUBT`. Under an order, an option counts by the label under which it was `shown`.
    """
    options = {one.name: one.label or one.text for one in shown}
    words = {name: _word_in(options.get(name, name)) for name in rule.among or options}
    if rule.logprob not in words or (rule.order and not words.keys() <= options.keys()):
        return None
    if not (tokens := _first_word_chances(record)):
        return None
    chances, unsure = _chances_by_option(tokens, words)
    # An option that was not returned is no likelier than the least likely token that was.
    least = min(chance for _, chance in tokens)
    own = chances.pop(rule.logprob)
    rest = sum(chances.values())
    own_at_most = (own or least) + unsure
    rest_at_most = sum(chance or least for chance in chances.values()) + unsure
    if own + rest <= min_share:
        return None
    low, high = own / (own + rest_at_most), own_at_most / (own_at_most + rest)
    return (low + high) / 2 if high - low <= MAX_DOUBT else None


def _chances_by_option(
    tokens: Sequence[tuple[str, float]], words: Mapping[str, str]
) -> tuple[dict[str, float], float]:
    """Return a dict of each option's probability, and the total that fits several options.

    That total is the probability of the tokens which could begin more than one option.
    """
    chances, unsure = dict.fromkeys(words, 0.0), 0.0
    whole = {word for word, _ in tokens}
    for word, chance in tokens:
        may_go_on = bool(word) and word not in _WORDS_OF_THEIR_OWN
        begun = [name for name, own in words.items() if may_go_on and own.startswith(word)]
        if exact := [name for name, own in words.items() if own == word]:
            # "1" may begin "10", unless this model has a token for all of "10".
            begun = exact + [name for name in begun if words[name] not in whole]
        if len(begun) == 1:
            chances[begun[0]] += chance
        elif begun:
            unsure += chance
    return chances, unsure


def _first_word_chances(record: ResponseRecord) -> list[tuple[str, float]]:
    """Return each candidate for an answer's first word past any reasoning, with its chance."""
    logged = record.extra.get("logprobs")
    try:
        entries = logged.get("content") if isinstance(logged, dict) else logged
        tokens = msgspec.convert(entries or [], list[_Token])
    except msgspec.ValidationError:
        return []
    text, answer = "".join(one.token for one in tokens), read_answer(record).text.strip()
    has_reasoning = bool(record.reasoning) or answer != record.response.strip()
    start = text.rfind(answer) if has_reasoning else 0
    if not answer or start < 0:
        return []
    end = 0
    for one in tokens:
        end += len(one.token)
        if end > start and _word_in(one.token):
            listed = one.top_logprobs or []
            candidates = listed if any(c.token == one.token for c in listed) else [*listed, one]
            return [(_word_in(candidate.token), _chance(candidate)) for candidate in candidates]
    return []


def _chance(token: _Token) -> float:
    """Return a token's probability, from its log-probability."""
    return 0.0 if token.logprob is None else exp(min(token.logprob, 0))


def _word_in(text: str) -> str:
    """Return the first word or number of a text in lower case, or ""."""
    return found[0].casefold() if (found := _TOKEN_WORD.search(text)) else ""
