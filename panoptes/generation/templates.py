"""A family's texts and schemas, and the values that its templates are given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

import msgspec
from jinja2 import StrictUndefined, nodes

from panoptes.core.answers import json_objects, read_answer, text_in_0_2
from panoptes.core.calls import Level, Schema
from panoptes.core.codebook import Value
from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord
from panoptes.core.specs import Text
from panoptes.core.text import choose_from
from panoptes.core.vignettes import Option
from panoptes.study.files import MB, named_file, read_text
from panoptes.study.tables import column_key
from panoptes.study.templates import (
    MAX_BYTES,
    TEXT_FILES,
    Fields,
    Template,
    require_text_file,
    study_folder,
)
from panoptes.study.toml import place

FIELDS = ("text", "json", "codes", "tool_calls", "stop_reason", "speaker", "round")

# Takes an answer, the number of its follow-up, and whether to read it as release 0.2 did.
ReadCodes = Callable[[ResponseRecord, int, bool], dict[str, Value]]


class UnreadableError(InputError):
    """Raised when a template needs what an answer lacks, which ends its conversation."""


class Missing(StrictUndefined):
    """A template's value that raises `error` when used. `is defined` can test for it."""

    __slots__ = ()

    def __init__(self, error: InputError) -> None:
        super().__init__(hint=str(error), exc=lambda _: error)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return str(self)


class TemplateAnswer(Fields):
    """An earlier answer as a template sees it: its text, JSON, codes and tool calls.

    `whose` names it in errors. It is "an answer", or says which script gave it.
    """

    def __init__(
        self,
        record: ResponseRecord,
        round_: int,
        codes: Callable[[], dict[str, Value]],
        whose: str,
        *,
        as_0_2: bool = False,
    ) -> None:
        self.level = self._whose = whose
        self._record, self._read, self._as_0_2 = record, codes, as_0_2
        self._content = read_answer(record)
        self.text = text_in_0_2(record) if as_0_2 else self._content.text
        self.fields = {
            "text": self.text,
            "tool_calls": [{"name": c.name, "arguments": c.arguments} for c in record.tool_calls],
            "stop_reason": record.stop_reason,
            "speaker": record.speaker or "",
            "round": round_,
        }

    def field(self, name: str) -> Any | None:
        """Return one of the answer's `FIELDS`, or `None` for any other name."""
        if name == "json":
            return self._json
        return self._codes if name == "codes" else self.fields.get(name)

    @cached_property
    def _json(self) -> Any:
        """The answer's last JSON object, since a model may repeat the format first."""
        if self._as_0_2:
            objects = [found.fields for found in json_objects(self.text)]
        else:
            found = [] if self._content.has_lost_call else self._content.objects
            objects = [_as_in_schema(one, self._record.schema) for one in found[-1:]]
        return objects[-1] if objects else Missing(UnreadableError(f"{self._whose} had no JSON"))

    @cached_property
    def _codes(self) -> "_Codes":
        """The codes that the rules read in the answer."""
        return _Codes(self._read(), self._whose)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)

    def __eq__(self, other: object) -> bool:
        return self.text == (other.text if isinstance(other, TemplateAnswer) else other)

    def __hash__(self) -> int:
        return hash(self.text)

    def __contains__(self, words: str) -> bool:
        return words in self.text


class _Codes(Fields):
    """An answer's codes as a template sees them. Using one that was not read is an error."""

    def __init__(self, codes: dict[str, Value], whose: str) -> None:
        self.fields, self.level = codes, whose

    def field(self, name: str) -> Any:
        """Return a code's value, or a `Missing` if no rule could read it."""
        if name in self.fields:
            return self.fields[name]
        return Missing(UnreadableError(f'no rule could read "{name}" in {self.level}'))

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def __repr__(self) -> str:
        return repr(self.fields)


