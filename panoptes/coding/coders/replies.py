"""Finding the JSON in a model's text."""

from typing import Any

import msgspec

from panoptes.coding.values import NOTHING


def json_object(text: str) -> dict[str, Any] | None:
    """The one object in `text`, with or without a Markdown fence, prose or thinking around it."""
    for part in (text, text.rpartition("</think>")[2]):
        try:
            return msgspec.json.decode(part[part.find("{") : part.rfind("}") + 1], type=dict)
        except (msgspec.DecodeError, RecursionError):
            continue
    return None


def as_cell(value: object) -> str:
    """A JSON value as a coder would have typed it."""
    if isinstance(value, list) and not any(isinstance(item, list) for item in value):
        return "; ".join(map(as_cell, value)) or NOTHING
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
