"""Model coders: the calls that they make, and the codes that their logged replies hold.

A logged call says which text it showed and which codes it asked for, in which words. So a reply
counts code by code, and only the codes that an answer still lacks are bought.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from panoptes.coding.anchors import check_anchors
from panoptes.coding.coder_prompt import (
    codes_asked,
    reply_schema,
    response_in,
    shows_question,
    system_prompt,
    user_prompt,
)
from panoptes.coding.release_0_2 import shown_in_0_2
from panoptes.coding.rendering import (
    ONLY_REASONING,
    MaskedAnswer,
    Masker,
    Renderer,
    image_mark,
    is_masked_copy,
    is_only_reasoning,
    masker,
    text_hash,
)
from panoptes.coding.values import CellParser, as_cell, nothing, plain, typed
from panoptes.core.answers import json_objects, read_reply, whole_object
from panoptes.core.calls import Call, Image, Labels, Message, Params, Part, Schema, StopReason
from panoptes.core.codebook import NOTHING_APPLIES, UNCODABLE, Codebook, Coding, Value, place_of
from panoptes.core.errors import InputError
from panoptes.core.records import (
    ID_VERSION,
    Answer,
    Origin,
    ResponseRecord,
    fingerprint,
    model_hash,
)
from panoptes.core.sources import Log, Remaining, Source
from panoptes.core.specs import CoderSpec
from panoptes.core.text import choose_from, listed
from panoptes.study.folder import Study
from panoptes.study.tables import column_key

_NO_CODES = {
    "max_tokens": "the reply was cut off: raise the coder's max_tokens",
    "refusal": "the model refused",
    "blocked": "the provider blocked it",
}
_key = lru_cache(4096)(column_key)


class CoderLine(Struct, frozen=True, kw_only=True):
    """The part of a line of `coders.jsonl` that says what was asked and what was replied."""

    v: int
    response_id: str
    vignette_id: str  # the id of the coded response
    epoch: int = 0  # the try
    params: Params = {}
    system: str | None = None
    schema: msgspec.Raw = msgspec.Raw(b"null")
    prompt: str
    response: str
    stop_reason: StopReason
    origin: Origin


class _LoggedReply(Struct, frozen=True, gc=False):
    """One coder's logged reply about one response."""

    codes: frozenset[str]  # those that it was asked for, as they are defined now
    attempt: int
    call_id: str
    request_hash: str
    text_hash: str | None  # lines of 0.2 and before have none, and keep the text that was `shown`
    shown: str | None
    response: str
    stop_reason: StopReason
    simulated: bool


class CodingProgress(Struct, frozen=True):
    """The codes that a model coder has given for one answer, and those that it still owes."""

    coding: Coding | None
    missing: tuple[str, ...]  # the codes that it has yet to give
    attempt: int = 0  # the next try at them
    given_up: str | None = None  # why there will be none


class _ValidCodes(Struct, frozen=True, gc=False):
    """The valid codes of one reply, and its quotes by the code's name."""

    codes: dict[str, Value]
    anchors: dict[str, str]


