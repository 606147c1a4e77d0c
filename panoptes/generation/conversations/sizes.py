"""A bound on the size of a conversation's requests, for the budget, before they are written."""

from panoptes.core.messages import Image, Message, Part, Request, Schema, Tool
from panoptes.core.models import ModelSpec
from panoptes.core.sources import Bound
from panoptes.providers.pricing import max_input_tokens

_ANY = ModelSpec("")
_BYTES_PER_TOKEN = 4
_LIKELY_UNWRITTEN = 200  # tokens, of a prompt or a tool's result that is yet to be rendered


def size_of(*parts: Part) -> int:
    """The most tokens that text can take as one message: its bytes, and a few to mark it."""
    return max_input_tokens(Request(_ANY, (Message("user", parts),))) - max_input_tokens(
        Request(_ANY, ())
    )


FRAMING = size_of("")


class Size:
    """The most and the likely tokens of a history, and its images."""

    def __init__(
        self,
        model: ModelSpec,
        system: str | None,
        prelude: tuple[str, ...] = (),
        tools: tuple[Tool, ...] = (),
    ) -> None:
        self._model, self._system, self._prelude, self._tools = model, system, prelude, tools
        self.forget()

    def forget(self) -> None:
        self._most = sum(map(size_of, self._prelude))
        self._likely = self._most // _BYTES_PER_TOKEN
        self._images: tuple[Image, ...] = ()

    def add(self, most: int, images: tuple[Image, ...] = ()) -> None:
        self._most += most
        self._likely += most // _BYTES_PER_TOKEN
        self._images += images

    def add_unwritten(self, max_bytes: int) -> None:
        self._most += max_bytes + FRAMING
        self._likely += min(max_bytes // _BYTES_PER_TOKEN, _LIKELY_UNWRITTEN)

    def add_answer(self, message: Message | None = None) -> None:
        """Sent back as input, an answer can take up to twice the tokens that it was written in."""
        most = 2 * self._model.max_tokens + FRAMING
        if message:
            self.add(min(most, size_of(*message.parts)))
        else:
            self._most += most
            self._likely += self._model.max_tokens // 2

    def bound(self, schema: Schema | None) -> Bound:
        messages = (Message("user", self._images),)
        return Bound(
            self._model,
            messages,
            self._system,
            schema,
            self._tools,
            max_input_tokens=self._most,
            likely_tokens=self._likely,
        )
