"""What each vendor takes and how it counts, and what a model's `options` mean to it."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError

Cloud = Literal["bedrock", "vertex", "azure"]

_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?")
_GPT_VERSION = re.compile(r"(?:^|[./])gpt-(\d)(?:\.(\d+))?(?!\d)")

# Options that Panoptes sets itself, each with what to do instead.
_RESERVED = {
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


class Vendor(Struct, frozen=True, forbid_unknown_fields=True):
    """How one service differs from a plain server of its API."""

    name: str = ""  # the provider's name in `provider/id`

    # Where it is, and how it is opened.
    hosts: tuple[str, ...] = ()  # by these it is known under any other name
    address: str = ""  # used if none is set
    cloud: Cloud | None = None  # whose login it takes in place of a key; also its extra's name
    # Its variables in order of precedence, where they are not NAME_API_KEY and NAME_BASE_URL.
    key_names: tuple[str, ...] = ()
    url_names: tuple[str, ...] = ()
    key_header: str | None = None  # sent besides `Authorization`
    takes_one_key_header: bool = False

    # What it takes.
    id_prefix: str = ""  # that its ids have, and that a spec may leave out
    chat_cap: str = "max_tokens"  # Chat's field for the cap; Ollama ignores the newer name
    takes_stream_options: bool = True
    takes_extra_body: bool = False  # a field that really has this name
    refuses: tuple[str, ...] = ()  # options that fail every call
    wants_all_reasoning: bool = False  # back with every turn, while a request has tools
    max_unions: int | None = None  # fields of a schema that have several types
    max_image_mb: int | None = None  # as base64
    has_batches: bool = True
    marks_cache: bool = False  # whether Chat passes on Anthropic's `cache_control`
    sampling_version: str | None = None  # the last version of its API that takes `temperature`

    # How it counts.
    priced_as: str = ""  # its name in the price table, if that differs
    regional_premium: float = 1.0  # on the table's prices, for a call kept within a region
    max_image_tokens: int | None = None
    max_output_tokens: int | None = None  # of any of its models
    # What it says that a call takes from a token limit, besides "use": the larger of the prompt
    # and `max_tokens`, or their sum. Its headers may show that it takes less.
    debits: Literal["use", "larger", "sum"] = "use"
    holds_max_tokens: bool = False  # against its input limit, until the call ends
    output_weight: int = 1  # of an output token, in a limit on input and output together
    shared_limits: tuple[str, ...] = ()  # patterns, each of models that are under one limit


def _load_vendors() -> tuple[Vendor, ...]:
    """Read `vendors.toml`, filling in each vendor's keys from the family that it is `like`."""
    table = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes())
    vendors = []
    for name, own in table["vendors"].items():
        family = table["families"][own.pop("like")] if "like" in own else {}
        vendors.append(msgspec.convert({"name": name, **family, **own}, Vendor))
    return tuple(vendors)


VENDORS = _load_vendors()


@cache
def vendor_of(provider: str, host: str = "") -> Vendor:
    """Return the vendor at `host`, or else the one that the provider is named for."""
    named = next((vendor for vendor in VENDORS if vendor.name == provider), Vendor())
    at_host = (vendor for vendor in VENDORS if host.endswith(vendor.hosts))
    return named if named.cloud else next(at_host, named)


@cache
def limited_as(provider: str, model_id: str) -> str:
    """Return a name for the model's rate limits, which several versions of it may share."""
    shared = (each for each in vendor_of(provider).shared_limits if re.match(each, model_id))
    return f"{provider}/{next(shared, model_id)}"


def is_claude(model: ModelSpec) -> bool:
    """Return whether the model is a Claude, by its id or, for a deployment, by its maker."""
    return model.model.startswith("anthropic/") or any(claude_version(model.model_id))


@cache
def claude_version(model_id: str) -> tuple[int, int]:
    """Return (4, 6) for `claude-opus-4-6` under any host's name for it, and (0, 0) for others."""
    return _major_minor(_CLAUDE_VERSION.search(model_id))


@cache
def gpt_version(model_id: str) -> tuple[int, int]:
    """Return (5, 6) for `gpt-5.6-sol`, and (0, 0) for a model that is not a numbered GPT."""
    return _major_minor(_GPT_VERSION.search(model_id))