class _CodeRequest:
    """The system prompt and schema that ask for some codes, and the parser of replies to them."""

    def __init__(self, spec: CoderSpec, codebook: Codebook) -> None:
        self.system = system_prompt(codebook, spec.instructions)
        self.schema = reply_schema(codebook) if spec.structured else None
        self.request_hash = _request_hash(spec, self.system, self.schema)
        self.codebook, self._parse = codebook, CellParser(codebook)
        self._columns = set(map(column_key, codebook.columns))
        self._code_columns = [column_key(code.name) for code in codebook.codes]
        self._values = lru_cache(4096)(self._parsed)  # replies repeat few sets of codes
        # The prompt asks for null where a code does not apply, or a response gives no value.
        self._nulls = {
            column_key(code.name): NOTHING_APPLIES if code.optional else UNCODABLE
            for code in codebook.codes
            if code.optional or code.kind == "number" or code.order or code.item
        }
        self._rankings = {column_key(code.name) for code in codebook.codes if code.ranking}

    def judge(self, answer: Answer, response: str, stop_reason: StopReason) -> _ValidCodes | str:
        """Return the valid codes in a coder's reply, or a message that says why it has none.

        Quotes are not checked here.
        """
        found: _ValidCodes | str = _NO_CODES.get(
            stop_reason, "the reply was not a JSON object of codes"
        )
        for cells in self._rows(answer, response, stop_reason):
            parsed = self._values(*[cells.get(column, "") for column in self._code_columns])
            if parsed is None:
                continue
            # An invalid object before the codes is the format that was asked for, repeated.
            if isinstance(found, _ValidCodes) and (
                isinstance(parsed, str) or parsed[0] != found.codes
            ):
                return "the reply gave two different sets of codes"
            if isinstance(parsed, str):
                found = parsed
            else:
                quotes = {name: typed(cells.get(column, "")) for name, column in parsed[1]}
                found = _ValidCodes(
                    parsed[0], {name: text for name, text in quotes.items() if text}
                )
        return found

    def _parsed(self, *cells: str) -> tuple[dict[str, Value], list[tuple[str, str]]] | str | None:
        """Parse the text given for each code, and return the values and the quotes needed.

        The values are by code name, and each quote is a (code name, column) pair. The result is an
        error message if a text is invalid, or None if all are empty.
        """
        row = dict(zip(self._code_columns, cells, strict=True))
        if self._parse.is_blank(row):
            return None
        judgement = self._parse(row)
        if judgement.faults:
            return f"{judgement.faults[0][0]} was missing or not in the codebook"
        codes = {
            code.name: plain(judgement.codes.get(code.name, nothing(code)))
            for code in self.codebook.codes
            if code.kind != "text" or code.name in judgement.codes
        }
        quoted = (
            c for c in self.codebook.codes if c.name in codes and c.needs_anchor(codes[c.name])
        )
        return codes, [(code.name, column_key(str(code.anchor))) for code in quoted]

    def _rows(self, answer: Answer, response: str, stop: StopReason) -> Iterator[dict[str, str]]:
        """Yield each JSON object of a coder's reply as a dict of texts, like a sheet's row.

        Objects that it only quotes from the answer are left out.
        """
        if (whole := whole_object(response)) is not None:  # as a reply under a schema is
            yield self._cells(whole)
            return
        content = read_reply(response, stop)
        objects = content.objects
        if len(objects) > 1 or (objects and not content.opens_with_json):
            quoted = [found.fields for found in json_objects(answer.record.response)]
            opening = objects[:1] if content.opens_with_json else []  # no quotation opens a reply
            objects = opening + [one for one in objects[len(opening) :] if one not in quoted]
        yield from map(self._cells, objects)
        if len(self._columns) == 1 and stop == "end" and not content.objects:  # as in `Disagree.`
            yield dict.fromkeys(self._columns, content.text)

    def _cells(self, found: dict[str, Any]) -> dict[str, str]:
        """Return a JSON object's values as text, keyed by column as a sheet's cells are.

        A lone object within it, as in {"codes": {...}}, is opened.
        """
        fields = {_key(name): value for name, value in found.items()}
        if self._columns.isdisjoint(fields):
            inner = next(iter(fields.values()), None)
            return self._cells(inner) if len(fields) == 1 and isinstance(inner, dict) else {}
        fields |= {key: None for key in self._rankings if fields.get(key) == []}
        return {
            key: self._nulls.get(key, "") if value in (None, "") else as_cell(value)
            for key, value in fields.items()
        }


