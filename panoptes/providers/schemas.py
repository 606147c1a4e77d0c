"""A JSON schema in the form that each vendor accepts."""

from functools import lru_cache
from typing import Any

import msgspec

from panoptes.core.calls import Request, Schema
from panoptes.providers.errors import NO_SCHEMA, CallError

_NAMED_CHILDREN = ("properties", "$defs", "definitions")
_LISTED_CHILDREN = ("anyOf", "prefixItems")
_NEVER_STRICT = frozenset({"oneOf", "allOf", "not", "if", "patternProperties", "uniqueItems"})


def for_anthropic(schema: Schema) -> Schema:
    """Bounds, which Anthropic refuses, move into descriptions."""
    return _for_anthropic(msgspec.json.encode(schema))


def for_openai(schema: Schema) -> Schema:
    """The schema with its name, in strict mode if it can be enforced as it was written."""
    return _for_openai(msgspec.json.encode(schema))


def beside(request: Request, option: str, form: Schema) -> Schema:
    """The table `option` with `form` as its format, and whatever else the spec put in it."""
    given = request.model.options.get(option, {})
    if not isinstance(given, dict) or "format" in given:
        raise clash(option)
    return {**given, "format": form}


def check_unions(schema: Schema, allowed: int | None) -> None:
    if allowed is not None and (found := _unions(schema)) > allowed:
        cause = f"the schema has {found} fields of several types, and the provider allows {allowed}"
        raise CallError("stop_model", "refused_option", cause, fix=NO_SCHEMA)


def _unions(node: object) -> int:
    if isinstance(node, dict):
        is_union = any(isinstance(node.get(key), list) for key in ("anyOf", "type"))
        return is_union + _unions(list(node.values()))
    return sum(map(_unions, node)) if isinstance(node, list) else 0


def clash(option: str) -> CallError:
    return CallError(
        "stop_model",
        "refused_option",
        f"the option `{option}` and the answer's schema both set the format",
        fix="Remove one of them.",
    )


@lru_cache(maxsize=256)
def _for_anthropic(encoded: bytes) -> Schema:
    from anthropic import transform_schema

    schema: Schema = msgspec.json.decode(encoded)
    try:
        return transform_schema(schema)
    except (ValueError, TypeError, AttributeError, AssertionError):
        return schema  # the server says what is wrong with it, or takes it


@lru_cache(maxsize=256)
def _for_openai(encoded: bytes) -> Schema:
    schema = msgspec.json.decode(encoded)
    strict = _close(schema) and schema.get("type") == "object"
    return {
        "name": "answer",
        "schema": schema if strict else msgspec.json.decode(encoded),
        "strict": strict,
    }


def _close(node: Any) -> bool:
    """Forbid unnamed properties throughout, and say whether that meets strict mode's rules."""
    if not isinstance(node, dict) or not _NEVER_STRICT.isdisjoint(node):
        return False
    if "properties" in node or node.get("type") == "object":
        names = set(node.get("properties", ()))
        is_open = node.setdefault("additionalProperties", not names) is not False
        if is_open or names != set(node.get("required", ())):
            return False
    children = [node["items"]] if "items" in node else []
    children += [child for key in _NAMED_CHILDREN for child in node.get(key, {}).values()]
    children += [child for key in _LISTED_CHILDREN for child in node.get(key, ())]
    return all(map(_close, children))
