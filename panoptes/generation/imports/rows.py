"""The answers in a table's rows: plain responses, conversations, or a provider's batch output."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.exchange import ModelResponse
from panoptes.core.identity import text_sha256
from panoptes.core.spelling import clipped, counted, listed
from panoptes.core.vignettes import Factor, spelling
from panoptes.generation.ids import family_token, vignette_id
from panoptes.generation.imports.columns import BATCH_FIELDS, Layout, read_columns
from panoptes.generation.imports.conversations import Exchange, Transcript, read_transcript
from panoptes.generation.imports.history import CellKey, History, comparable, content_hash
from panoptes.study.tables.formats import JSON_OBJECT, R_MISSING, json_value
from panoptes.study.tables.table import Row, column_key

_WHOLE_NUMBER = re.compile(r"([0-9]{1,9})([.,]0*)?")
# An API's whole reply, kept as text. Any other JSON may be a structured answer.
_REPLY = re.compile(r'\s*\{(?=.*"role": ?"assistant").*"(finish_reason|stop_reason|usage)":', re.S)


class AnswerRow(Struct, frozen=True, gc=False):
    number: int
    cell: CellKey
    params: Params
    epoch: int | None
    system: str | None
    turns: tuple[Exchange, ...]
    content: str  # its `content_hash`
    codes: dict[str, str]  # of its last turn, by the code's name


def is_batch_line(fields: Mapping[str, Any]) -> bool:
    """Whether this is a line of the results that OpenAI's or Anthropic's batch API returns."""
    match fields:
        case {"custom_id": _, "response": {"status_code": _}} | {
            "custom_id": _,
            "result": {"type": _},
        }:
            return True
        case {"custom_id": _, "error": dict()}:
            return fields.get("response") is None
    return False


class AnswerTable:
    """A table, read as `rows` of answers. Rows that hold no answer are named in `warnings`.

    A level that a `planned` factor also has takes its type from there. All others are text.
    """

    def __init__(
        self,
        path: Path,
        layout: Layout,
        planned: Mapping[str, Factor],
        history: History,
        *,
        is_batch: bool,
    ) -> None:
        self._layout, self._is_batch = layout, is_batch
        self._table, self._columns = read_columns(path, layout, history.levels, is_batch=is_batch)
        self._notes: dict[str, list[int]] = defaultdict(list)  # each with the rows that it is about
        self._cells: dict[tuple[str, ...], tuple[str, Params]] = {}
        self.warnings: list[str] = []
        said = [(row, text) for row in self._table.rows if (text := self._transcript(row))]
        kept = [row for row, _ in said]
        if not kept:
            raise InputError(f"no row has an answer. {' '.join(self._noted())}", where=path)
        self._versions = {one.reply.model_version for _, text in said for one in text.turns}
        spelt = {column_key(name): name for name in planned}
        self._factors = {spelt.get(name, name): key for name, key in self._columns.factors.items()}
        self._levels = {
            name: self._read_levels(name, kept, planned.get(name), history.levels.get(name, set()))
            for name in self._factors
        }
        self.rows = [self._answer(row, text) for row, text in said]
        used = {*self._columns.roles.values(), *self._factors.values()}
        self.warnings += [*self._noted(), *self._table.warnings(used, kept)]

    def _noted(self) -> Iterator[str]:
        for note, numbers in self._notes.items():
            rows = f"row{'s' if numbers[1:] else ''} {listed(list(map(str, numbers)), 5)}"
            yield note.replace("{}", f"{counted(len(numbers), 'row')} ({rows})", 1)

    def _transcript(self, row: Row) -> Transcript | None:
        """What was asked and answered, or `None` if the row stands for a failure."""
        roles = self._columns.roles
        if "messages" in roles:
            return self._conversation(row)
        if not (reply := self._batch_reply(row) if self._is_batch else self._response(row)):
            return None
        prompt = self._sound(row, roles["prompt"]) if "prompt" in roles else ""
        return Transcript(None, (Exchange(prompt, reply),))

    def _response(self, row: Row) -> ModelResponse | None:
        key = self._columns.roles["response"]
        text, caveat = row.cells[key], row.caveat(key)
        if caveat is JSON_OBJECT or (_REPLY.match(text) and json_value(text)):
            paths = sorted(_texts_in(json_value(text), key), key=lambda pair: -pair[1])
            raise InputError(
                "this is a JSON object or list, and not the text of an answer",
                where=self._table.where(row, key),
                fix="Name the field with the text, as in --response-column "
                f"{paths[0][0] if paths else key + '.NAME'}; or use --messages-column.",
            )
        if caveat and caveat.kind in ("missing", "error"):
            self._notes[f"Left out {{}} with no answer: {caveat.cause}."].append(row.number)
            return None
        return ModelResponse(text, "unknown", None)

    def _batch_reply(self, row: Row) -> ModelResponse | None:
        from panoptes.providers.batch_output import read_batch_line

        found = read_batch_line({key: json_value(row.cells.get(key, "")) for key in BATCH_FIELDS})
        if isinstance(found, str):
            self._notes[f"Left out {{}} with no answer: {found}."].append(row.number)
            return None
        return found[1]

    def _conversation(self, row: Row) -> Transcript | None:
        key = self._columns.roles["messages"]
        reply = self._response(row) if "response" in self._columns.roles else None
        last = reply.text if reply and reply.text else None
        text = read_transcript(row.cells[key], last, self._table.where(row, key))
        if not text.turns:
            self._notes["Left out {} in which the model never replies."].append(row.number)
            return None
        if text.is_open:
            self._notes["The last message has no reply, and is left out, in {}."].append(row.number)
        if text.has_media:
            self._notes["Parts that are not text are left out of {}."].append(row.number)
        return text

    def _read_levels(
        self, name: str, rows: list[Row], planned: Factor | None, logged: set[str]
    ) -> dict[str, Level]:
        """The level for each text in a factor's column, spelt as the study already spells it."""
        texts = dict.fromkeys(self._filled(row, self._factors[name]) for row in rows)
        typed = {spelling(level): level for level in planned.levels} if planned else {}
        others = defaultdict(list)
        for text in {*typed, *logged} - texts.keys():
            others[comparable(text)].append(text)
        levels, respelt = {}, []
        for text in texts:
            spelt = text
            if text.lower() in ("true", "false") and text not in typed and text.lower() in typed:
                spelt = text.lower()  # as Excel or pandas spell them
            elif text not in typed and text not in logged and len(others[comparable(text)]) == 1:
                spelt = others[comparable(text)].pop()
                respelt.append(f'"{clipped(text)}" as "{clipped(spelt)}"')
            levels[text] = typed.get(spelt, spelt)
        if respelt:
            self.warnings.append(f"{name} is read as the study spells it: {listed(respelt, 5)}.")
        return levels

    def _answer(self, row: Row, said: Transcript) -> AnswerRow:
        last = said.turns[-1].reply
        levels = tuple(self._filled(row, key) for key in self._factors.values())
        asked = (*filter(None, [said.system]), *(turn.prompt for turn in said.turns))
        if (key := levels or asked) not in self._cells:
            params = {n: self._levels[n][t] for n, t in zip(self._factors, levels, strict=True)}
            self._cells[key] = _cell_id(self._layout.family, params, "\0".join(asked)), params
        vignette, params = self._cells[key]
        texts = [text for turn in said.turns for text in (turn.prompt, turn.reply.text)]
        return AnswerRow(
            number=row.number,
            cell=(self._model(row, last), vignette),
            params=params,
            epoch=self._epoch(row),
            system=said.system,
            turns=said.turns,
            content=content_hash(said.system, texts, last.request_id),
            codes={
                code: "" if row.caveat(key) is R_MISSING else self._sound(row, key)
                for code, key in self._columns.codes.items()
            },
        )

    def _model(self, row: Row, reply: ModelResponse) -> str:
        key = self._columns.roles.get("model")
        model = self._filled(row, key) if key else self._layout.model or reply.model_version
        if not model and len(named := self._versions - {None}) == 1:
            (model,) = named  # a filter's refusal names no model
        if not model:
            where = self._table.where(row)
            raise InputError("this reply names no model", where=where, fix="Give --model NAME.")
        if model == "all":
            where = self._table.where(row, key)
            raise InputError('"all" cannot name a model in reports', where=where, fix="Rename it.")
        return model

    def _epoch(self, row: Row) -> int | None:
        if not (key := self._columns.roles.get("epoch")):
            return None
        if not (found := _WHOLE_NUMBER.fullmatch(text := self._filled(row, key))):
            cause = f'"{clipped(text)}" is not a whole number from 0'
            fix = "Correct it, or remove the column to have repeats numbered in order."
            raise InputError(cause, where=self._table.where(row, key), fix=fix)
        return int(found[1])

    def _sound(self, row: Row, key: str) -> str:
        """A cell's text, which must not be a spreadsheet's error."""
        if (caveat := row.caveat(key)) and caveat.kind == "error":
            raise InputError(caveat.cause, where=self._table.where(row, key), fix=caveat.fix)
        return row.cells[key]

    def _filled(self, row: Row, key: str) -> str:
        if not (text := self._sound(row, key).strip()):
            fix = "Fill it in, or delete the row."
            raise InputError("this is empty", where=self._table.where(row, key), fix=fix)
        return text.replace("\r\n", "\n")


def _cell_id(family: str, params: Params, asked: str) -> str:
    """With no factors, only their prompts tell cells apart."""
    if params or not asked:
        return vignette_id(family, params)
    return f"{family_token(family)}-~" + text_sha256(asked.replace("\r\n", "\n"))[:16]


def _texts_in(value: object, path: str, depth: int = 8) -> Iterator[tuple[str, int]]:
    """The path of each text in a JSON value, with how likely it is to be the answer."""
    if isinstance(value, str):
        yield path, len(value) + 1_000_000 * path.endswith(("content", "text"))
    elif isinstance(value, dict | list) and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts_in(item, f"{path}.{key}", depth - 1)
