"""The clients that call models: our own, and those that other packages register as plugins."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from threading import RLock
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import msgspec

from panoptes.core.calls import Api, ModelRequest, ModelResponse, ModelSpec, Request, StreamListener
from panoptes.core.errors import InputError
from panoptes.providers.batches import AnthropicBatches, BatchClient, OpenAIBatches
from panoptes.providers.chat import CHAT
from panoptes.providers.endpoints import (
    Endpoint,
    check_environment,
    check_provider,
    endpoint_for,
    plugin_for,
)
from panoptes.providers.errors import CallError
from panoptes.providers.messages import MESSAGES
from panoptes.providers.prompts import FirstWrites, check_images
from panoptes.providers.responses import RESPONSES
from panoptes.providers.vendors import check_options, vendor_of
from panoptes.providers.wire import Dialect

if TYPE_CHECKING:
    from panoptes.providers.session import Session
    from panoptes.providers.transport import HttpClient


T = TypeVar("T")

DIALECTS: dict[Api, Dialect] = {"messages": MESSAGES, "chat": CHAT, "responses": RESPONSES}

_decode_response = msgspec.json.Decoder(ModelResponse).decode


class ModelClient(Protocol):
    """The interface that a plugin implements to add a provider. Its messages are plain strings."""

    def complete(self, request: ModelRequest) -> ModelResponse:
        """Make one attempt at a request, and block until it is answered.

        It must be safe on threads and greenlets, and raise only `CallError`.

        Args:
            request: The model, its system prompt, and the messages so far.

        Returns:
            The model's text, why it stopped, and the tokens that it used.

        Examples:
            >>> import panoptes
            >>> class Echo:
            ...     def complete(self, request):
            ...         return panoptes.ModelResponse(request.messages[-1], "end", None)
            >>> request = panoptes.ModelRequest(panoptes.ModelSpec("echo/1"), ("Hello",))
            >>> Echo().complete(request).text
            'Hello'
        """
        ...


Complete = Callable[[Request], ModelResponse]


class Providers:
    """The clients of one run or worker. All addresses and keys come from `env`.

    `on_stream` is called with each chunk of a streamed reply to a gateway request.
    """

    def __init__(self, env: Mapping[str, str], on_stream: StreamListener | None = None) -> None:
        self.env = env
        self.first_writes = FirstWrites()
        self._on_stream = on_stream
        self._made: dict[Hashable, Any] = {}
        self._http: dict[str, HttpClient] = {}  # by origin: its APIs share their connections
        self._making = RLock()

    def endpoint(self, provider: str, model_id: str = "") -> Endpoint:
        """Return the provider's address and key, or raise `InputError` if one is missing."""
        find = partial(endpoint_for, provider, self.env, model_id)
        return self._shared(("endpoint", provider, model_id), find)

    def check(self, provider: str) -> None:
        """Raise `InputError` for a missing key or address. Imports no SDK."""
        check_environment(provider, self.env)

    def client(self, model: ModelSpec) -> Complete:
        """Return the function that makes one attempt at a request, and raises only `CallError`."""
        check_model(model)
        if plugin_for(model.provider):
            return self._shared(msgspec.json.encode(model), lambda: _Plugin(model).complete)
        return self.session(model).complete

    def batch_client(self, model: ModelSpec) -> BatchClient:
        """Return a client for the model's batch API, or raise `InputError` if it has none."""
        check_model(model, batch=True)
        kind = AnthropicBatches if model.resolved_api == "messages" else OpenAIBatches
        return kind(self.session(model), model)

    def warm_up(self, provider: str) -> None:
        """Do the slow imports for the provider's usual API now, rather than in the first call."""
        if not plugin_for(provider):
            with suppress(InputError):  # it is raised again to whoever makes a call
                self.client(ModelSpec(f"{provider}/"))

    def close(self) -> None:
        """Close the idle connections."""
        for http in self._http.values():
            http.close()

    def session(self, model: ModelSpec) -> "Session":
        """Return the connection to the model's API, for a model that is not a plugin's."""
        endpoint, api = self.endpoint(model.provider, model.model_id), model.resolved_api

        def make() -> "Session":
            from panoptes.providers.session import Session
            from panoptes.providers.transport import HttpClient

            if endpoint.origin not in self._http:
                self._http[endpoint.origin] = HttpClient(endpoint.origin, self.env)
            http = self._http[endpoint.origin]
            return Session(endpoint, DIALECTS[api], http, self.env, self._on_stream)

        return self._shared((endpoint, api), make)

    def _shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the object cached under `key`, calling `make` only once across all threads."""
        if key not in self._made:
            with self._making:  # a thousand first calls must not build a thousand clients
                if key not in self._made:
                    self._made[key] = make()
        made: T = self._made[key]
        return made


def check_model(model: ModelSpec, *, batch: bool = False) -> None:
    """Raise `InputError` if the model cannot be called as its spec asks, whatever the key."""
    provider = model.provider
    check_provider(provider)
    check_options(model)
    if "/" in provider and (model.resolved_api == "messages") != provider.startswith("anthropic"):
        cause = f'{provider}/ does not serve api = "{model.resolved_api}"'
        raise InputError(cause, where=model.model, fix="Leave `api` out.")
    if batch and (plugin_for(provider) or not vendor_of(provider).has_batches):
        which = "is a plugin, and has" if plugin_for(provider) else "has, on this route,"
        fix = "Run this model without --batch."
        raise InputError(f"its provider {which} no batch API", where=model.model, fix=fix)


def check_request(request: Request) -> None:
    """Raise `InputError` for an image that the model refuses, or a request a plugin cannot take.

    A plugin takes only text, from the user and the model in turn.
    """
    if not plugin_for(request.model.provider):
        check_images(request)
    elif request.tools or not all(
        message.is_text and message.role == ("user", "assistant")[number % 2]
        for number, message in enumerate(request.messages)
    ):
        raise InputError(
            "its provider is a plugin, which takes no images or tools: only text, "
            "from the user and the model in turn",
            where=request.model.model,
            fix="Leave this model out, or reach it through one of the three APIs.",
        )


class _Plugin:
    """Wraps a plugin's `ModelClient`, so that it too gives a valid answer or a `CallError`."""

    def __init__(self, model: ModelSpec) -> None:
        plugin = plugin_for(model.provider)
        assert plugin
        try:
            make: Callable[[ModelSpec], ModelClient] = plugin.load()
        except (ImportError, AttributeError) as error:
            cause = f"its plugin {plugin.value} cannot be loaded ({error})"
            fix = "Reinstall the package that provides it."
            raise InputError(cause, where=model.model, fix=fix) from None
        self._client = make(model)

    def complete(self, request: Request) -> ModelResponse:
        """Make one call through the plugin, and check what it returns."""
        try:
            check_request(request)
        except InputError as error:
            raise CallError("fail_cell", "bad_request", str(error)) from None
        texts = tuple(message.text for message in request.messages)
        plain = ModelRequest(request.model, texts, request.system, request.schema)
        try:
            # It could return what no reader of the log would accept.
            return _decode_response(msgspec.json.encode(self._client.complete(plain)))
        except CallError:
            raise
        except Exception as error:
            message = client_fault(request.model, error)
            raise CallError("fail_cell", "client_fault", message, maybe_billed=True) from None


def client_fault(model: ModelSpec, error: Exception) -> str:
    """Return a message for a client's crash. It names only the type: the text may hold a key."""
    return f"the client for {model.provider} failed with {type(error).__name__}"
