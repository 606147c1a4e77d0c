"""A provider's batch API: many requests in, at half price, and their results within a day."""

from collections.abc import Container, Iterator, Sequence
from typing import Protocol

from panoptes.core.errors import InputError
from panoptes.core.exchange import ModelRequest
from panoptes.core.models import ModelSpec
from panoptes.providers.batching.states import BatchState, Result, Sighting
from panoptes.providers.endpoints import endpoint_for, plugin_for
from panoptes.providers.options import check_options


class BatchClient(Protocol):
    """Each method makes one attempt, and raises only `CallError`.

    A batch is known by a `token` of our own until the provider has given it an id. Its requests
    are known by their positions.
    """

    most_requests: int
    most_bytes: int

    def line(self, token: str, position: int, request: ModelRequest) -> bytes:
        """One request as `submit` takes it. Its length counts against `most_bytes`."""
        ...

    def newest(self) -> str | None:
        """The id of the account's latest batch. Note it before submitting, for `find`."""
        ...

    def submit(self, token: str, lines: Sequence[bytes]) -> str:
        """The new batch's id. After an error with `maybe_billed`, the batch may exist."""
        ...

    def find(
        self, token: str, size: int, after: str | None, known: Container[str] = ()
    ) -> Sighting | None:
        """Look for a batch whose id was never noted, among those newer than `after`."""
        ...

    def poll(self, batch_id: str) -> BatchState: ...

    def results(self, state: BatchState, token: str) -> Iterator[Result]:
        """The outcomes of an ended batch, in any order. Raises if an answer is missing."""
        ...

    def cancel(self, batch_id: str) -> None:
        """Ask for an early end. What was answered by then is still billed, and has results."""
        ...


def check_batches(model: ModelSpec) -> None:
    if plugin_for(model.provider):
        raise InputError(
            "its provider is a plugin, and has no batch API",
            where=model.model,
            fix="Run this model without --batch.",
        )


def batch_client_for(model: ModelSpec) -> BatchClient:
    """Raises `InputError` for a missing key or address, or a provider that is a plugin."""
    check_options(model)
    check_batches(model)
    endpoint = endpoint_for(model.provider)
    if model.resolved_api == "messages":
        from panoptes.providers.batching.anthropic import AnthropicBatches

        return AnthropicBatches(model, endpoint)
    from panoptes.providers.batching.openai import OpenAIBatches

    return OpenAIBatches(model, endpoint)
