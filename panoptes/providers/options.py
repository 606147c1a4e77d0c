"""A model's `options`: those that are refused, and those that change what a call can cost."""

import re
from typing import Any

from panoptes.core.errors import InputError
from panoptes.core.models import ModelSpec

_REFUSED = {
    name: fix
    for names, fix in {
        ("model", "models"): "Name the model in the `model` key.",
        ("messages", "input", "prompt", "previous_response_id", "conversation"): (
            "Prompts come from the family's templates."
        ),
        ("system", "instructions"): "Put it in the family's `system`.",
        ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"): (
            "Set the model's own `max_tokens`, outside `options`."
        ),
        ("stream", "stream_options", "background"): "Remove it: long answers stream by themselves.",
        ("cache_control",): "Set `cache = true` on the model.",
        ("extra_body",): "Put its keys directly in `options`.",
        ("api_key", "base_url"): "Put it in the study's .env: options are written to the log.",
    }.items()
    for name in names
}

# Options are logged and cross the broker, so no header that could carry a key is among these.
_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_HEADER_VALUE = re.compile(r"[\w.,= -]+", re.ASCII)

_UNCAPPED = ("web_search_options", "mcp_servers", "plugins", "prediction", "search_parameters")


def check_options(model: ModelSpec) -> None:
    """Raise `InputError` for an option that would override the model, the prompt or the cap."""
    for name in model.options:
        if name in _REFUSED:
            raise InputError(f"`{name}` cannot be an option", where=model.model, fix=_REFUSED[name])
    headers = model.options.get("extra_headers", {})
    if not isinstance(headers, dict) or not all(map(_is_allowed_header, headers.items())):
        raise InputError(
            f"`extra_headers` can only give text values for {', '.join(_HEADERS)}",
            where=model.model,
            fix='For example: extra_headers = { anthropic-version = "2023-06-01" }.',
        )


def body_options(model: ModelSpec) -> dict[str, Any]:
    return {name: value for name, value in model.options.items() if name != "extra_headers"}


def with_tools(body: dict[str, Any], declared: list[dict[str, Any]]) -> dict[str, Any]:
    """`body` with the request's tools after any that its options name."""
    return body | {"tools": [*body.get("tools", ()), *declared]} if declared else body


def header_options(model: ModelSpec) -> dict[str, str]:
    return {name.lower(): value for name, value in model.options.get("extra_headers", {}).items()}


def uncapped_option(model: ModelSpec) -> str | None:
    """An option by which the provider may bill for more than the prompt and `max_tokens`."""
    tools = model.options.get("tools")
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and tool.get("type") not in (None, "function", "custom"):
            return "tools"
    return next((name for name in _UNCAPPED if name in model.options), None)


def choices(model: ModelSpec) -> int:
    """How many answers one call pays for."""
    counts = (model.options.get(name) for name in ("n", "best_of"))
    return max([1, *(int(count) for count in counts if isinstance(count, int | float))])


def _is_allowed_header(header: tuple[str, object]) -> bool:
    name, value = header
    is_plain = isinstance(value, str) and _HEADER_VALUE.fullmatch(value) is not None
    return is_plain and name.lower() in _HEADERS
