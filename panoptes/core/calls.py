"""A call: the engine's unit of work. Subjects, model coders and monitors all make these."""

from typing import Literal

from msgspec import Struct

from panoptes.core.messages import Request
from panoptes.core.messages import Schema as Schema

Level = bool | int | float | str
Params = dict[str, Level]
LogName = Literal["responses", "coders"]


class Labels(Struct, frozen=True, omit_defaults=True):
    """What a call is about. The engine copies these to the log, and does not read them."""

    vignette_id: str
    family: str = ""
    params: Params = {}
    epoch: int = 0
    turn: int = 0


class Call(Request, frozen=True, omit_defaults=True, kw_only=True):
    """One request, with the id under which its answer is logged."""

    id: str
    labels: Labels
    log: LogName = "responses"
    last_id: str | None = None  # of its conversation's last turn, if that is another call

    @property
    def cell_id(self) -> str:
        """The name under which a failure of this call counts against its cell."""
        return self.last_id or self.id

    @property
    def prompt(self) -> str:
        return self.messages[-1].text
