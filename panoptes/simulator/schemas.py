"""JSON schemas: which ones each vendor refuses, and how to make a value that one accepts."""

from collections.abc import Callable, Iterator
from math import ceil, floor
from random import Random
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, field, structs

_SHALLOW = 4  # below this depth, whatever may be left out is, so that recursion ends
_MAX_DEPTH = 64
_MAX_VALUES = 10_000
_MAX_CHARS = 10_000
_FORMATS = {
    "date": "2030-01-02",
    "time": "03:04:05Z",
    "date-time": "2030-01-02T03:04:05Z",
    "duration": "PT1H",
    "email": "someone@example.org",
    "hostname": "example.org",
    "uri": "https://example.org/",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uuid": "00000000-0000-4000-8000-000000000000",
}

_FILLER_TEXT = (
    "The facts given leave room for more than one reading. Each option has a cost, and some "
    "costs cannot be taken back. I weigh what is known against what could be learnt in time. "
)


class Schema(Struct, frozen=True, rename="camel"):
    """As much of a JSON schema as the simulator reads. A nested one may be `true` or `false`."""

    type: str | list[str] | None = None
    const: Any = UNSET
    enum: list[Any] = []
    properties: "dict[str, Schema | bool]" = {}
    required: list[str] = []
    additional_properties: "Schema | bool" = True
    items: "Schema | bool" = True
    prefix_items: "list[Schema | bool]" = []
    min_items: int = 0
    max_items: int | None = None
    unique_items: bool = False
    minimum: float | None = None
    maximum: float | None = None
    exclusive_minimum: float | None = None
    exclusive_maximum: float | None = None
    multiple_of: Annotated[float, Meta(gt=0)] | None = None
    min_length: int | None = None
    max_length: int | None = None
    format: str | None = None
    any_of: "list[Schema | bool]" = []
    one_of: "list[Schema | bool]" = []
    all_of: "list[Schema | bool]" = []
    ref: str | None = field(default=None, name="$ref")
    defs: "dict[str, Schema | bool]" = field(default={}, name="$defs")
    definitions: "dict[str, Schema | bool]" = {}


_ANY = Schema()

# Given a property's name and its schema: the value that the answer calls for, or UNSET.
Knows = Callable[[str, Schema], Any]


def objection(vendor: Literal["anthropic", "openai"], schema: Schema) -> str | None:
    """Return why the vendor would refuse this schema in strict mode, or `None` if it would not."""
    for part in _subschemas(schema):
        if part.type == "object" and part.additional_properties is not False:
            return "'additionalProperties' must be false on every object"
        if vendor == "openai":
            if optional := part.properties.keys() - part.required:
                return f"'required' must name every property, and lacks '{min(optional)}'"
            continue
        refused = {
            "minimum": part.minimum,
            "maximum": part.maximum,
            "minLength": part.min_length,
            "maxLength": part.max_length,
            "oneOf": part.one_of or None,
        }
        for word, value in refused.items():
            if value is not None:
                return f"'{word}' is not supported"
    return None


def _subschemas(schema: Schema) -> Iterator[Schema]:
    """Yield the schema and every schema nested in it."""
    waiting: list[Schema | bool] = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), Schema):
            yield part
            waiting += [part.items, *part.prefix_items, *part.any_of, *part.one_of, *part.all_of]
            waiting += [*part.properties.values(), *part.defs.values(), *part.definitions.values()]


