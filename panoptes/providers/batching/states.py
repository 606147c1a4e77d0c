"""What a provider says of a batch."""

from msgspec import Struct

from panoptes.core.exchange import ModelResponse
from panoptes.providers.errors import CallError

Result = tuple[int, ModelResponse | CallError]  # a request's position, and what became of it


class BatchState(Struct, frozen=True):
    id: str
    status: str  # in the provider's word
    ended: bool
    answered: int
    failed: int
    downloads: tuple[str, ...] = ()  # the routes of its results
    failure: CallError | None = None  # why the whole batch was turned down


class Sighting(Struct, frozen=True):
    """A batch that is, or may be, the one sought. Anthropic's can be told only once it ends."""

    batch_id: str
    certain: bool
