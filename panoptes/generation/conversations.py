"""A sweep's cell: one vignette's turns, put to one model in one epoch."""

from msgspec import Struct

from panoptes.core.calls import Call, Labels, Params
from panoptes.core.messages import Request, Schema, dialogue
from panoptes.core.models import ModelSpec
from panoptes.core.records import ResponseRecord
from panoptes.core.sources import Log, Remaining


def ends_conversation(record: ResponseRecord) -> bool:
    """Providers refuse a history with an empty message, and we invent no turn for a model."""
    return not record.response.strip()


class Turn(Struct, frozen=True, gc=False):
    """One prompt, and the id under which its answer is logged."""

    response_id: str
    prompt: str
    schema: Schema | None = None


class Conversation(Struct, frozen=True):
    """Each turn is asked with the logged answers to those before it."""

    model: ModelSpec
    turns: tuple[Turn, ...]
    vignette_id: str
    system: str | None = None
    family: str = ""
    params: Params = {}
    epoch: int = 0

    @property
    def id(self) -> str:
        return self.turns[-1].response_id

    def remaining(self, log: Log) -> Remaining:
        ids = [turn.response_id for turn in self.turns]
        logged = tuple(id_ for id_ in ids if id_ in log)
        if self.id in logged:
            return Remaining(logged)
        due = next(number for number, id_ in enumerate(ids) if id_ not in logged)
        records = [log[id_] for id_ in ids[:due]]
        if any(map(ends_conversation, records)):
            return Remaining(logged, ended_early="an answer was empty")
        answers = [record.response for record in records]
        texts: list[str] = []
        requests = []
        for number, turn in enumerate(self.turns):
            texts.append(turn.prompt)
            if number >= due:
                requests.append(Request(self.model, dialogue(*texts), self.system, turn.schema))
            texts.append(answers[number] if number < due else "")
        first, *later = requests
        call = Call(
            self.model,
            first.messages,
            self.system,
            first.schema,
            id=ids[due],
            labels=Labels(self.vignette_id, self.family, self.params, self.epoch, due),
            last_id=self.id if later else None,
        )
        return Remaining(logged, call, tuple(later))
