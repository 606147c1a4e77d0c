"""The client for a model: one of ours, or one that another package registers."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from threading import RLock
from typing import Protocol

import msgspec

from panoptes.core.errors import InputError
from panoptes.core.exchange import ModelRequest, ModelResponse
from panoptes.core.models import ModelSpec
from panoptes.providers.endpoints import check_environment, endpoint_for, plugin_for
from panoptes.providers.options import check_options


class ModelClient(Protocol):
    def complete(self, request: ModelRequest) -> ModelResponse:
        """Make one attempt, blocking. Safe on threads and greenlets; raises only `CallError`."""
        ...


_clients: dict[Hashable, ModelClient] = {}
_making = RLock()


def client_for(model: ModelSpec) -> ModelClient:
    """The shared client for `model`. Raises `InputError` as `check_model` does."""
    check_options(model)
    if plugin_for(model.provider):
        return _shared(msgspec.json.encode(model), lambda: _from_plugin(model))
    from panoptes.providers.live import LiveClient

    route = (endpoint_for(model.provider), model.resolved_api)
    return _shared(route, lambda: LiveClient(*route))


def check_model(model: ModelSpec) -> None:
    """Raise `InputError` for a missing key or address, or a refused option. Imports no SDK."""
    check_options(model)
    check_environment(model.provider)


def warm_up(provider: str) -> None:
    """Do the slow imports for the provider's usual API now, rather than in the first call."""
    if plugin_for(provider):
        return
    with suppress(InputError):  # it is raised again to whoever makes a call
        client_for(ModelSpec(f"{provider}/"))


def _shared(key: Hashable, make: Callable[[], ModelClient]) -> ModelClient:
    if key not in _clients:
        with _making:  # a thousand first calls must not build a thousand clients
            if key not in _clients:
                _clients[key] = make()
    return _clients[key]


def _from_plugin(model: ModelSpec) -> ModelClient:
    plugin = plugin_for(model.provider)
    assert plugin
    try:
        make: Callable[[ModelSpec], ModelClient] = plugin.load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"its plugin {plugin.value} cannot be loaded ({error})",
            where=model.model,
            fix="Reinstall the package that provides it.",
        ) from None
    return make(model)