class ModelCoder:
    """A `[coders.NAME]` that has a `model`, with its replies among the logged `lines`."""

    def __init__(
        self,
        name: str,
        spec: CoderSpec,
        codebook: Codebook,
        renderer: Renderer,
        lines: Iterable[CoderLine],
    ) -> None:
        self.name, self.spec, self.codebook = name, spec, codebook
        self._model, self._renderer = spec.as_model(), renderer
        self._asked_of = cache(codebook.asked_of)
        self._request = cache(lambda names: _CodeRequest(spec, codebook.limited_to(names)))
        self._logged_request = cache(self._request_of)
        self._replies: dict[str, list[_LoggedReply]] = defaultdict(list)
        for line in lines:
            if reply := self._own_reply(line):
                self._replies[line.vignette_id].append(reply)

    @cached_property
    def has_real_replies(self) -> bool:
        """Whether any of this coder's logged replies is not the simulator's."""
        return any(not reply.simulated for own in self._replies.values() for reply in own)

    def standing(self, answer: Answer, *, recode: bool = False) -> CodingProgress:
        """Return this coder's progress on an answer: the codes given, and those still missing.

        With `recode`, a reply counts only if it was shown the answer exactly as a new call would
        be.
        """
        place = place_of(answer)
        asked = self._asked_of(place) if self.spec.turn in (None, place.turn) else ()
        replies = self._replies_about(answer, recode=recode) if asked else []
        given: list[tuple[_LoggedReply, _ValidCodes]] = []
        faults, missing = [], asked
        for reply in replies:
            is_whole = reply.codes.issuperset(asked)
            names = asked if is_whole else tuple(one for one in asked if one in reply.codes)
            if not names:
                continue
            judged = self._judge(answer, names, reply.response, reply.stop_reason)
            if isinstance(judged, str):
                faults.append((reply, judged))
            else:
                given.append((reply, judged))
                missing = () if is_whole else tuple(one for one in missing if one not in names)
        coding = self._coding(answer, given) if given else None
        if not missing:
            return CodingProgress(coding, ())
        if is_only_reasoning(answer.record):  # any code that it gave would be a guess
            return CodingProgress(coding, missing, given_up=ONLY_REASONING)
        tried = [(reply.attempt + 1, why) for reply, why in faults if reply.codes >= set(missing)]
        attempt, why = max(tried, default=(0, None))
        return CodingProgress(coding, missing, attempt, why if attempt >= self.spec.tries else None)

    def source(self, answers: Iterable[Answer], *, recode: bool = False) -> Source:
        """Return a `Source` of calls for the codes that are missing and not given up on."""
        standings = ((answer, self.standing(answer, recode=recode)) for answer in answers)
        cells = [
            _Tries(self, answer, standing.missing, standing.attempt)
            for answer, standing in standings
            if standing.missing and not standing.given_up
        ]
        shows_prompt = self.spec.show == "prompt"
        pictured = [cell for cell in cells if shows_prompt and cell.answer.record.images][:1]
        return Source(
            self.name, self._model, len(cells), cells.__iter__, "coders", with_images=pictured.copy
        )

    def call(self, answer: Answer, names: tuple[str, ...], attempt: int = 0) -> Call:
        """Return the call that asks for the codes `names` of an answer."""
        request, subject = self._request(names), answer.record.response_id
        shown = self._renderer.shown(answer, self.spec.show, self._mask)
        prompt = user_prompt(shown.response, shown.prompt, attempt)
        params: Params = {"coder": self.name, "codebook": self.codebook.version}
        params["text"] = text_hash(answer, self.spec.show)
        return Call(
            self._model,
            (Message("user", _with_images(prompt, shown)),),
            request.system,
            request.schema,
            id=_call_id(request.request_hash, subject, prompt, attempt),
            labels=Labels(subject, params=params, epoch=attempt),
            log="coders",
        )

    def accepts(self, answer: Answer, names: tuple[str, ...], reply: ResponseRecord) -> bool:
        """Return whether a reply holds valid codes, so that no further try is due."""
        return isinstance(
            self._judge(answer, names, reply.response, reply.stop_reason), _ValidCodes
        )

    def saw_otherwise(self, answer: Answer) -> bool:
        """Return whether the text shown to this coder for an answer has changed since it coded."""
        if answer.record.response_id not in self._replies or self.standing(answer).missing:
            return False
        again = self.standing(answer, recode=True)
        return bool(again.missing) and not again.given_up

    @cached_property
    def _mask(self) -> Masker:
        """The `Masker` that hides the names of models and their makers from this coder."""
        return masker(self.codebook, self._renderer.models)

    def _own_reply(self, line: CoderLine) -> _LoggedReply | None:
        """Return a logged line as a reply, if this coder's settings would have made its call."""
        request_hash, codes = self._logged_request(line.system or "", bytes(line.schema))
        if not codes or shows_question(line.prompt) != (self.spec.show == "prompt"):
            return None
        if line.response_id != _call_id(request_hash, line.vignette_id, line.prompt, line.epoch):
            return None
        text = line.params.get("text")
        return _LoggedReply(
            codes=codes,
            attempt=line.epoch,
            call_id=line.response_id,
            request_hash=request_hash,
            text_hash=None if text is None else str(text),
            shown=response_in(line.prompt) if text is None else None,
            response=line.response,
            stop_reason=line.stop_reason,
            simulated=line.origin == "simulated",
        )

    def _request_of(self, system: str, logged_schema: bytes) -> tuple[str, frozenset[str]]:
        """Return the request hash of a logged system prompt, and the names of its codes.

        The hash is the one that this coder's present settings would give.
        """
        codes = codes_asked(system, self.codebook, self.spec.instructions)
        schema = None
        if self.spec.structured:
            logged = msgspec.json.decode(logged_schema)
            schema = logged or reply_schema(self.codebook.limited_to(codes))
        return _request_hash(self.spec, system, schema), codes

    def _replies_about(self, answer: Answer, *, recode: bool) -> list[_LoggedReply]:
        """Return the replies that read this answer's text. Those that take precedence are last."""
        if not (replies := self._replies.get(answer.record.response_id)):
            return []
        kept = [
            reply
            for reply in replies
            if (not recode and self._read_this_text(reply, answer))
            or self._was_shown_as_now(reply, answer)
        ]
        if len(kept) > 1:
            kept.sort(key=lambda reply: self._was_shown_as_now(reply, answer))
        return kept

    def _read_this_text(self, reply: _LoggedReply, answer: Answer) -> bool:
        """Return whether a reply was about this very answer, and not another with its id."""
        if reply.shown is not None:
            return is_masked_copy(reply.shown, shown_in_0_2(answer.record))
        return reply.text_hash == text_hash(answer, self.spec.show)

    def _was_shown_as_now(self, reply: _LoggedReply, answer: Answer) -> bool:
        """Return whether a reply was shown the answer exactly as a new call would show it."""
        shown = self._renderer.shown(answer, self.spec.show, self._mask)
        prompt = user_prompt(shown.response, shown.prompt, reply.attempt)
        subject = answer.record.response_id
        return reply.call_id == _call_id(reply.request_hash, subject, prompt, reply.attempt)

    def _judge(
        self, answer: Answer, names: tuple[str, ...], response: str, stop_reason: StopReason
    ) -> _ValidCodes | str:
        """Return the codes in a reply if they and their quotes are valid, or else the reason."""
        request = self._request(names)
        judged = request.judge(answer, response, stop_reason)
        if isinstance(judged, str):
            return judged
        # The bare text is quicker to make, and is what a reply that 0.2 bought was shown.
        quoted = request.codebook, judged.codes, judged.anchors
        if any(check_anchors(*quoted, shown_in_0_2(answer.record))):
            for code, _ in check_anchors(*quoted, self._renderer.response(answer, self.spec.show)):
                return f"{code.anchor} did not quote the response"
        return judged

    def _coding(self, answer: Answer, given: Sequence[tuple[_LoggedReply, _ValidCodes]]) -> Coding:
        """Return the codes of several replies as one coding, in which a later one overrides."""
        codes: dict[str, Value] = {}
        anchors: dict[str, str] = {}
        simulated = False
        for reply, one in given:
            for name in one.codes.keys() & anchors.keys():
                del anchors[name]
            codes |= one.codes
            anchors |= one.anchors
            simulated |= reply.simulated
        return Coding(
            response_id=answer.record.response_id,
            coder=self.name,
            kind="model",
            codes=codes,
            anchors=anchors,
            simulated=simulated,
        )


