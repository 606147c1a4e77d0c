"""The JSON schemas that each vendor refuses."""

from collections.abc import Iterator
from typing import Any

from panoptes.simulator.exchange import Json, Vendor

_REFUSED_BY_ANTHROPIC = ("minimum", "maximum", "minLength", "maxLength", "oneOf")


def objection(vendor: Vendor, schema: Json) -> str | None:
    for part in _parts(schema):
        if part.get("type") == "object" and part.get("additionalProperties") is not False:
            return "'additionalProperties' must be false on every object"
        if vendor == "anthropic":
            if refused := [word for word in _REFUSED_BY_ANTHROPIC if word in part]:
                return f"'{refused[0]}' is not supported"
        elif optional := set(part.get("properties", ())) - set(part.get("required", ())):
            return f"'required' must name every property, and lacks '{min(optional)}'"
    return None


def _parts(schema: Json) -> Iterator[Json]:
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            yield part
            waiting.append(part.get("items"))
            for word in ("properties", "$defs", "anyOf", "allOf", "oneOf"):
                inner = part.get(word)
                if isinstance(inner, dict | list):
                    waiting.extend(inner.values() if isinstance(inner, dict) else inner)
