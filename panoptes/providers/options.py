"""A model's `options`: those that are refused, and those that change what a call can cost."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError
from panoptes.providers.vendors import claude_version, gpt_version, vendor_of

_REFUSED = {
    name: fix
    for names, fix in {
        ("model", "models"): "Name the model in the `model` key.",
        ("messages", "input", "prompt", "previous_response_id", "conversation", "thread"): (
            "Prompts come from the family's templates."
        ),
        ("system", "instructions"): "Put it in the family's `system`.",
        ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"): (
            "Set the model's own `max_tokens`, outside `options`."
        ),
        ("stream", "stream_options", "background"): "Remove it: long answers stream by themselves.",
        ("cache_control",): "Remove it: prompts are cached wherever that saves money.",
        ("extra_body",): "Put its keys directly in `options`.",
        ("api_key", "base_url"): "Put it in the study's .env: options are written to the log.",
    }.items()
    for name in names
}

# Options are logged and cross the broker, so no header that could carry a key is among these.
HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_HEADER_VALUE = re.compile(r"[\w.,= -]+", re.ASCII)

_CLAUDE_SAMPLING = ("temperature", "top_p", "top_k")
_GPT_SAMPLING = ("temperature", "top_p", "logprobs", "top_logprobs")

# These bring in searches, other models or further passes, at prices that the request does not fix.
_UNCAPPED = (
    "web_search_options",
    "mcp_servers",
    "plugins",
    "prediction",
    "search_parameters",
    "fallbacks",
    "models",
)
# Tools that the caller runs, which cost only their tokens. Anthropic's end in a date.
_CLIENT_TOOL = re.compile(
    r"function|custom|namespace|apply_patch|local_shell|computer(_use_preview|_use)?"
    r"|(bash|text_editor|memory|computer|computer_toolset|browser_toolset)_\d{8}"
)
LONG_CACHE = re.compile(rb'"ttl": ?"\d+h"')  # in JSON, at any depth


def check_options(model: ModelSpec) -> None:
    """Raise `InputError` for an option that would override the model, the prompt or the cap."""
    vendor = vendor_of(model.provider)
    for name in model.options:
        if name in _REFUSED and not (name == "extra_body" and vendor.takes_extra_body):
            raise InputError(f"`{name}` cannot be an option", where=model.model, fix=_REFUSED[name])
    headers = model.options.get("extra_headers", {})
    if not isinstance(headers, dict) or not all(map(_is_allowed_header, headers.items())):
        raise InputError(
            f"`extra_headers` can only give text values for {', '.join(HEADERS)}",
            where=model.model,
            fix='For example: extra_headers = { anthropic-version = "2023-06-01" }.',
        )
    for name, fix in _known_to_fail(model):
        raise InputError(f"this model refuses the option `{name}`", where=model.model, fix=fix)


def _known_to_fail(model: ModelSpec) -> Iterator[tuple[str, str]]:
    """Yield each option that the model's vendor would refuse in every call, with the fix."""
    options, maker = model.options, model.model.partition("/")[0]
    for name in vendor_of(model.provider).refuses:
        if name in options:
            yield name, "Remove it: the vendor's OpenAI-compatible route has no such field."
    if maker == "anthropic" and claude_version(model.model_id) >= (5, 0):
        for name in _changed(options, _CLAUDE_SAMPLING):
            yield name, "Remove it: from generation 5, Claude's sampling cannot be set."
    if maker == "openai" and gpt_version(model.model_id) >= (6, 0):
        is_chat, reasoning = model.resolved_api == "chat", options.get("reasoning")
        effort = reasoning.get("effort") if isinstance(reasoning, dict) else None
        if options.get("reasoning_effort", effort) != "none":
            setting = 'reasoning_effort = "none"' if is_chat else 'reasoning = { effort = "none" }'
            for name in _changed(options, _GPT_SAMPLING):
                yield name, f"Remove it, or add the option {setting}."


def _changed(options: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    """Return those of `names` that ask for anything but the provider's default."""
    given = (name for name in names if name in options and options[name] is not False)
    return [name for name in given if name not in ("temperature", "top_p") or options[name] != 1]


def body_options(model: ModelSpec) -> dict[str, Any]:
    return {name: value for name, value in model.options.items() if name != "extra_headers"}


def with_tools(body: dict[str, Any], declared: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `body` with the request's tools after any that its options name."""
    return body | {"tools": [*body.get("tools", ()), *declared]} if declared else body


def header_options(model: ModelSpec) -> dict[str, str]:
    """Return the headers that the options ask for, or need."""
    given = model.options.get("extra_headers", {})
    needed = {"anthropic-version": "2023-06-01"} if sets_sampling(model) else {}
    return needed | {name.lower(): value for name, value in given.items()}


def sets_sampling(model: ModelSpec) -> bool:
    """Say whether a Messages call has options that only the API's earlier version takes."""
    return model.resolved_api == "messages" and any(
        map(model.options.__contains__, _CLAUDE_SAMPLING)
    )


def uncapped_option(model: ModelSpec) -> str | None:
    """Return an option by which the provider may bill for more than any worst case."""
    tools = model.options.get("tools")
    if isinstance(tools, list) and not all(map(_runs_at_the_caller, tools)):
        return "tools"
    if "image" in str(model.options.get("modalities", "")):
        return "modalities"
    return next((name for name in _UNCAPPED if model.options.get(name) not in (None, [])), None)


def _runs_at_the_caller(tool: object) -> bool:
    match tool:
        case {"type": "shell", "environment": {"type": str(place)}}:
            return place == "local"
        case {"type": "shell"} | {"type": "tool_search", "execution": "client"}:
            return True
        case {"type": kind} if kind is not None:
            return _CLIENT_TOOL.fullmatch(str(kind)) is not None
    return True


def choices(model: ModelSpec) -> int:
    """Return how many answers one call pays for."""
    counts = (model.options.get(name) for name in ("n", "best_of"))
    return max([1, *(int(count) for count in counts if isinstance(count, int | float))])


def may_compact(model: ModelSpec) -> bool:
    """Say whether the provider may summarise the prompt first, in a pass that it bills."""
    return "compact" in str(model.options.get("context_management", ""))


def has_own_marks(model: ModelSpec) -> bool:
    """Say whether its options mark something for Claude's cache, as their tools can."""
    return "cache_control" in str(model.options)


def has_long_cache(model: ModelSpec) -> bool:
    """Say whether a call's cache writes are to be kept for an hour or more, at a higher rate."""
    return bool(model.options) and bool(LONG_CACHE.search(msgspec.json.encode(model.options)))


def has_audio(model: ModelSpec) -> bool:
    """Say whether a call may send or ask for sound, whose tokens cost more than text's."""
    return "audio" in model.options or "audio" in str(model.options.get("modalities", ""))


def _is_allowed_header(header: tuple[str, object]) -> bool:
    name, value = header
    is_plain = isinstance(value, str) and _HEADER_VALUE.fullmatch(value) is not None
    return is_plain and name.lower() in HEADERS
