"""Keeping the tokens of remote tools out of everything that is stored.

A provider's own key never enters a request's body. The token of a tool that the provider calls,
such as an MCP server, has to: it is in a model's `options`, or in a body that the gateway relays.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from panoptes.core.calls import Call, ModelSpec, dialogue
from panoptes.core.errors import InputError
from panoptes.core.records import HIDDEN_TOKEN, hash_without_tokens, model_hash

M = TypeVar("M", bound=ModelSpec)
S = TypeVar("S", bound=msgspec.Struct)

HIDDEN = "hidden"

# Whole names, since `eos_token` and `prompt_cache_key` are no secrets.
_FIELD = re.compile(
    r"(.*(authorization|auth|access|bearer|api|refresh|session|secret).?)?token"
    r"|.*(api|access|secret|subscription).?key|.*(authorization|password|secret|connection.?string)",
    re.IGNORECASE,
)
_HEADER = re.compile(r"auth|key|token|secret|passw|cookie|signature", re.IGNORECASE)
_HOLDS_HEADERS = re.compile(r"headers|authentication|credentials|env", re.IGNORECASE)
_SCHEME = re.compile(r"(Bearer|Basic|Token) ", re.IGNORECASE)
_KNOWN_SHAPE = re.compile(
    r"((?<=Bearer )[\w.~+/=-]{20,}|\b(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|hf_)[\w-]{20,})"
)
# A URL's login, a key in its query, or a step of its path that is too long to be a word.
_IN_URL = re.compile(
    r"(?<=://)([^/@]+)(?=@)|[?&][\w-]*(?:key|token|secret|sig|auth|password)[\w-]*=([^&#]+)"
    r"|(?<=/)((?=[a-z_-]*\d)[\w=-]{32,})(?=[/?]|$)",
    re.IGNORECASE,
)
# What a model is told is data, and a schema may well describe a field named "password".
_CONTENT = frozenset(("messages", "input", "system", "instructions", "properties"))
_MARKS = re.compile(f"(?:{HIDDEN_TOKEN.pattern})+")
_MIN_SOUGHT = 8  # a shorter token is hidden in its own place, and is elsewhere an innocent word

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def tokens_in(options: dict[str, Any], *, addresses: bool = False) -> set[str]:
    """Return the secret access tokens in a model's options, or in a request's body.

    With `addresses`, here and below, a whole URL counts as a token, since a published package names
    no server.
    """
    found: set[str] = set()

    def note(token: str) -> str:
        found.add(token)
        return token

    _replace_tokens(options, note, addresses)
    return {token for token in found if not HIDDEN_TOKEN.match(token) and token != HIDDEN}


def hide_options(
    options: dict[str, Any], mark: str = HIDDEN, *, addresses: bool = False
) -> dict[str, Any]:
    """Return `options` with each access token, or earlier placeholder, replaced by `mark`."""
    hidden: dict[str, Any] = _replace_tokens(options, lambda token: mark, addresses)
    return hidden


def mark_for(model: ModelSpec, *, addresses: bool = False) -> str:
    """Return the placeholder for a model's access tokens, which encodes its `model_hash`."""
    start = f"{HIDDEN}-{model_hash(model)}-"
    blanked = hide_options(model.options, start + "0" * 16, addresses=addresses)
    return start + hash_without_tokens(replace(model, options=blanked))


def hide_model(model: M, *, addresses: bool = False) -> M:
    """Return the model with its access tokens replaced, and with the same `model_hash`."""
    if not tokens_in(model.options, addresses=addresses):
        return model
    options = hide_options(model.options, mark_for(model, addresses=addresses), addresses=addresses)
    return replace(model, options=options, hashed_as=None)


def refuse_hidden_tokens(model: ModelSpec) -> None:
    """Raise `InputError` for a model from a replication package, which has lost its tokens."""
    if HIDDEN_TOKEN.search(str(model.options)):
        cause = "a token or an address in its options was left out when the study was exported"
        raise InputError(cause, where=model.model, fix='Put your own in the place of "hidden-...".')


def refuse_tokens_on_a_fleet(options: dict[str, Any], where: object) -> None:
    """Raise `InputError` if options hold an access token, which must not pass through Redis."""
    if tokens_in(options):
        cause = "a remote tool's token would pass through the fleet's broker"
        raise InputError(cause, where=where, fix="Leave out --workers and --broker.")


def hide_body(body: str) -> tuple[str, set[str]]:
    """Return a gateway request's body with its access tokens hidden, and the set of them."""
    fields: dict[str, Any] = _decode_fields(body)  # the messages, which are long, stay unparsed
    options = {name: msgspec.json.decode(fields[name]) for name in fields.keys() - _CONTENT}
    if tokens := tokens_in(options):
        body = hide_text(msgspec.json.encode(fields | hide_options(options)).decode(), tokens)
    return body, tokens


def hide_call(call: Call) -> tuple[Call, set[str]]:
    """Return a copy of the call with its access tokens hidden, and the set of those tokens."""
    if tokens := tokens_in(call.model.options):
        call = replace(call, model=hide_model(call.model))
    if call.relay:
        body, relayed = hide_body(call.prompt)
        return replace(call, messages=dialogue(body)), tokens | relayed
    return call, tokens


def hide_text(text: str, tokens: Collection[str]) -> str:
    """Return `text` without these access tokens, whether they are plain or JSON-escaped."""
    for token in sorted(tokens, key=len, reverse=True):
        if len(token) >= _MIN_SOUGHT:
            for spelling in _spellings(token):
                text = text.replace(spelling, HIDDEN)
    return text


def hide_echoes(entry: S, tokens: Collection[str]) -> S:
    """Return a line of a log without these access tokens, which a server may have repeated."""
    if not tokens:
        return entry
    text = hide_text(msgspec.json.encode(entry).decode(), tokens)
    return msgspec.json.decode(text, type=type(entry))


def _spellings(token: str) -> Iterator[str]:
    """Yield a token as it looks when escaped as JSON twice, escaped once, and not at all.

    A reply is JSON, and a log's line holds that reply as a JSON string.
    """
    once = msgspec.json.encode(token).decode()[1:-1].replace("/", r"\/")
    yield from (msgspec.json.encode(once).decode()[1:-1], once, token)


def _replace_tokens(
    value: Any, swap: Callable[[str], str], addresses: bool, name: str = "", parent: str = ""
) -> Any:
    """Return a JSON value with `swap(token)` in the place of each token, at any depth.

    `name` is the key that holds `value`, and `parent` is the key above that.
    """
    if isinstance(value, dict):
        return {
            key: item if key in _CONTENT else _replace_tokens(item, swap, addresses, key, name)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_replace_tokens(item, swap, addresses, name, parent) for item in value]
    if not isinstance(value, str) or not value:
        return value
    is_url = value.startswith(("http://", "https://"))
    if is_url and addresses:
        return swap(value)
    if _FIELD.fullmatch(name) or (_HOLDS_HEADERS.search(parent) and _HEADER.search(name)):
        scheme = found[0] if (found := _SCHEME.match(value)) else ""
        return scheme + swap(value.removeprefix(scheme))

    def within(found: re.Match[str]) -> str:
        token = found[found.lastindex or 0]
        return found[0].removesuffix(token) + swap(token)

    if HIDDEN_TOKEN.search(value):
        return _MARKS.sub(lambda found: swap(found[0]), value)
    return (_IN_URL if is_url else _KNOWN_SHAPE).sub(within, value)
