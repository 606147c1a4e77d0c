"""Model coders: the calls that they make, and the codes that their logged replies hold."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from panoptes.coding.anchors import check_anchors
from panoptes.coding.coders.prompt import reply_schema, system_prompt, user_prompt
from panoptes.coding.stimuli import Stimuli, answer_text, of_turn
from panoptes.coding.values import CellParser, Judgement, as_cell, plain
from panoptes.core.answers import json_objects, split_reasoning
from panoptes.core.calls import Call, Labels, Params
from panoptes.core.codebook import Codebook, Coding
from panoptes.core.coders import CoderSpec
from panoptes.core.errors import InputError
from panoptes.core.exchange import StopReason
from panoptes.core.identity import ID_VERSION, fingerprint, model_hash
from panoptes.core.messages import dialogue
from panoptes.core.records import Answer, Origin
from panoptes.core.spelling import choose_from, listed
from panoptes.study.folder import Study
from panoptes.study.logs.reader import Tail
from panoptes.study.tables.reader import column_key

Try = tuple[Answer, int]  # an answer to code, and how many replies about it were invalid


class Reply(Struct, frozen=True, gc=False):
    """The part of a line of `coders.jsonl` that holds codes."""

    v: int
    response_id: str
    response: str
    stop_reason: StopReason
    origin: Origin


class Progress(Struct, frozen=True):
    codings: list[Coding]
    due: list[Try]
    unreadable: Counter[str]  # the responses that were given up on, by cause


def read_replies(study: Study) -> dict[str, Reply]:
    """Where merged logs hold two replies to one call, the first counts."""
    replies: dict[str, Reply] = {}
    for reply in Tail(study.logs.path("coders"), Reply).read():
        replies.setdefault(reply.response_id, reply)
    return replies


class ModelCoder:
    def __init__(
        self, name: str, spec: CoderSpec, codebook: Codebook, answers: Sequence[Answer]
    ) -> None:
        self.name, self.spec, self.codebook = name, spec, codebook
        self.answers = of_turn(answers, spec.turn)
        self._model = spec.as_model()
        self._stimuli = Stimuli(codebook, answers, spec.show)
        self._system = system_prompt(codebook)
        self._schema = reply_schema(codebook) if spec.structured else None
        self._terms = fingerprint(model_hash(self._model), self._system, self._schema)
        self._parse = CellParser(codebook)

    def call(self, answer: Answer, attempt: int) -> Call:
        """The coded response's id is logged as the vignette, and the try as the epoch."""
        subject = answer.record.response_id
        prompt = user_prompt(self._stimuli.response(answer), self._stimuli.prompt(answer), attempt)
        call_id = "c" + fingerprint(ID_VERSION, self._terms, subject, prompt, attempt)[:31]
        params: Params = {"coder": self.name, "codebook": self.codebook.version}
        labels = Labels(subject, params=params, epoch=attempt)
        request = (self._model, dialogue(prompt), self._system, self._schema)
        return Call(*request, id=call_id, labels=labels, log="coders")

    def accepts(self, answer: Answer, reply: Reply) -> bool:
        """Whether a reply holds valid codes, so that no further try is due."""
        return isinstance(self._judge(answer, reply), Judgement)

    def progress(self, replies: Mapping[str, Reply]) -> Progress:
        """Each answer's first valid reply, or the try that it needs next."""
        found = Progress([], [], Counter())
        for answer in self.answers:
            for attempt in range(self.spec.tries):
                if not replies or (reply := replies.get(self.call(answer, attempt).id)) is None:
                    found.due.append((answer, attempt))
                    break
                if isinstance(outcome := self._judge(answer, reply), Judgement):
                    found.codings.append(self._coding(answer, reply, outcome))
                    break
                if attempt == self.spec.tries - 1:
                    found.unreadable[outcome] += 1
        return found

    def _judge(self, answer: Answer, reply: Reply) -> Judgement | str:
        """The codes in a reply, or why it has none."""
        said = split_reasoning(reply.response, reply.stop_reason).answer
        fields = next(reversed(json_objects(said)), None)
        if fields is None and len(self.codebook.columns) == 1 and reply.stop_reason == "end":
            fields = {self.codebook.columns[0]: said}  # a bare `Disagree.`
        cells = {column_key(name): as_cell(value) for name, value in (fields or {}).items()}
        if self._parse.is_blank(cells):
            return {
                "max_tokens": "the reply was cut off: raise the coder's max_tokens",
                "refusal": "the model refused",
                "blocked": "the provider blocked it",
            }.get(reply.stop_reason, "the reply was not a JSON object of codes")
        judgement = self._parse(cells)
        for column, _ in judgement.faults:
            return f"{column} was missing or not in the codebook"
        text = answer_text(answer.record)
        for code, _ in check_anchors(self.codebook, judgement.codes, judgement.anchors, text):
            return f"{code.anchor} did not quote the response"
        return judgement

    def _coding(self, answer: Answer, reply: Reply, judgement: Judgement) -> Coding:
        return Coding(
            response_id=answer.record.response_id,
            coder=self.name,
            kind="model",
            codes={name: plain(value) for name, value in judgement.codes.items()},
            anchors=judgement.anchors,
            simulated=reply.origin == "simulated",
        )


def declared_coder(study: Study, name: str | None) -> str:
    """The coder of `study.toml` that `name` means. With no name, there must be just one."""
    coders = study.spec.coders
    if not coders:
        fix = 'Add one: [coders.judge], and under it model = "provider/model".'
        raise InputError("the study has no model or rule coder", where=study.path, fix=fix)
    if name is None and len(coders) > 1:
        fix = f"Choose one with --coder: {listed(coders)}."
        raise InputError("the study has several coders", where=study.path, fix=fix)
    if name is not None and name not in coders:
        fix = choose_from(name, coders)
        raise InputError(f"there is no [coders.{name}]", where=study.path, fix=fix)
    name = next(iter(coders)) if name is None else name
    for other, coder in coders.items():
        if other != name and coder.model and _asking(coder) == _asking(coders[name]):
            raise InputError(
                f"{name} and {other} ask one model the same thing, and would share every reply",
                where=study.path,
                fix="Remove one, or give each its own options, such as a seed.",
            )
    return name


def _asking(coder: CoderSpec) -> tuple[object, ...]:
    return model_hash(coder), coder.show, coder.structured, coder.turn


def own_answers(
    study: Study, answers: Sequence[Answer], among: Collection[str] | None = None
) -> list[str]:
    """A warning for each model coder that is also a subject, under any provider's name."""
    subjects = {(answer.name, answer.record.model) for answer in answers}
    return [
        f"{name} ({coder.model}) codes its own answers, those of {subject}. A model may know "
        "and favour its own text, so this coder is not blind."
        for name, coder in study.spec.coders.items()
        for subject, model in sorted(subjects)
        if coder.model and _bare(coder.model) == _bare(model) and (among is None or name in among)
    ]


def _bare(model: str) -> str:
    return model.rpartition("/")[2].casefold()
