"""Reading a file of answers: plain responses, conversations, batch output, or a study's log."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from os.path import relpath
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Message, ModelResponse, Params
from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord, new_checksum, refuse_newer_line, text_sha256
from panoptes.core.text import clipped, counted, listed
from panoptes.core.vignettes import drawn_among
from panoptes.dataset.imports.columns import BATCH_FIELDS, TableLayout, read_columns
from panoptes.dataset.imports.copies import ImportHistory
from panoptes.dataset.imports.factors import Descriptions, refuse_possible_ids, typed_levels
from panoptes.dataset.imports.reshape import SKIPPED_ITEM
from panoptes.dataset.imports.transcripts import (
    MAX_IN_A_SPREADSHEET_CELL,
    Chat,
    Transcript,
    calls_in,
    content_hash,
    ending,
    exchanges,
    system_text,
)
from panoptes.generation.design import Design
from panoptes.generation.factors import family_token, vignette_id
from panoptes.study.files import reading
from panoptes.study.table_formats import (
    JSON_OBJECT,
    R_MISSING,
    WORKBOOKS,
    is_json,
    json_rows,
    json_text,
    json_value,
)
from panoptes.study.table_reader import MAX_BYTES
from panoptes.study.tables import Row, column_key

_WHOLE_NUMBER = re.compile(r"([0-9]{1,9})([.,]0*)?")
# An API's whole reply, kept as text. Any other JSON may be a structured answer.
_REPLY = re.compile(r'\s*\{(?=.*"role": ?"assistant").*"(finish_reason|stop_reason|usage)":', re.S)
_STOP_REASON = re.compile(r'"(?:finish_reason|stop_reason|finishReason)": ?"(\w+)"')
# What a script saves when it catches an SDK's exception.
_SDK_ERROR = re.compile(
    r"(?i:error: )?(Error code: \d{3} - |(openai|anthropic|litellm)\.\w+(Error|Timeout)\b"
    r"|(RateLimit|API[A-Za-z]*|InternalServer)Error\b|Request timed out\.$|Connection error\.$)"
    r"|\$ERROR\$$"
)
_SYSTEM_FIELDS = ("system", "instructions", "system_instruction", "systemInstruction")
_MOST_NOTES = 10
_NO_REPLY = Message("assistant", ())
_NO_ERROR = ("", "0", "false", "none", "null", "na", "nan", "{}", "[]")


class _RowContent(Struct, gc=False):
    """What one row says, apart from its model and levels."""

    messages: tuple[Message, ...]
    system: str | None = None
    ending: ModelResponse | None = None
    failure: str | None = None
    question: InputError | None = None


def first_object(path: Path, encoding: str | None) -> dict[str, Any]:
    """Return the first row of a JSON file, which shows its format. Other files give none."""
    if not is_json(path) or path.is_dir():
        return {}
    with reading(path, 100 * MAX_BYTES, encoding=encoding, option="--encoding cp1252"):
        return next(json_rows(path, encoding), (0, {}))[1]


def log_records(path: Path) -> Iterator[ResponseRecord]:
    """Yield the records of another study's log, each checked. Its last line needs no newline."""
    decode = msgspec.json.Decoder(ResponseRecord).decode
    with reading(path, 100 * MAX_BYTES), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            refuse_newer_line(line.encode(), path, number)
            where, fix = f"{path}, line {number}", "Restore the line, or delete it."
            try:
                record = decode(line)
            except msgspec.DecodeError as error:
                raise InputError(f"this is damaged ({error})", where=where, fix=fix) from None
            if text_sha256(record.prompt) != record.prompt_sha256:
                raise InputError("the prompt does not match its hash", where=where, fix=fix)
            if record.sha256 not in (None, new_checksum(record)):
                raise InputError("the answer does not match its checksum", where=where, fix=fix)
            yield record


def is_batch_line(fields: Mapping[str, Any]) -> bool:
    """Return whether this is a line of the results of OpenAI's or Anthropic's batch API."""
    match fields:
        case {"custom_id": _, "response": {"status_code": _}}:
            return True
        case {"custom_id": _, "result": {"type": _}}:
            return True
        case {"custom_id": _, "error": dict()}:
            return fields.get("response") is None
    return False


