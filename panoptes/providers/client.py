"""The clients that call models: our own, and those that other packages register as plugins."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from threading import RLock
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import msgspec

from panoptes.core.errors import InputError
from panoptes.core.exchange import ModelRequest, ModelResponse
from panoptes.core.messages import Request
from panoptes.core.models import Api, ModelSpec
from panoptes.providers.apis.chat import CHAT
from panoptes.providers.apis.messages import MESSAGES, AnthropicBatches
from panoptes.providers.apis.openai_batches import OpenAIBatches
from panoptes.providers.apis.responses import RESPONSES
from panoptes.providers.batches import BatchClient
from panoptes.providers.endpoints import Endpoint, check_environment, endpoint_for, plugin_for
from panoptes.providers.errors import CallError
from panoptes.providers.options import check_options
from panoptes.providers.wire import Dialect

if TYPE_CHECKING:
    from panoptes.providers.session import Session
    from panoptes.providers.transport import HttpClient

T = TypeVar("T")

DIALECTS: dict[Api, Dialect] = {"messages": MESSAGES, "chat": CHAT, "responses": RESPONSES}

_decode_response = msgspec.json.Decoder(ModelResponse).decode


class ModelClient(Protocol):
    """What a plugin provides. Its messages are plain strings."""

    def complete(self, request: ModelRequest) -> ModelResponse:
        """Make one attempt, blocking. Safe on threads and greenlets; raises only `CallError`."""
        ...


Complete = Callable[[Request], ModelResponse]


class Providers:
    """The clients of one run or worker. All addresses and keys come from `env`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env
        self._endpoints: dict[str, Endpoint] = {}
        self._clients: dict[Hashable, Any] = {}
        self._http: dict[str, HttpClient] = {}
        self._making = RLock()

    def endpoint(self, provider: str) -> Endpoint:
        if provider not in self._endpoints:
            self._endpoints[provider] = endpoint_for(provider, self.env)
        return self._endpoints[provider]

    def check(self, provider: str) -> None:
        """Raise `InputError` for a missing key or address. Imports no SDK."""
        check_environment(provider, self.env)

    def client(self, model: ModelSpec) -> Complete:
        """The function that makes one attempt at a request. It raises only `CallError`."""
        check_options(model)
        if plugin_for(model.provider):
            return self._shared(msgspec.json.encode(model), lambda: _Plugin(model).complete)
        return self.session(model).complete

    def batch_client(self, model: ModelSpec) -> BatchClient:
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
        """The connection to the model's API, for a model that is not a plugin's."""
        endpoint, api = self.endpoint(model.provider), model.resolved_api

        def make() -> "Session":
            from panoptes.providers.session import Session
            from panoptes.providers.transport import HttpClient

            if model.provider not in self._http:  # its APIs and batches share their connections
                self._http[model.provider] = HttpClient(endpoint.origin, self.env)
            return Session(endpoint, api, DIALECTS[api], self._http[model.provider], self.env)

        return self._shared((model.provider, api), make)

    def _shared(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._clients:
            with self._making:  # a thousand first calls must not build a thousand clients
                if key not in self._clients:
                    self._clients[key] = make()
        client: T = self._clients[key]
        return client


def check_model(model: ModelSpec, *, batch: bool = False) -> None:
    """Raise `InputError` if the model cannot be called as its spec asks, whatever the key."""
    check_options(model)
    if batch and plugin_for(model.provider):
        fix = "Run this model without --batch."
        cause = "its provider is a plugin, and has no batch API"
        raise InputError(cause, where=model.model, fix=fix)


def check_request(request: Request) -> None:
    """Raise `InputError` if the request's model is served by a plugin that cannot take it."""
    if not plugin_for(request.model.provider):
        return
    if request.tools or not all(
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
    """Puts a `ModelClient` behind the same promises as our own clients."""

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
    """Names only the type: the text of an exception from a plugin may hold a key."""
    return f"the client for {model.provider} failed with {type(error).__name__}"
