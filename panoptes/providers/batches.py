"""A provider's batch API: many requests in, at half price, and their results within a day."""

from collections.abc import Container, Iterator, Sequence
from typing import Protocol

from panoptes.core.messages import Request
from panoptes.providers.batching.states import BatchState, Result, Sighting


class BatchClient(Protocol):
    """Each method makes one attempt, and raises only `CallError`.

    A batch is known by a `token` of our own until the provider has given it an id. Its requests
    are known by their positions.
    """

    most_requests: int
    most_bytes: int

    def line(self, token: str, position: int, request: Request) -> bytes:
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