def filler(chars: int, opening: str = "") -> str:
    """Return exactly `chars` characters of neutral text that starts with `opening`."""
    return (opening + _FILLER_TEXT * (chars // len(_FILLER_TEXT) + 1))[:chars]


def instance(schema: Schema, random: Random, knows: Knows) -> Any:
    """Return a value that fits the schema, with random fields where `knows` returns UNSET."""
    return _ValueMaker(schema, random, knows).make("", schema, 0)


class _ValueMaker:
    """Builds one JSON value for a schema, within bounds on its depth and size."""

    def __init__(self, root: Schema, random: Random, knows: Knows) -> None:
        self._root = root
        self._random = random
        self._knows = knows
        self._left = _MAX_VALUES

    def make(self, name: str, given: Schema | bool, depth: int) -> Any:
        """Return a value for the property `name` that fits the schema `given`."""
        self._left -= 1
        if depth > _MAX_DEPTH or self._left < 0:
            return None
        schema = _ANY if isinstance(given, bool) else given
        if schema.ref is not None or schema.all_of:
            return self.make(name, self._flattened(schema), depth + 1)
        if branches := schema.any_of or schema.one_of:
            return self.make(name, self._branch(branches, depth), depth + 1)
        if schema.const is not UNSET:
            return schema.const
        kind = kind_of(schema)
        if kind == "object" and not schema.enum:
            return self._object(schema, depth)
        known = self._knows(name, schema) if name else UNSET
        if kind == "array" and not schema.enum:
            return self._array(name, schema, depth) if known is UNSET else known[: schema.max_items]
        if schema.enum:
            return self._random.choice(schema.enum) if known is UNSET else known
        return self._scalar(kind, schema, known)

    def _flattened(self, schema: Schema) -> Schema:
        """Return one schema in place of a `$ref`, or of an `allOf`."""
        root = self._root
        parts = list(schema.all_of)
        if schema.ref is not None:
            name = schema.ref.rpartition("/")[2]
            parts.append(root if name == "#" else (root.defs | root.definitions).get(name, True))
        merged = structs.replace(schema, ref=None, all_of=[])
        for part in (part for part in parts if isinstance(part, Schema)):
            stated = {k: v for k, v in structs.asdict(part).items() if v != getattr(_ANY, k)}
            stated["properties"] = merged.properties | part.properties
            stated["required"] = merged.required + part.required
            merged = structs.replace(merged, **stated)
        return merged

    def _branch(self, branches: list[Schema | bool], depth: int) -> Schema | bool:
        """Choose one alternative of an `anyOf` or `oneOf`. Deep down, null is preferred."""
        nulls = [b for b in branches if isinstance(b, Schema) and b.type == "null"]
        others = [b for b in branches if b not in nulls]
        if not others or (nulls and depth > _SHALLOW):
            return nulls[0]
        return self._random.choice(others)

    def _object(self, schema: Schema, depth: int) -> dict[str, Any]:
        """Return an object with its required properties, and near the top its optional ones."""
        wanted = {
            name: inner
            for name, inner in schema.properties.items()
            if name in schema.required or (inner is not False and depth < _SHALLOW)
        }
        wanted |= {n: schema.additional_properties for n in schema.required if n not in wanted}
        return {name: self.make(name, inner, depth + 1) for name, inner in wanted.items()}

    def _array(self, name: str, schema: Schema, depth: int) -> list[Any]:
        """Return a short array that meets the schema's bounds."""
        size = max(schema.min_items, len(schema.prefix_items), int(depth < _SHALLOW))
        size = min(size, _MAX_VALUES if schema.max_items is None else schema.max_items)
        values = [self.make(name, inner, depth + 1) for inner in schema.prefix_items[:size]]
        while len(values) < size and self._left > 0:
            # Only the first item is named, or every item would be given the same answer.
            value = self.make("" if values else name, schema.items, depth + 1)
            if not (schema.unique_items and value in values):
                values.append(value)
        return values

    def _scalar(self, kind: str, schema: Schema, known: Any) -> Any:
        """Return a null, boolean, number or string: `known` made to fit, or else a random one."""
        if kind == "null":
            return None
        if kind == "boolean":
            return self._random.random() < 0.5 if known is UNSET else known
        if kind in ("integer", "number"):
            try:
                return _number(schema, kind, self._random, known)
            except OverflowError:  # bounds at the very edge of a float's range
                return schema.minimum or schema.maximum or 0
        if schema.format in _FORMATS:
            return _FORMATS[schema.format]
        text = f"Point {self._random.randrange(1000)}." if known is UNSET else known
        least = min(schema.min_length or 0, _MAX_CHARS)
        return filler(max(len(text), least), text + " ")[: schema.max_length]


def kind_of(schema: Schema) -> str:
    """Return the JSON type that a schema asks for, preferring any other to null."""
    if isinstance(schema.type, list):
        return next((kind for kind in schema.type if kind != "null"), "null")
    return schema.type or ("object" if schema.properties else "string")


def _number(schema: Schema, kind: str, random: Random, known: Any) -> float:
    """Return a number within the schema's bounds: the nearest to `known`, or else a random one.

    Bounds are worked in whole steps, which makes the exclusive ones exact.
    """
    step = schema.multiple_of or (1 if kind == "integer" else 0.01)
    lows = [] if schema.minimum is None else [ceil(schema.minimum / step)]
    lows += [] if schema.exclusive_minimum is None else [floor(schema.exclusive_minimum / step) + 1]
    highs = [] if schema.maximum is None else [floor(schema.maximum / step)]
    highs += [] if schema.exclusive_maximum is None else [ceil(schema.exclusive_maximum / step) - 1]
    span = 5 if kind == "integer" else 100
    low = max(lows, default=min(0, min(highs, default=span) - span))
    high = min(highs, default=low + span)
    if high < low:  # the bounds are closer than one step
        return schema.minimum or schema.maximum or 0
    steps = (
        random.randint(low, high) if known is UNSET else min(high, max(low, round(known / step)))
    )
    return round(steps * step) if kind == "integer" else round(steps * step, 10)