def _major_minor(found: re.Match[str] | None) -> tuple[int, int]:
    """Return the two numbers of a matched version, or (0, 0) if there was no match."""
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def check_options(model: ModelSpec) -> None:
    """Raise `InputError` for an option that would override the model, the prompt or the cap."""
    vendor = vendor_of(model.provider)
    for name in model.options:
        if name in _RESERVED and not (name == "extra_body" and vendor.takes_extra_body):
            raise InputError(
                f"`{name}` cannot be an option", where=model.model, fix=_RESERVED[name]
            )
    headers = model.options.get("extra_headers", {})
    if not isinstance(headers, dict) or not all(map(_is_allowed_header, headers.items())):
        raise InputError(
            f"`extra_headers` can only give text values for {', '.join(HEADERS)}",
            where=model.model,
            fix='For example: extra_headers = { anthropic-version = "2023-06-01" }.',
        )
    for name, fix in _refused_options(model):
        raise InputError(f"this model refuses the option `{name}`", where=model.model, fix=fix)


def _refused_options(model: ModelSpec) -> Iterator[tuple[str, str]]:
    """Yield each option that the model's vendor would refuse in every call, with the fix."""
    options, maker = model.options, model.model.partition("/")[0]
    for name in vendor_of(model.provider).refuses:
        if name in options:
            yield name, "Remove it: the vendor's OpenAI-compatible route has no such field."
    if maker == "anthropic" and claude_version(model.model_id) >= (5, 0):
        for name in _not_default(options, _CLAUDE_SAMPLING):
            yield name, "Remove it: from generation 5, Claude's sampling cannot be set."
    if maker == "openai" and gpt_version(model.model_id) >= (6, 0):
        is_chat, reasoning = model.resolved_api == "chat", options.get("reasoning")
        effort = reasoning.get("effort") if isinstance(reasoning, dict) else None
        if options.get("reasoning_effort", effort) != "none":
            setting = 'reasoning_effort = "none"' if is_chat else 'reasoning = { effort = "none" }'
            for name in _not_default(options, _GPT_SAMPLING):
                yield name, f"Remove it, or add the option {setting}."


def _not_default(options: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    """Return the option `names` that `options` sets to something other than the default."""
    given = (name for name in names if name in options and options[name] is not False)
    return [name for name in given if name not in ("temperature", "top_p") or options[name] != 1]


def body_options(model: ModelSpec) -> dict[str, Any]:
    """Return the model's options that go in a request's body, rather than its headers."""
    return {name: value for name, value in model.options.items() if name != "extra_headers"}


def header_options(model: ModelSpec) -> dict[str, str]:
    """Return the HTTP headers that the model's options ask for, or need."""
    given = model.options.get("extra_headers", {})
    needed = {"anthropic-version": "2023-06-01"} if sets_sampling(model) else {}
    return needed | {name.lower(): value for name, value in given.items()}


def sets_sampling(model: ModelSpec) -> bool:
    """Return whether a Messages API call sets a sampling option, such as `temperature`.

    Only the API's earlier version takes those.
    """
    return model.resolved_api == "messages" and not model.options.keys().isdisjoint(
        _CLAUDE_SAMPLING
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
    """Return whether a declared tool is run by the caller, and so costs only its tokens."""
    match tool:
        case {"type": "shell", "environment": {"type": str(place)}}:
            return place == "local"
        case {"type": "shell"} | {"type": "tool_search", "execution": "client"}:
            return True
        case {"type": kind} if kind is not None:
            return _CLIENT_TOOL.fullmatch(str(kind)) is not None
    return True


def choices(model: ModelSpec) -> int:
    """Return how many completions one call is billed for, by the options `n` and `best_of`."""
    counts = (model.options.get(name) for name in ("n", "best_of"))
    return max([1, *(int(count) for count in counts if isinstance(count, int | float))])


def may_compact(model: ModelSpec) -> bool:
    """Return whether the provider may summarise the prompt first, in a pass that it bills."""
    return "compact" in str(model.options.get("context_management", ""))


def has_own_marks(model: ModelSpec) -> bool:
    """Return whether the model's options already hold a `cache_control`, as a tool's may."""
    return "cache_control" in str(model.options)


def has_long_cache(model: ModelSpec) -> bool:
    """Return whether a call's cache writes are to be kept for an hour or more, at a higher rate."""
    return bool(model.options) and bool(LONG_CACHE.search(msgspec.json.encode(model.options)))


def has_audio(model: ModelSpec) -> bool:
    """Return whether a call may send or ask for sound, whose tokens cost more than text's."""
    return "audio" in model.options or "audio" in str(model.options.get("modalities", ""))


def _is_allowed_header(header: tuple[str, object]) -> bool:
    """Return whether options may set this header (a name and a value): it can carry no key."""
    name, value = header
    is_plain = isinstance(value, str) and _HEADER_VALUE.fullmatch(value) is not None
    return is_plain and name.lower() in HEADERS
