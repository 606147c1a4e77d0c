"""From a client's request to a call: its route, its model, and a bound on what it can cost."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Api, Call, Labels, ModelSpec, Relay, Usage, dialogue
from panoptes.core.errors import InputError
from panoptes.core.records import fingerprint
from panoptes.core.secrets import refuse_tokens_on_a_fleet
from panoptes.core.sources import Bound, Source
from panoptes.providers.pricing import PriceBook, context_window, max_image_tokens
from panoptes.providers.vendors import (
    HEADERS,
    LONG_CACHE,
    check_options,
    uncapped_option,
    vendor_of,
)
from panoptes.study.files import read_text
from panoptes.study.folder import Study

MAX_DEPTH = 200

_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PRICED_BY = (
    "n",
    "best_of",
    "service_tier",
    "speed",
    "inference_geo",
    "modalities",
    "context_management",
)
# What these stand for is kept at the provider, or is not billed by its bytes.
_UNSEEN_KEYS = ("previous_response_id", "conversation", "container", "thread")
_UNSEEN_PARTS = ("document", "file", "input_file", "item_reference", "input_video", "video_url")
_KINDS_OF_PART = {
    **dict.fromkeys(_UNSEEN_PARTS, "unseen"),
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("input_audio", "audio_url"), "audio"),
}
_FRAMING = 1000  # tokens that a provider wraps around the messages and tools
_PER_BUILT_IN_TOOL = 8000  # the most that a provider's own definition of a tool comes to
_LIKELY_PER_IMAGE = 1600
_NOMINAL_OUTPUT = 20_000  # for the rate limits alone, where there is no budget and no bound


class Route(Struct, frozen=True):
    """What the path of a request asks for: an API, and perhaps a model."""

    api: Api
    path: str = ""  # at the provider, if it is not the API's usual one
    is_free: bool = False  # so it is passed straight on, and not logged
    model_id: str | None = None  # where the path names it, and the body does not
    in_frames: bool = False  # the client wants a stream in AWS's binary frames


# By how the path ends, since each SDK puts something of its own before that. The first match holds.
_ROUTES = {
    r"messages/count_tokens|models/count-tokens:rawPredict": Route(
        "messages", "/v1/messages/count_tokens", is_free=True
    ),
    r"responses/input_tokens": Route("responses", "/responses/input_tokens", is_free=True),
    r"responses/compact": Route("responses", "/responses/compact"),
    r"(deployments/(?P<id>[^/]+)/)?chat/completions": Route("chat"),
    r"completions": Route("chat", "/completions"),
    r"responses": Route("responses"),
    r"messages": Route("messages"),
    r"model/(?P<id>.+)/invoke": Route("messages"),
    r"model/(?P<id>.+)/invoke-with-response-stream": Route("messages", in_frames=True),
    r"models/(?P<id>[^/]+):(rawPredict|streamRawPredict)": Route("messages"),
}
_POSTS = [(re.compile(rf"(?:^|/)(?:{end})$"), route) for end, route in _ROUTES.items()]
_MODELS = re.compile(r"(?:^|/)(models(/[\w:@-][\w.:@-]*)?)$")
_OWN_PREFIX = re.compile(r"((v\d\w*|openai|anthropic|api|models|projects/.+)(/|$))*")


def route_of(provider: str, method: str, path: str) -> Route | None:
    """Return what the part of a path after its provider asks for, if the gateway serves that."""
    if method == "GET" and (found := _MODELS.search(path)):
        if provider.startswith("anthropic"):
            return Route("messages", f"/v1/{found[1]}", is_free=True)
        return Route("chat", f"/{found[1]}", is_free=True)
    if method != "POST":
        return None
    for pattern, route in _POSTS:
        if (found := pattern.search(path)) and _OWN_PREFIX.fullmatch(path[: found.start()]):
            return replace(route, model_id=found.groupdict().get("id"))
    return None


class ClientRequest(Struct, frozen=True):
    """A client's checked request, with a bound on its tokens. Identical ones share a `key`."""

    key: str
    scope: str
    source: Source
    bound: Bound
    route: Route
    body: str
    is_stream: bool
    gained_usage: bool  # a Chat stream that did not ask for its usage

    def call(self, draw: int) -> Call:
        """Return the call for the `draw`-th answer to this request."""
        return Call(
            self.bound.model,
            dialogue(self.body),
            relay=Relay(self.bound.likely_tokens, self.route.path),
            id="g" + fingerprint(self.key, draw)[:31],
            labels=Labels(self.scope, epoch=draw),
            log="gateway",
        )


def passed_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return those of a client's headers that go on to the provider."""
    return {header: headers[header] for header in HEADERS if header in headers}