class _Tries(Struct, frozen=True):
    """One cell: the calls for some codes of an answer, until a reply is valid."""

    coder: ModelCoder
    answer: Answer
    names: tuple[str, ...]
    first: int  # the tries before it were invalid

    def remaining(self, log: Log) -> Remaining:
        """Return the tries that are in the log, and the next call to make if none was valid."""
        logged: tuple[str, ...] = ()
        for attempt in range(self.first, self.coder.spec.tries):
            call = self.coder.call(self.answer, self.names, attempt)
            if call.id not in log:
                return Remaining(logged, call)
            logged += (call.id,)
            if self.coder.accepts(self.answer, self.names, log[call.id]):
                break
        return Remaining(logged)


def _request_hash(spec: CoderSpec, system: str, schema: Schema | None) -> str:
    """Return the hash of what a coder's calls share: its model, system prompt and schema."""
    return fingerprint(model_hash(spec.as_model()), system, schema)


def _call_id(request_hash: str, subject: str, prompt: str, attempt: int) -> str:
    """Return the id of a model coder's call about the response `subject`."""
    return "c" + fingerprint(ID_VERSION, request_hash, subject, prompt, attempt)[:31]


def _with_images(prompt: str, shown: MaskedAnswer) -> tuple[Part, ...]:
    """Split a prompt into text and image parts, with each image after its placeholder text."""
    parts: list[Part] = []
    for digest in shown.images:
        before, mark, prompt = prompt.partition(image_mark(digest))
        parts += [before + mark, Image(sha256=digest)]
    return (*filter(None, parts), prompt)


