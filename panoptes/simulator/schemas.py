"""JSON schemas: as much of one as the simulator reads, and those that each vendor refuses."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, field


class Schema(Struct, frozen=True, rename="camel"):
    """`true` and `false` are schemas too, wherever one is nested."""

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


def objection(vendor: Literal["anthropic", "openai"], schema: Schema) -> str | None:
    for part in _parts(schema):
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


def _parts(schema: Schema) -> Iterator[Schema]:
    waiting: list[Schema | bool] = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), Schema):
            yield part
            waiting += [part.items, *part.prefix_items, *part.any_of, *part.one_of, *part.all_of]
            waiting += [*part.properties.values(), *part.defs.values(), *part.definitions.values()]