class RequestReader:
    """Checks clients' requests against a gateway's `study.toml`, and bounds their tokens.

    Another `name` gives the same requests other ids, and so fresh answers.
    """

    def __init__(self, study: Study, name: str, *, has_budget: bool, on_a_fleet: bool) -> None:
        self.has_budget, self._on_a_fleet = has_budget, on_a_fleet
        self.prices = PriceBook(study.prices)
        self._study, self._name = study, name
        self._declared = {model.model: (own, model) for own, model in study.spec.models.items()}
        written = tomllib.loads(read_text(study.path)).get("models", {})
        self._states_cap = {own for own, table in written.items() if "max_tokens" in table}

    def read(
        self, provider: str, route: Route, raw: bytes, headers: Mapping[str, str]
    ) -> ClientRequest:
        """Check a request and bound its tokens. An `InputError` is meant for the client."""
        body = _body(raw, route)
        model_name = f"{provider}/{body['model']}"
        name, declared = self._declared.get(model_name, (model_name, ModelSpec(model_name)))
        if declared.provider != provider:
            raise InputError(f"{model_name} is a cloud's model", fix="Use that cloud's client.")
        if self._on_a_fleet:
            refuse_tokens_on_a_fleet(body, model_name)
        passed, parts = passed_headers(headers), list(_parts(body))
        canonical = msgspec.json.encode(body)
        options = {key: body[key] for key in _PRICED_BY if body.get(key) is not None}
        if LONG_CACHE.search(canonical):
            options["prompt_cache_options"] = {"ttl": "12h" if b'"12h"' in canonical else "1h"}
        if "audio" in parts or body.get("audio"):
            options["audio"] = True
        model = replace(
            declared,
            api=route.api,
            max_tokens=self._max_output(name, declared, body),
            options=options | {"extra_headers": passed},
            cache=b'"cache_control"' in canonical,  # for the worst case: the body gains no mark
        )
        check_options(model)
        likely, most = self._input(model, body, parts)
        scope = headers.get("x-panoptes-scope", "")[:500].encode(errors="replace").decode()
        is_stream, asks = body.get("stream") is True, body.get("stream_options")
        asks = asks if isinstance(asks, dict) else {}
        gains = route.api == "chat" and is_stream and not asks.get("include_usage")
        gains &= vendor_of(provider).takes_stream_options
        sent = canonical if route.model_id else raw
        if gains:
            sent = msgspec.json.encode(body | {"stream_options": asks | {"include_usage": True}})
        return ClientRequest(
            key=fingerprint(self._name, scope, provider, route.path or route.api, passed, body),
            scope=scope,
            source=Source(name, declared, 0, ().__iter__, "gateway"),
            bound=Bound(model, (), max_input_tokens=most, likely_tokens=likely),
            route=route,
            body=sent.decode(),
            is_stream=is_stream,
            gained_usage=gains,
        )

    def _max_output(self, name: str, declared: ModelSpec, body: Mapping[str, Any]) -> int:
        """Return the most tokens that a request's answer can have, or refuse an unbounded one."""
        caps = [cap for key in _CAPS if type(cap := body.get(key)) is int and cap > 0]
        if caps or name in self._states_cap:
            return min(max(caps, default=declared.max_tokens), 10_000_000)
        known = context_window(declared), vendor_of(declared.provider).max_output_tokens
        if not any(known) and self._is_capped(declared):
            raise self._unbounded(declared, "it sets no limit on its output", "max_tokens")
        return min(filter(None, known), default=_NOMINAL_OUTPUT)

    def _input(
        self, model: ModelSpec, body: dict[str, Any], parts: list[int | str]
    ) -> tuple[int, int]:
        """Return a request's likely input tokens, and the most that it can have.

        The bound counts bytes, since no token is shorter than one.
        """
        size, images = sum(n for n in parts if isinstance(n, int)), parts.count("image")
        each, window = max_image_tokens(model), context_window(model)
        is_stored = any(map(body.get, _UNSEEN_KEYS)) or isinstance(body.get("prompt"), dict)
        is_unseen = is_stored or "unseen" in parts or "audio" in parts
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
        most += _PER_BUILT_IN_TOOL * _built_in_tools(body)
        most = window if window and (is_unseen or most > window) else most
        return size // 4 + images * _LIKELY_PER_IMAGE, most

    def _is_capped(self, model: ModelSpec) -> bool:
        """Return whether a budget must bound a model's calls, and refuse one with no price."""
        if not self.has_budget:
            return False
        if (cost := self.prices.quote(model, Usage(1, 1))) is None:
            raise self._unbounded(model, "its price is unknown", "price")
        return cost > 0

    def _unbounded(self, model: ModelSpec, cause: str, setting: str) -> InputError:
        """Return the error for a call whose cost has no bound until `setting` is given."""
        fix = f"Name that model under [models.NAME] in {self._study.path}, with its `{setting}`."
        return InputError(f"no budget can hold this call to {model.model}: {cause}", fix=fix)


def _body(raw: bytes, route: Route) -> dict[str, Any]:
    """Return a request's JSON body, with the model and streaming that its path may name."""
    try:
        body = msgspec.json.decode(raw, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not a JSON object ({error})") from None
    if route.model_id:
        body["model"] = route.model_id
    if route.in_frames:
        body["stream"] = True
    if not isinstance(body.get("model"), str) or not 0 < len(body["model"]) < 200:
        raise InputError("the body names no model")
    if body.get("background"):
        raise InputError("a call in the background cannot be relayed", fix="Leave that out.")
    prompts = body["prompt"] if isinstance(body.get("prompt"), list) else []
    if sum(not isinstance(each, int) for each in prompts) > 1:  # each would have its own answer
        raise InputError("a call has one prompt", fix="Send each by itself.")
    return body


def _built_in_tools(body: dict[str, Any]) -> int:
    """Count the tools that a request only names, and whose definitions the provider adds."""
    tools = body["tools"] if isinstance(body.get("tools"), list) else []
    kinds = (tool.get("type") for tool in tools if isinstance(tool, dict))
    return sum(kind not in (None, "function", "custom", "namespace") for kind in kinds)


def _parts(value: object, depth: int = 0) -> Iterator[int | str]:
    """Yield the size in bytes of each text in a body, and a word for each other part.

    The word is "image", "audio", or "unseen" for content such as a file, whose size is unknown.
    """
    if depth > MAX_DEPTH:
        raise InputError(f"the body is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict) and (kind := _KINDS_OF_PART.get(str(value.get("type")))):
        yield kind
    elif isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _parts(inner, depth + 1)
    else:
        yield len(str(value).encode()) + 4  # with room for the marks around it