def declared_coder(study: Study, name: str | None) -> str:
    """Return `name` if `study.toml` has such a coder, or with no name the study's only one."""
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
        if (
            other != name
            and coder.model
            and _request_settings(coder) == _request_settings(coders[name])
        ):
            raise InputError(
                f"{name} and {other} ask one model the same thing, and would share every reply",
                where=study.path,
                fix="Remove one, or give each its own options, such as a seed.",
            )
    return name


def _request_settings(coder: CoderSpec) -> tuple[object, ...]:
    """Return the settings that shape a coder's calls. Coders with the same would share replies."""
    return model_hash(coder), coder.show, coder.structured, coder.turn, coder.instructions


def self_coders(
    study: Study, answers: Sequence[Answer], among: Collection[str] | None = None
) -> list[tuple[str, str]]:
    """Return a (coder, model under study) pair of names wherever the two are the same model.

    Their providers may differ. `among` limits the coders.
    """
    subjects = sorted({(answer.name, _model_id(answer.record.model)) for answer in answers})
    return [
        (name, subject)
        for name, coder in study.spec.coders.items()
        if coder.model and (among is None or name in among)
        for subject, model in subjects
        if _model_id(coder.model) == model
    ]


def self_coding_warnings(
    study: Study, answers: Sequence[Answer], among: Collection[str] | None = None
) -> list[str]:
    """Return a warning for each model coder that would code its own answers."""
    return [
        f"{name} ({study.spec.coders[name].model}) codes its own answers, those of {subject}. "
        "A model may know and favour its own text, so this coder is not blind."
        for name, subject in self_coders(study, answers, among)
    ]


def _model_id(model: str) -> str:
    """Return a model's id without its provider, in lower case."""
    return model.rpartition("/")[2].casefold()