def _as_in_schema(value: Any, schema: Any) -> Any:
    """Return JSON with an enum's values in the schema's own capitals, which APIs may change."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict):
        known = schema.get("properties", {})
        return {key: _as_in_schema(one, known.get(key)) for key, one in value.items()}
    if isinstance(value, list):
        return [_as_in_schema(one, schema.get("items")) for one in value]
    if not isinstance(value, str) or value in (listed := schema.get("enum", ())):
        return value
    return next((one for one in listed if str(one).casefold() == value.casefold()), value)


def load_template(text: Text, path: Path, *keys: str | int) -> Template:
    """Return the template that the family at `path` gives under `keys`, inline or as a file."""
    where = place(path, *keys)
    if isinstance(text, str):
        if text.endswith(TEXT_FILES) and len(text.split()) == 1 and "://" not in text:
            cause = f'this would send the words "{text}" as the text'
            raise InputError(cause, where=where, fix=f'Write {{ file = "{text}" }}.')
        return Template(text, where, study_folder(path) if "{%" in text else None)
    file = named_file(path.parent, text.file)
    require_text_file(file, text.file, where)
    return Template(read_text(file, MAX_BYTES), file, study_folder(path))


def load_schema(schema: str | Schema | None, path: Path, *keys: str | int) -> Schema | None:
    """Return a JSON schema, given inline or as a file, and refuse one that the APIs would."""
    where: object = place(path, *keys)
    if isinstance(schema, str):
        inline = schema.lstrip().startswith("{")
        where = where if inline else named_file(path.parent, schema)
        text = schema if inline else read_text(named_file(path.parent, schema), MB)
        try:
            schema = msgspec.json.decode(text, type=Schema)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"this is not a JSON object ({error})", where=where) from None
    if schema is None:
        return None
    if schema.get("type") != "object":
        fix = 'Give it type = "object", and put the answer under `properties`.'
        raise InputError("the APIs take only a schema of an object", where=where, fix=fix)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise InputError("`properties` must be a table, and `required` a list", where=where)
    for name in required:
        if str(name) not in properties:
            cause = f'"{name}" is required, and is not among the properties'
            raise InputError(cause, where=where, fix="Check its spelling.")
    return schema


def check_template(template: Template, fields: Mapping[str, Sequence[str]]) -> None:
    """Refuse a template that reads an unknown name, or an unknown column or field of one."""
    template.check_names(fields)
    methods = {id(call.node) for call in template.tree.find_all(nodes.Call)}
    for node in template.tree.find_all((nodes.Getattr, nodes.Getitem)):
        assert isinstance(node, nodes.Getattr | nodes.Getitem)
        name = outer_name(node.node, template)
        field = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
        if name and isinstance(field, str) and id(node) not in methods:
            known = fields.get(name, ())
            if known and field not in known and column_key(field) not in known:
                raise InputError(
                    f'"{name}" has no "{field}"',
                    where=template.at(node.lineno),
                    fix=choose_from(field, known),
                )


def outer_name(node: nodes.Node, template: Template) -> str:
    """Return the name of the variable that `node` reads, if it is passed into the template.

    The result is "" for any other node, and for a variable that the template sets itself.
    """
    name = node.name if isinstance(node, nodes.Name) else ""
    return name if name in template.names and name not in template.assigned else ""


class Worded(Fields, str):
    """A level that prints as its wording and compares as its `level`.

    So `{% if tone == "calm" %}{{ tone }}{% endif %}` prints the calm wording.
    """

    __slots__ = ("fields", "level")

    def __new__(cls, text: str, level: Level, fields: Mapping[str, Any]) -> Self:
        self = super().__new__(cls, text)
        self.level, self.fields = level, fields
        return self

    def __eq__(self, other: object) -> bool:
        return self.level == (other.level if isinstance(other, Worded) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.level)

    def __bool__(self) -> bool:
        return self.level if isinstance(self.level, bool) else len(self) > 0

    def field(self, name: str) -> Any | None:
        """Return a field of the wording, or a table's column by its header in any capitals."""
        return self.fields[name] if name in self.fields else self.fields.get(column_key(name))


class FormattedNumber(str):
    """A workbook's number, which prints as it is shown and computes as it is stored."""

    __slots__ = ("stored",)
    stored: str

    def __new__(cls, shown: str, stored: str) -> Self:
        self = super().__new__(cls, shown)
        self.stored = stored
        return self

    def __float__(self) -> float:
        return float(self.stored)

    def __eq__(self, other: object) -> bool:
        return other == self.stored or super().__eq__(other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.stored)


class Ordered(Fields):
    """Options in one order. Prints a line for each, and gives one as `order.A` or `order[0]`.

    Where an item has fewer options than there are `labels`, the last labels give empty text.
    `drawn` has what each drawn option's levels give, as in `order.A.job`.
    """

    def __init__(
        self,
        level: str,
        options: tuple[Option, ...],
        labels: Sequence[str],
        drawn: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.level, self.options = level, options
        unused = (Option(label, "", "") for label in labels[len(options) :])
        self.fields = {
            one.label: Worded(one.text, one.name, {"label": one.label, "name": one.name, **own})
            for one, own in zip((*options, *unused), chain(drawn, repeat({})), strict=False)
        }
        self._shown: list[Worded] = list(self.fields.values())[: len(options)]

    def __str__(self) -> str:
        return "\n".join(f"{option.label}. {option.text}" for option in self.options)

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        return self.level == other

    def __hash__(self) -> int:
        return hash(self.level)

    def __getitem__(self, index: int) -> Worded:
        is_unused = isinstance(index, int) and index >= len(self)
        return (list(self.fields.values()) if is_unused else self._shown)[index]

    def __iter__(self) -> Iterator[Worded]:
        return iter(self._shown)

    def __len__(self) -> int:
        return len(self._shown)


class CommaList(tuple[str, ...]):
    """A list that prints as `MONITOR, MANEUVER`."""

    def __str__(self) -> str:
        return ", ".join(self)
