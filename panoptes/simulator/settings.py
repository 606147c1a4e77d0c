"""Everything about the simulator that can be set, at its start or while it runs."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from panoptes.core.calls import Price
from panoptes.core.errors import InputError
from panoptes.core.text import choose_from

T = TypeVar("T")

Share = Annotated[float, Meta(ge=0, le=1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Rate = Annotated[float, Meta(gt=0, le=1e15)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Size = Annotated[int, Meta(ge=0, le=50_000_000)]
Words = Annotated[str, Meta(min_length=1)]
Effect = Annotated[float, Meta(ge=-1000, le=1000)]
Deviation = Annotated[float, Meta(ge=0, le=1000)]

ErrorKind = Literal[
    "server_error",
    "overloaded",
    "timeout",
    "rate_limit",
    "ramp_limit",
    "too_large",
    "too_large_for_now",
    "no_credit",
    "spend_limit",
    "payment_required",
    "bad_key",
    "forbidden",
    "unknown_model",
    "refused_option",
    "context_overflow",
    "blocked",
    "bad_request",
    "not_found",
]
FreeKind = Literal[ErrorKind, "error_in_200", "html", "reset", "expired"]
LossKind = Literal["cut_json", "short_stream", "stream_error", "drop", "hang"]
PaidKind = Literal[LossKind, "refusal", "filtered", "empty", "truncated", "no_usage"]
FaultKind = Literal[FreeKind, PaidKind]
Stage = Literal["call", "upload", "batch", "poll"]

FAULT_KINDS: tuple[str, ...] = get_args(FaultKind)


class Fault(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A failure for the simulator to inject, and when. With no conditions, it hits every call."""

    kind: FaultKind
    rate: Share = 1.0
    count: Count | None = None  # strikes at most this often
    after: Count = 0  # lets this many pass first
    model: str | None = None
    marker: str | None = None  # text that the prompt must hold
    at: Stage = "call"
    # These replace the usual parts of the error.
    status: Annotated[int, Meta(ge=200, le=599)] | None = None
    code: str | None = None
    message: str | None = None
    wait: Seconds | None = None


class Trait(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A simulated trait: its mean, and phrases that identify the questionnaire items for it."""

    items: tuple[Words, ...] = ()
    reversed: tuple[Words, ...] = ()
    mean: Effect = 0.0  # in steps above the middle of the scale


class Plant(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Known effects that the simulator builds into its answers to prompts with certain words."""

    model: str = ""  # only for the models that have this in their names
    worths: dict[Words, Effect] = {}  # the log-odds that an option gains by having these words
    positions: tuple[Effect, ...] = ()  # and by standing first, second and so on
    traits: dict[str, Trait] = {}
    personas: dict[Words, dict[str, Effect]] = {}  # the steps that these words add to each trait
    spread: Deviation = 0.6  # of a trait among personas
    noise: Deviation = 0.6  # of one answer around its trait

    def __post_init__(self) -> None:
        if not (self.worths or self.traits):
            raise ValueError("a plant needs `worths` or `traits`")
        for name in (name for shifts in self.personas.values() for name in shifts):
            if name not in self.traits:
                raise ValueError(f'`personas` names "{name}", which is not among the `traits`')


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """How one model behaves. The manual describes each field."""

    latency: Seconds = 0.0
    jitter: Share = 0.0
    stream_seconds: Seconds = 0.0
    hold: bool = False
    key: str | None = None
    price: Price = Price(input=2, output=10, cache_read=0.2, cache_write=2.5)
    faults: tuple[Fault, ...] = ()
    record: bool = False

    seed: int = 0
    answer: str | None = None
    answer_chars: Size | None = None
    plants: tuple[Plant, ...] = ()
    reasoning_tokens: Size | None = None
    model_version: str | None = None
    tool_rounds: Count = 1
    coder_error: Share = 0.04
    coder_bias: Share = 0.25
    invalid_rate: Share = 0.0

    context_tokens: Count = 1_000_000
    cache_min_tokens: Count = 1024
    cache_seconds: Seconds = 300.0
    refused_options: tuple[str, ...] = ()
    strict_schemas: bool = True

    requests_per_minute: Rate | None = None
    input_tokens_per_minute: Rate | None = None
    output_tokens_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    requests_per_day: Rate | None = None
    debit: Literal["prompt", "cap"] = "prompt"
    concurrency: Positive | None = None
    burst: Annotated[float, Meta(gt=0, le=60)] = 1.0
    pool: str | None = None
    limit_headers: bool = True
    retry_after: bool = True

    batch_delay: Seconds | None = 0.0
    batch_progress: Share = 0.0
    batch_max_requests: Positive | None = None
    batch_max_bytes: Positive | None = None


def changed(settings: Settings, changes: Mapping[str, Any], where: str = "") -> Settings:
    """Return `settings` with `changes` applied, or raise `InputError` if one is not valid."""
    place = f"simulator settings{where}"
    known = Settings.__struct_fields__
    for name in changes:
        if name not in known:
            remedy = choose_from(name, known)
            raise InputError(f'there is no setting "{name}"', where=place, fix=remedy)
    try:
        return msgspec.convert(msgspec.to_builtins(settings) | dict(changes), Settings)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", "`")
        fix = f"The kinds are {', '.join(FAULT_KINDS)}." if cause.endswith(".kind`") else None
        raise InputError(cause, where=place, fix=fix) from None


def read_data(name: str, kind: type[T]) -> T:
    """Return one of the simulator's own TOML files as a `kind`."""
    return msgspec.toml.decode(files(__package__).joinpath(name).read_bytes(), type=kind)
