"""Each vendor's quirks, in one table: where it is, what it takes, and how it counts."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError

Cloud = Literal["bedrock", "vertex", "azure"]

_MB = 1 << 20


class Vendor(Struct, frozen=True):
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
    chat_cap: str = "max_tokens"  # Ollama silently ignores the newer name
    takes_stream_options: bool = True
    takes_extra_body: bool = False  # a field that really has this name
    refuses: tuple[str, ...] = ()  # options
    wants_all_reasoning: bool = False  # back with every turn, while a request has tools
    max_unions: int | None = None  # fields of a schema that have several types
    max_image_bytes: int | None = None  # as base64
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


_CLAUDE = Vendor(
    max_image_tokens=5000,  # it scales large images down
    max_image_bytes=10 * _MB,
    max_unions=16,
    sampling_version="2023-06-01",
    regional_premium=1.1,
)
_GPT = Vendor(
    chat_cap="max_completion_tokens",
    max_image_tokens=50_000,  # gpt-4o-mini counts the most: 48,169 for the largest
    max_output_tokens=128_000,
)
_GEMINI = Vendor(
    address="https://generativelanguage.googleapis.com/v1beta/openai",
    priced_as="google",
    takes_extra_body=True,
    refuses=("safety_settings", "logprobs", "top_logprobs", "seed"),
    has_batches=False,  # this route can neither upload nor download a file
)
_XAI = Vendor(address="https://api.x.ai/v1", priced_as="x-ai")

VENDORS = (
    replace(
        _CLAUDE,
        name="anthropic",
        hosts=("api.anthropic.com",),
        address="https://api.anthropic.com",
        key_names=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        shared_limits=(r"claude-opus-4-[5-8]\b", r"claude-sonnet-4-[56]\b"),
    ),
    replace(
        _CLAUDE,
        name="anthropic/azure",
        cloud="azure",
        key_names=(
            "AZUREAI_ANTHROPIC_API_KEY",
            "AZURE_ANTHROPIC_API_KEY",
            "ANTHROPIC_FOUNDRY_API_KEY",
        ),
        url_names=(
            "AZUREAI_ANTHROPIC_BASE_URL",
            "AZURE_ANTHROPIC_BASE_URL",
            "ANTHROPIC_FOUNDRY_BASE_URL",
        ),
        has_batches=False,
        priced_as="azure",
    ),
    replace(
        _CLAUDE,
        name="anthropic/bedrock",
        cloud="bedrock",
        key_names=("AWS_BEARER_TOKEN_BEDROCK",),
        url_names=(
            "ANTHROPIC_BEDROCK_BASE_URL",
            "BEDROCK_ANTHROPIC_BASE_URL",
            "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
        ),
        max_image_bytes=5 * _MB,
        has_batches=False,
        sampling_version="bedrock-2023-05-31",
        priced_as="aws",
        regional_premium=1.0,  # the table tells a region's ids from the global ones
        holds_max_tokens=True,
        output_weight=5,
    ),
    replace(
        _CLAUDE,
        name="anthropic/vertex",
        cloud="vertex",
        key_names=("ANTHROPIC_VERTEX_ACCESS_TOKEN",),
        url_names=("ANTHROPIC_VERTEX_BASE_URL", "VERTEX_ANTHROPIC_BASE_URL"),
        max_image_bytes=5 * _MB,
        has_batches=False,
        sampling_version="vertex-2023-10-16",
        priced_as="google",
    ),
    replace(
        _GPT,
        name="openai",
        hosts=("api.openai.com",),
        address="https://api.openai.com",
        debits="larger",
    ),
    replace(
        _GPT,
        name="openai/azure",
        cloud="azure",
        key_names=("AZUREAI_OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        url_names=("AZUREAI_OPENAI_BASE_URL", "AZURE_OPENAI_BASE_URL", "AZURE_OPENAI_ENDPOINT"),
        key_header="api-key",
        priced_as="azure",
        debits="sum",
    ),
    replace(
        _GPT,
        name="openai/bedrock",
        cloud="bedrock",
        key_names=("BEDROCK_OPENAI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK"),
        url_names=("BEDROCK_OPENAI_BASE_URL", "AWS_BEDROCK_BASE_URL"),
        id_prefix="openai.",
        has_batches=False,
        priced_as="aws",
        holds_max_tokens=True,
    ),
    replace(_GEMINI, name="gemini", key_names=("GEMINI_API_KEY", "GOOGLE_API_KEY")),
    replace(_GEMINI, name="google", key_names=("GOOGLE_API_KEY", "GEMINI_API_KEY")),
    replace(
        _GEMINI,
        name="google/vertex",
        address="",
        cloud="vertex",
        key_names=("GOOGLE_VERTEX_ACCESS_TOKEN",),
        id_prefix="google/",
        refuses=(),
    ),
    Vendor(
        "azure",
        (".azure.com", ".azure-api.net", ".azure.us"),
        key_header="api-key",
        chat_cap="max_completion_tokens",
        max_image_tokens=50_000,
        debits="sum",
    ),
    Vendor(
        "bedrock", (".api.aws",), takes_one_key_header=True, priced_as="aws", holds_max_tokens=True
    ),
    Vendor("cerebras", address="https://api.cerebras.ai/v1"),
    Vendor(
        "deepseek",
        ("api.deepseek.com",),
        address="https://api.deepseek.com/v1",
        wants_all_reasoning=True,
        has_batches=False,
    ),
    Vendor("fireworks", address="https://api.fireworks.ai/inference/v1"),
    replace(_XAI, name="grok", key_names=("GROK_API_KEY", "XAI_API_KEY")),
    Vendor("groq", address="https://api.groq.com/openai/v1"),
    Vendor(
        "mistral",
        ("api.mistral.ai",),
        address="https://api.mistral.ai/v1",
        takes_stream_options=False,
    ),
    Vendor("moonshot", address="https://api.moonshot.ai/v1", priced_as="moonshotai"),
    Vendor(
        "openrouter",
        ("openrouter.ai",),
        address="https://openrouter.ai/api/v1",
        marks_cache=True,
    ),
    Vendor("sim", max_image_tokens=5000, debits="larger"),
    Vendor("together", address="https://api.together.xyz/v1"),
    replace(_XAI, name="xai"),
)

# Models that the price table lacks, each with the one whose published rates it shares.
PRICED_LIKE = {
    "claude-opus-5-6": "claude-opus-5-5",
    "claude-mythos-5": "claude-fable-5",
    "claude-mythos-5-1": "claude-fable-5-1",
}

_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?")
_GPT_VERSION = re.compile(r"(?:^|[./])gpt-(\d)(?:\.(\d+))?(?!\d)")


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
    """Say whether it is a Claude, by its id or, for a deployment or an ARN, by its maker."""
    return model.model.startswith("anthropic/") or any(claude_version(model.model_id))


@cache
def claude_version(model_id: str) -> tuple[int, int]:
    """Return (4, 6) for `claude-opus-4-6` under any host's name for it, and (0, 0) for others."""
    return _version(_CLAUDE_VERSION.search(model_id))


@cache
def gpt_version(model_id: str) -> tuple[int, int]:
    """Return (5, 6) for `gpt-5.6-sol`, and (0, 0) for a model that is not a numbered GPT."""
    return _version(_GPT_VERSION.search(model_id))


def _version(found: re.Match[str] | None) -> tuple[int, int]:
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


# JOINED A model's `options`: those that are refused, and those that change what a call can cost.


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
