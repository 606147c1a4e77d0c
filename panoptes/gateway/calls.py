"""From a client's request to a call: its model, and a bound on what it can cost."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Call, Labels
from panoptes.core.errors import InputError
from panoptes.core.exchange import Usage
from panoptes.core.identity import fingerprint
from panoptes.core.messages import Relay, dialogue
from panoptes.core.models import Api, ModelSpec
from panoptes.core.sources import Bound, Source
from panoptes.providers.options import check_options, uncapped_option
from panoptes.providers.pricing import PriceBook, context_window, max_image_tokens
from panoptes.providers.vendors import vendor_of
from panoptes.study.folder import Study
from panoptes.study.text import read_text

MAX_DEPTH = 200

_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PRICED_BY = ("n", "best_of", "service_tier", "speed")
_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
# What these stand for is kept at the provider, or is billed by its pages and not by its bytes.
_UNSEEN_KEYS = ("previous_response_id", "conversation", "prompt", "container")
_UNSEEN_PARTS = ("document", "file", "input_file", "input_audio", "item_reference")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_FRAMING = 1000  # tokens that a provider wraps around the messages and tools
_LIKELY_PER_IMAGE = 1600
_NOMINAL_OUTPUT = 20_000  # for the rate limits alone, where there is no budget and no bound


class Asked(Struct, frozen=True):
    """A request, checked. Identical ones have one `key`, and each is a draw of its own."""

    key: str
    scope: str
    source: Source
    bound: Bound
    body: str
    gained_usage: bool  # a Chat stream that did not ask for its usage

    def call(self, draw: int) -> Call:
        return Call(
            self.bound.model,
            dialogue(self.body),
            relay=Relay(self.bound.likely_tokens),
            id="g" + fingerprint(self.key, draw)[:31],
            labels=Labels(self.scope, epoch=draw),
            log="gateway",
        )


class Reader:
    """Reads requests by the terms of a gateway's `study.toml`. `name` starts fresh draws."""

    def __init__(self, study: Study, name: str, *, has_budget: bool) -> None:
        self.has_budget = has_budget
        self._study, self._name, self._prices = study, name, PriceBook(study.prices)
        self._declared = {model.model: (own, model) for own, model in study.spec.models.items()}
        written = tomllib.loads(read_text(study.path)).get("models", {})
        self._states_cap = {own for own, table in written.items() if "max_tokens" in table}

    def read(self, provider: str, api: Api, raw: bytes, headers: Mapping[str, str]) -> Asked:
        """Raises `InputError`, which is the client's to see."""
        try:
            body = msgspec.json.decode(raw, type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not a JSON object ({error})") from None
        if not isinstance(body.get("model"), str) or not 0 < len(body["model"]) < 200:
            raise InputError("the body names no model")
        if body.get("background"):
            raise InputError("a call in the background cannot be relayed", fix="Leave that out.")
        model_name = f"{provider}/{body['model']}"
        name, declared = self._declared.get(model_name, (model_name, ModelSpec(model_name)))
        passed = {header: headers[header] for header in _HEADERS if header in headers}
        options = {key: body[key] for key in _PRICED_BY if body.get(key) is not None}
        model = replace(
            declared,
            api=api,
            max_tokens=self._max_output(name, declared, body),
            options=options | {"extra_headers": passed},
            cache=b"cache_control" in raw,
        )
        check_options(model)
        likely, most = self._input(model, body)
        scope = headers.get("x-panoptes-scope", "")[:500].encode(errors="replace").decode()
        asks = body.get("stream_options")
        asks = asks if isinstance(asks, dict) else {}
        gains = api == "chat" and body.get("stream") is True and not asks.get("include_usage")
        gains &= vendor_of(provider).takes_stream_options
        sent = (
            msgspec.json.encode(body | {"stream_options": asks | {"include_usage": True}})
            if gains
            else raw
        )
        return Asked(
            key=fingerprint(self._name, scope, provider, api, passed, body),
            scope=scope,
            source=Source(name, declared, 0, ().__iter__, "gateway"),
            bound=Bound(model, (), max_input_tokens=most, likely_tokens=likely),
            body=sent.decode(),
            gained_usage=gains,
        )

    def _max_output(self, name: str, declared: ModelSpec, body: Mapping[str, Any]) -> int:
        caps = [cap for key in _CAPS if type(cap := body.get(key)) is int and cap > 0]
        if caps or name in self._states_cap:
            return min(max(caps, default=declared.max_tokens), 10_000_000)
        known = context_window(declared), vendor_of(declared.provider).max_output_tokens
        if not any(known) and self._is_capped(declared):
            raise self._unbounded(declared, "it sets no limit on its output", "max_tokens")
        return min(filter(None, known), default=_NOMINAL_OUTPUT)

    def _input(self, model: ModelSpec, body: dict[str, Any]) -> tuple[int, int]:
        """The likely tokens, and the most. No token is shorter than a byte."""
        sizes = list(_sizes(body))
        size, images = sum(n for n in sizes if isinstance(n, int)), sizes.count("image")
        each, window = max_image_tokens(model), context_window(model)
        is_unseen = "unseen" in sizes or any(map(body.get, _UNSEEN_KEYS))
        if self._is_capped(model):
            if option := uncapped_option(replace(model, options=body)):
                cause = f"`{option}` has a cost with no upper bound, so no budget can hold it"
                raise InputError(cause, fix="Leave it out, or run the gateway without a budget.")
            if is_unseen and not window:
                cause = "a file or a stored conversation has no size that a budget could hold"
                raise InputError(cause, fix="Send its text, or run the gateway without a budget.")
            if images and not (each or window):
                raise self._unbounded(
                    model, "an image may count as any number of tokens", "image_tokens"
                )
        most = size + images * (each or window or 0) + _FRAMING
        most = window if window and (is_unseen or most > window) else most
        return size // 4 + images * _LIKELY_PER_IMAGE, most

    def _is_capped(self, model: ModelSpec) -> bool:
        """Whether a budget must bound its calls. Raises if that cannot be, for want of a price."""
        if not self.has_budget:
            return False
        if (cost := self._prices.quote(model, Usage(1, 1))) is None:
            raise self._unbounded(model, "its price is unknown", "price")
        return cost > 0

    def _unbounded(self, model: ModelSpec, cause: str, setting: str) -> InputError:
        fix = f"Name that model under [models.NAME] in {self._study.path}, with its `{setting}`."
        return InputError(f"no budget can hold this call to {model.model}: {cause}", fix=fix)


def _sizes(value: object, depth: int = 0) -> Iterator[int | str]:
    """The bytes of each text in a body, and "image" or "unseen" for what is not text."""
    if depth > MAX_DEPTH:
        raise InputError(f"the body is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict) and value.get("type") in (*_IMAGE_PARTS, *_UNSEEN_PARTS):
        yield "image" if value["type"] in _IMAGE_PARTS else "unseen"
    elif isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _sizes(inner, depth + 1)
    else:
        yield len(str(value).encode()) + 4  # with room for the marks around it
