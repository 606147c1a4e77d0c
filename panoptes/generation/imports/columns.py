"""What the columns of a table of answers are: the model, the response, the factors and the rest."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.spelling import listed
from panoptes.generation.factors import RESERVED, check_factor_name
from panoptes.study.tables.formats import JSON_OBJECT
from panoptes.study.tables.reader import MissingColumnError, read_table
from panoptes.study.tables.table import Table, column_key, is_unnamed

ROLES = ("model", "response", "prompt", "epoch", "messages")
BATCH_FIELDS = ("id", "response", "result", "error")  # besides `custom_id`

_TAKEN = RESERVED | {"response", "prompt"}
_INDEX_HEADERS = ("X", "X.1", "index", "level_0")  # what R and pandas call a saved row index
_LONGEST_GUESSED_LEVEL = 200
_HINTS = {
    "model": "Name its column with --model-column, or give --model NAME for all rows.",
    "response": "Name its column with --response-column, or a column of whole conversations "
    "with --messages-column.",
}


class Layout(Struct, frozen=True):
    """What the user says of a table. With `factors` unstated, they are all the other columns."""

    columns: Mapping[str, str]  # the header of each of the `ROLES` that goes by another name
    factors: Sequence[str] | None  # each `column`, or `name=column`
    codes: Mapping[str, str]  # the header of each code's column
    model: str | None  # for a table with no such column
    family: str
    sheet: str | None
    encoding: str | None


class Columns(Struct, frozen=True):
    """The key of the column for each role that the table has, each factor and each code."""

    roles: dict[str, str]
    factors: dict[str, str]
    codes: dict[str, str]


def read_columns(
    path: Path, layout: Layout, logged: Collection[str], *, is_batch: bool
) -> tuple[Table, Columns]:
    """`logged` are the factors with which the family was imported before."""
    roles = {role: role for role in ROLES if role != "messages"}
    roles |= {role: column_key(header) for role, header in layout.columns.items()}
    needed = set(layout.columns)
    if is_batch:
        del roles["response"]
    else:
        needed |= {"messages" if "messages" in roles else "response"}
        needed |= set() if layout.model else {"model"}
    factors = _named_factors(layout.factors or ())
    codes = {code: column_key(header) for code, header in layout.codes.items()}
    required = [*(key for role, key in roles.items() if role in needed), *factors.values()]
    table = _read(path, layout, required, list(roles.values()))
    roles = {role: key for role, key in roles.items() if key in table.columns}
    if layout.model and "model" in roles:
        raise InputError("the table names its own models", where=path, fix="Leave out --model.")
    if layout.factors is None:
        used = {*roles.values(), *codes.values(), *(BATCH_FIELDS if is_batch else ())}
        factors = _other_columns(table, used, {*logged, *(["custom_id"] if is_batch else ())})
    return table, Columns(roles, factors, codes)


def _read(path: Path, layout: Layout, required: list[str], optional: list[str]) -> Table:
    try:
        table = read_table(
            path,
            required,
            optional=None if layout.factors is None else optional,
            nullable=list(layout.codes.values()),
            sheet=layout.sheet,
            encoding=layout.encoding,
        )
    except MissingColumnError as error:
        if error.column not in _HINTS:
            raise
        raise InputError(f"{error} {_HINTS[error.column]}") from None
    if not table.rows:
        raise InputError("the table has a header and no rows", where=path)
    return table


def _named_factors(given: Sequence[str]) -> dict[str, str]:
    factors: dict[str, str] = {}
    for item in given:
        name, _, column = map(column_key, item.partition("="))
        if name in _TAKEN:
            fix = f"Give it another name, as in --factors my_{name}={column or name}."
            raise InputError(f'"{name}" is taken, and cannot name a factor', fix=fix)
        check_factor_name(name, "--factors")
        if not name or name in factors:
            raise InputError(f'"{item}" needs a name of its own', where="--factors")
        factors[name] = column or name
    return factors


def _other_columns(table: Table, used: set[str], trusted: set[str]) -> dict[str, str]:
    """The log cannot forget a wrong guess, so a doubtful column stops the import."""
    trusted = set(map(column_key, trusted))
    parents = {key for key in table.columns for path in used if path.startswith(f"{key}.")}
    parents |= {path.partition("[")[0] for path in used}
    others = [
        key
        for key in table.columns
        if key not in used | parents and (key in trusted or not is_unnamed(key))
    ]
    for key in others:
        if key not in trusted and (reason := _why_no_factor(table, key)):
            cause = f'it is unclear which columns are factors: "{key}" {reason}'
            fix = f'Name them with --factors A,B (or "" for none), from: {listed(others, 30)}.'
            raise InputError(cause, where=table.path, fix=fix)
    return {key: key for key in others}


def _why_no_factor(table: Table, key: str) -> str | None:
    levels = {row[key].strip() for row in table.rows}
    all_differ = len(levels) == len(table.rows)
    if key in _TAKEN:
        return "has a name that is taken"
    if "" in levels:
        return f"is empty in row {next(row.number for row in table.rows if not row[key].strip())}"
    if any(row.caveat(key) is JSON_OBJECT for row in table.rows):
        return f"holds JSON, whose fields go by a path such as {key}.NAME"
    if max(map(len, levels)) > _LONGEST_GUESSED_LEVEL:
        return "holds long text"
    if table.columns[key] in _INDEX_HEADERS and all_differ and all(map(str.isdigit, levels)):
        return "looks like the row index that pandas or R saves"
    return "differs in every row" if all_differ and len(levels) > 20 else None