class AnswerTable:
    """A file's rows, read as `transcripts` for a study with this `design` and `history`."""

    def __init__(
        self, path: Path, layout: TableLayout, design: Design, history: ImportHistory
    ) -> None:
        spelt = {column_key(name): name for name in design.factors}
        self._layout, self._descriptions = layout, Descriptions(design, layout.family)
        known = [*spelt, *design.drawn_names]
        self._table, self._columns = read_columns(path, layout, history.levels, known)
        self._roles = self._columns.roles
        self._factors = {spelt.get(name, name): key for name, key in self._columns.factors.items()}
        self._drawn = drawn_among(self._factors, design.drawn_names)
        self._notes: dict[str, list[int]] = defaultdict(list)  # each with the rows that it is about
        self._cells: dict[tuple[str, ...], tuple[str, Params]] = {}
        self._source = {
            "file": path.name.encode(errors="replace").decode(),
            # Which folder, without its name: day1/results.csv is not day2/results.csv.
            "folder": text_sha256(ascii(relpath(path.parent, design.study.root)))[:8],
        }
        rows = self._table.rows
        said = [self._read(row) for row in rows]
        self._versions = {one.ending.model_version for one in said if one.ending} - {None}
        self._has_systems = len({self._system(row) for row in rows}) > 1
        self._levels = {}
        for name, key in self._factors.items():
            distinct = {(row.cells[key], row.caveat(key)): row for row in reversed(rows)}
            texts = {self._level(row, name) for row in reversed(distinct.values())} - {""}
            bare = self._drawn[name].factor if name in self._drawn else name
            planned = (design.drawn_factors if name in self._drawn else design.factors).get(bare)
            logged = history.levels.get(name, ())
            if not (planned or logged or bare in layout.numbers):
                refuse_possible_ids(bare, texts, path)
            self._levels[name] = typed_levels(texts, planned, logged)
        self.transcripts = [self._transcript(*pair) for pair in zip(rows, said, strict=True)]
        self._refuse_other_columns(history)

    @property
    def warnings(self) -> Iterator[str]:
        """The notes on rows that were left out or read in part, and the table's own warnings."""
        for note, numbers in islice(self._notes.items(), _MOST_NOTES):
            rows = f"row{'s' if numbers[1:] else ''} {listed(list(map(str, numbers)), 5)}"
            yield note.replace("{}", f"{counted(len(numbers), 'row')} ({rows})", 1)
        yield from self._table.warnings(())

    def _note(self, row: Row, note: str) -> None:
        """Record that a warning applies to this row."""
        numbers = self._notes[note]
        if numbers[-1:] != [row.number]:  # all of a respondent's items have one row number
            numbers.append(row.number)

    def _read(self, row: Row) -> _RowContent:
        """Return a row's messages, and how its last reply ended or failed."""
        said = self._conversation(row) if "messages" in self._roles else self._exchange(row)
        if self._layout.is_batch:
            return self._with_batch_reply(row, said)
        if "response" in self._roles and said.messages[-1].role == "user":
            self._add_response(row, said)
        if stop_reason := self._cell(row, "stop_reason").strip():
            said.ending = replace(ending(stop_reason), text=said.ending.text if said.ending else "")
        self._judge_last_reply(row, said)
        return said

    def _exchange(self, row: Row) -> _RowContent:
        """Return a row's prompt as a conversation that has no reply yet."""
        return _RowContent((Message("user", (self._cell(row, "prompt"),)),))

    def _conversation(self, row: Row) -> _RowContent:
        """Return the conversation that a row's column of messages holds."""
        key = self._roles["messages"]
        chat = Chat(row.cells[key] or "[]", self._table.where(row, key))
        if chat.has_other_parts:
            self._note(row, "Files, audio and links to images are left out of {}.")
        messages = tuple(chat.messages) or (Message("user", ()),)
        return _RowContent(
            messages, chat.system, ending(chat.stop_reason) if chat.stop_reason else None
        )

    def _with_batch_reply(self, row: Row, said: _RowContent) -> _RowContent:
        """Return `said` with the reply, or the failure, in a line of a provider's batch."""
        from panoptes.providers.batches import read_batch_line

        found = read_batch_line({key: json_value(row.cells.get(key, "")) for key in BATCH_FIELDS})
        if isinstance(found, str):
            return replace(said, failure=found)
        reply = Message("assistant", (found[1].text, *found[1].tool_calls))
        return replace(said, messages=(*said.messages, reply), ending=found[1])

    def _add_response(self, row: Row, said: _RowContent) -> None:
        """Add a row's response to `said` as a reply, or as a failure if it holds an error."""
        key = self._roles["response"]
        text, caveat, where = row.cells[key], row.caveat(key), self._table.where(row, key)
        if caveat is JSON_OBJECT or (_REPLY.match(text) and json_value(text)):
            paths = sorted(_texts_in(json_value(text), key), key=lambda pair: -pair[1])
            raise InputError(
                "this is a JSON object or list, and not the text of an answer",
                where=where,
                fix="Name the field with the text, as in --response-column "
                f"{paths[0][0] if paths else key + '.NAME'}; or use --messages-column.",
            )
        # A path into a provider's reply leads past its tool calls, and the reason why it stopped.
        whole = row.cells.get(key.partition(".")[0].partition("[")[0], text)
        around = "" if whole is text or _STOP_REASON.findall(whole)[1:] else whole
        if found := _STOP_REASON.search(around):
            said.ending = ending(found[1])
        listed_calls = json_value(self._cell(row, "tool_calls"))
        beside = {"tool_calls": listed_calls} if listed_calls else json_value(around)
        if caveat and caveat.kind in ("missing", "error"):
            said.failure = caveat.cause
        elif _SDK_ERROR.match(text):
            said.failure = text
        else:
            said.messages += (Message("assistant", (text, *calls_in(beside))),)
        if caveat and caveat.shown:  # as the model wrote it, before a spreadsheet made it a number
            said.ending = ModelResponse(caveat.shown, "unknown", None)
        elif caveat and caveat.kind == "formatted" and not text.isdigit():
            said.question = InputError(caveat.cause, where=where, fix=caveat.fix)
        if len(text) == MAX_IN_A_SPREADSHEET_CELL and self._table.path.suffix.lower() in WORKBOOKS:
            cause = f"a workbook cuts a cell at {len(text):,} characters, and this has that many"
            fix = "Import the answers from the CSV or JSON Lines that they were first saved as."
            said.question = InputError(cause, where=where, fix=fix)

    def _judge_last_reply(self, row: Row, said: _RowContent) -> None:
        """Decide whether a reply that is absent or empty is a failure."""
        last, error = said.messages[-1], self._cell(row, "error").strip()
        error = "" if error.lower() in _NO_ERROR else error
        if last.role == "user":
            has_replied = any(message.role == "assistant" for message in said.messages)
            said.failure = said.failure or error or None
            if not (said.failure or has_replied):
                said.failure = "the model never replies"
            elif not said.failure and last.text.strip():
                self._note(row, "The last message has no reply, and is left out, in {}.")
            return
        caveat = row.caveat(self._roles.get("response", ""))
        is_placeholder = caveat is not None and caveat.kind == "maybe_missing"
        is_empty = (last.is_text and not last.text.strip()) or is_placeholder
        has_ended = said.ending is not None and said.ending.stop_reason != "unknown"
        if error and (is_empty or (len(error) > 9 and error in last.text)):
            said.messages, said.failure = said.messages[:-1], error
        elif is_empty and not has_ended and self._layout.empty == "failed":
            said.messages, said.failure = said.messages[:-1], "its response is empty"
        elif is_empty and not has_ended and self._layout.empty is None:
            said.question = InputError(
                f"the response is {last.text.strip() or 'empty'}, as that of a failed call may be",
                where=self._table.where(row),
                fix="Give --empty failed to count such rows as missing, or --empty answer if the "
                "model really said that.",
            )

    def _transcript(self, row: Row, said: _RowContent) -> Transcript:
        """Return a row as a transcript, with its model, levels, vignette id and codes."""
        steps = tried = [step.texts for step in exchanges(said.messages)]
        if said.failure:
            note = f"Left out {{}} with no answer: {clipped(said.failure, 100)}."
            if said.failure == SKIPPED_ITEM:  # the rest of its row is imported
                note = "Items were skipped in {}. Only those items count as missing."
            self._note(row, note)
            tried = [step.texts for step in exchanges((*said.messages, _NO_REPLY))]
        system, prompts = self._system(row) or None, (prompt for prompt, _ in tried)
        asked = (*filter(None, (system if self._has_systems else None, said.system)), *prompts)
        levels = tuple(row.cells[key] for key in self._factors.values())
        if (key := levels or asked) not in self._cells:
            texts = {name: self._level(row, name) for name in self._factors}
            params = {name: self._levels[name][text] for name, text in texts.items() if text}
            described = self._descriptions.add_to(params, self._table.where(row))
            self._cells[key] = _cell_id(self._layout.family, params, "\0".join(asked)), described
        vignette, params = self._cells[key]
        request_id = said.ending.request_id if said.ending else None
        return Transcript(
            where=self._table.where(row),
            source=self._source | {"row": row.number},
            family=self._layout.family,
            model=self._model(row, said),
            vignette_id=vignette,
            params=params,
            epoch=self._epoch(row),
            system="\n\n".join(filter(None, (system, said.system))) or None,
            messages=said.messages,
            ending=said.ending,
            failure=said.failure,
            content=content_hash(said.system, (t for step in steps for t in step), request_id),
            codes={
                code: "" if row.caveat(key) is R_MISSING else self._checked_text(row, key)
                for code, key in self._columns.codes.items()
            },
            question=said.question,
        )

    def _refuse_other_columns(self, history: ImportHistory) -> None:
        """Refuse a table whose factors differ from those of the family's earlier imports.

        The same answers would otherwise count twice.
        """
        has_prompts = any(one.messages[0].text for one in self.transcripts if one.messages)
        described = self._descriptions.names(self._factors)
        # A file of larger sets has more labels, and the same factors.
        drawn = drawn_among([*history.levels, *self._factors], {})
        bare = {name: f"each option's {parts.factor}" for name, parts in drawn.items()}
        earlier = {bare.get(name, name) for name in history.levels}
        earlier |= {"prompt"} if history.has_prompts else set()
        now = {bare.get(name, name) for name in self._factors}
        now |= {"prompt"} if has_prompts else set()
        if history.rows and earlier - described != now - described:
            before, after = (listed(sorted(names)) or "no others" for names in (earlier, now))
            raise InputError(
                f"this family was imported with other columns ({before}) than these ({after})",
                where=self._table.path,
                fix="Name the same factors and prompt; or, if these are other answers, "
                "another --family.",
            )

    def _model(self, row: Row, said: _RowContent) -> str:
        """Return a row's model: from its column, from `--model`, or from the reply itself."""
        key = self._roles.get("model")
        model = self._filled(row, key) if key else self._layout.model
        model = model or (said.ending.model_version if said.ending else None)
        if not model and len(self._versions) == 1:
            (model,) = self._versions  # a failure, or a filter's refusal, names no model
        if not model:
            where = self._table.where(row)
            raise InputError("this reply names no model", where=where, fix="Give --model NAME.")
        if model == "all":
            where = self._table.where(row, key)
            raise InputError('"all" cannot name a model in reports', where=where, fix="Rename it.")
        return model

    def _epoch(self, row: Row) -> int | None:
        """Return a row's epoch, or `None` if the table has no such column."""
        if not (key := self._roles.get("epoch")):
            return None
        if not (found := _WHOLE_NUMBER.fullmatch(text := self._filled(row, key))):
            cause = f'"{clipped(text)}" is not a whole number from 0'
            fix = "Correct it, or remove the column to have repeats numbered in order."
            raise InputError(cause, where=self._table.where(row, key), fix=fix)
        return int(found[1])

    def _system(self, row: Row) -> str:
        """Return a row's system prompt, from its column or else from the row's JSON request."""
        cell = self._cell(row, "system")
        if not cell and (request := self._roles.get("messages", "").rpartition(".")[0]):
            fields = json_value(row.cells.get(request, ""))
            found = (fields.get(name) for name in _SYSTEM_FIELDS if isinstance(fields, dict))
            cell = json_text(next(filter(None, found), ""))
        return cell and system_text(cell, self._table.where(row))

    def _cell(self, row: Row, role: str) -> str:
        """Return a row's text for a role such as "prompt", or "" if no column has that role."""
        return self._checked_text(row, self._roles[role]) if role in self._roles else ""

    def _checked_text(self, row: Row, key: str) -> str:
        """Return a cell's text, and refuse a spreadsheet's error such as `#REF!`."""
        if (caveat := row.caveat(key)) and caveat.kind == "error":
            raise InputError(caveat.cause, where=self._table.where(row, key), fix=caveat.fix)
        return row.cells[key]

    def _level(self, row: Row, name: str) -> str:
        """Return a row's level of the factor `name`, or "" for an option that its set lacks."""
        key = self._factors[name]
        if name in self._drawn and (not row.cells[key].strip() or row.caveat(key) is R_MISSING):
            return ""
        return self._filled(row, key)

    def _filled(self, row: Row, key: str) -> str:
        """Return a cell's text without surrounding spaces, and refuse an empty one."""
        if not (text := self._checked_text(row, key).strip()) or row.caveat(key) is R_MISSING:
            cause = R_MISSING.cause if text else "this is empty"
            fix = "Fill it in, or delete the row."
            raise InputError(cause, where=self._table.where(row, key), fix=fix)
        return text.replace("\r\n", "\n")


def _cell_id(family: str, params: Params, asked: str) -> str:
    """Return a row's vignette id. With no factors, only their prompts tell cells apart."""
    if params or not asked:
        return vignette_id(family, params)
    return f"{family_token(family)}-~" + text_sha256(asked.replace("\r\n", "\n"))[:16]


def _texts_in(value: object, path: str, depth: int = 8) -> Iterator[tuple[str, int]]:
    """Yield (dotted path, score) for each text in JSON. The likeliest answer scores highest."""
    if isinstance(value, str):
        yield path, len(value) + 1_000_000 * path.endswith(("content", "text"))
    elif isinstance(value, dict | list) and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts_in(item, f"{path}.{key}", depth - 1)
