"""Reading a table of answers."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.identity import text_sha256
from panoptes.core.spelling import clipped, listed
from panoptes.core.vignettes import Factor, spelling
from panoptes.generation.factors import RESERVED, check_factor_name
from panoptes.generation.ids import family_token, vignette_id
from panoptes.study.tables.reader import MissingColumnError, Row, Table, column_key, read_table

ROLES = ("model", "response", "prompt", "epoch")

_LONGEST_GUESSED_LEVEL = 200
_WHOLE_NUMBER = re.compile(r"([0-9]{1,9})([.,]0*)?")


class Layout(Struct, frozen=True):
    """What a table's columns are. With `factors` unstated, they are all the other columns."""

    columns: Mapping[str, str]  # the header of each of the `ROLES` that goes by another name
    factors: Sequence[str] | None  # each `column`, or `name=column`
    model: str | None  # for a table with no such column
    family: str
    sheet: str | None


class AnswerRow(Struct, frozen=True, gc=False):
    row: int
    model: str
    vignette_id: str
    params: Params
    prompt: str
    response: str
    epoch: int | None


def read_rows(path: Path, layout: Layout, planned: Mapping[str, Factor]) -> list[AnswerRow]:
    """A level that a `planned` factor also has takes its type from there. All others are text."""
    columns = {role: column_key(layout.columns.get(role, role)) for role in ROLES}
    factors = _named_factors(layout.factors or ())
    table = _read(path, layout, columns, factors)
    if layout.factors is None:
        factors = _other_columns(table, columns)
    spelt = {column_key(name): name for name in planned}
    factors = {spelt.get(name, name): column for name, column in factors.items()}
    typed = {
        name: {spelling(level): level for level in planned[name].levels} if name in planned else {}
        for name in factors
    }
    cells: dict[tuple[str, ...], tuple[str, Params]] = {}
    answers = []
    for row in table.rows:
        prompt = row.cells.get(columns["prompt"], "")
        levels = tuple(_filled(table, row, column) for column in factors.values())
        if (key := levels or (prompt,)) not in cells:
            params = {n: _typed(text, typed[n]) for n, text in zip(factors, levels, strict=True)}
            cells[key] = _cell_id(layout.family, params, prompt), params
        model = layout.model or _filled(table, row, columns["model"])
        if model == "all":
            where = table.where(row, columns["model"])
            raise InputError('"all" cannot name a model in reports', where=where, fix="Rename it.")
        epoch = _epoch(table, row, columns["epoch"]) if columns["epoch"] in table.columns else None
        answers.append(
            AnswerRow(row.number, model, *cells[key], prompt, row[columns["response"]], epoch)
        )
    return answers


def _read(path: Path, layout: Layout, columns: dict[str, str], factors: dict[str, str]) -> Table:
    needed = {"response", *layout.columns} | (set() if layout.model else {"model"})
    required = [*(columns[role] for role in ROLES if role in needed), *factors.values()]
    optional = None if layout.factors is None else list(columns.values())
    try:
        table = read_table(path, required, optional=optional, sheet=layout.sheet)
    except MissingColumnError as error:
        if error.column not in ("model", "response"):
            raise
        other = ", or give --model NAME for all rows" if error.column == "model" else ""
        raise InputError(f"{error} Name its column with --{error.column}-column{other}.") from None
    if not table.rows:
        raise InputError("the table has a header and no rows", where=path)
    if layout.model and columns["model"] in table.columns:
        raise InputError("the table names its own models", where=path, fix="Leave out --model.")
    return table


def _named_factors(given: Sequence[str]) -> dict[str, str]:
    factors: dict[str, str] = {}
    for item in given:
        name, _, column = map(column_key, item.partition("="))
        if name in RESERVED or name in ROLES:
            fix = f"Give it another name, as in --factors my_{name}={column or name}."
            raise InputError(f'"{name}" is taken, and cannot name a factor', fix=fix)
        check_factor_name(name, "--factors")
        if not name or name in factors:
            raise InputError(f'"{item}" needs a name of its own', where="--factors")
        factors[name] = column or name
    return factors


def _other_columns(table: Table, columns: Mapping[str, str]) -> dict[str, str]:
    """The log cannot forget a wrong guess, so a doubtful column stops the import."""
    others = [key for key in table.columns if key not in columns.values()]
    for key in others:
        if reason := _why_no_factor(table, key):
            cause = f'it is unclear which columns are factors: "{key}" {reason}'
            fix = f"Name them with --factors A,B, from: {listed(others, 30)}."
            raise InputError(cause, where=table.path, fix=fix)
    return {key: key for key in others}


def _why_no_factor(table: Table, key: str) -> str | None:
    levels = {row[key].strip() for row in table.rows}
    if key in RESERVED or key in ROLES:
        return "has a name that is taken"
    if "" in levels:
        return f"is empty in row {next(row.number for row in table.rows if not row[key].strip())}"
    if max(map(len, levels)) > _LONGEST_GUESSED_LEVEL:
        return "holds long text"
    return "differs in every row" if len(levels) == len(table.rows) > 20 else None


def _filled(table: Table, row: Row, column: str) -> str:
    if not (text := row[column].strip()):
        fix = "Fill it in, or delete the row."
        raise InputError("this is empty", where=table.where(row, column), fix=fix)
    return text.replace("\r\n", "\n")


def _typed(text: str, levels: Mapping[str, Level]) -> Level:
    if text not in levels and text.lower() in ("true", "false"):  # as Excel or pandas spell them
        return levels.get(text.lower(), text)
    return levels.get(text, text)


def _cell_id(family: str, params: Params, prompt: str) -> str:
    """With no factors, only their prompts tell cells apart."""
    if params or not prompt:
        return vignette_id(family, params)
    return f"{family_token(family)}-~" + text_sha256(prompt.replace("\r\n", "\n"))[:16]


def _epoch(table: Table, row: Row, column: str) -> int:
    if not (found := _WHOLE_NUMBER.fullmatch(text := _filled(table, row, column))):
        cause = f'"{clipped(text)}" is not a whole number from 0'
        fix = "Correct it, or remove the column to have repeats numbered in order."
        raise InputError(cause, where=table.where(row, column), fix=fix)
    return int(found[1])
