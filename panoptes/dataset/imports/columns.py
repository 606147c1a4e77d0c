"""What the columns of a table of answers are: the model, the response, the factors and the rest."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from panoptes.core.codebook import Code
from panoptes.core.errors import InputError
from panoptes.core.text import listed
from panoptes.dataset.imports.factors import named_factors, why_an_outcome, why_no_factor
from panoptes.dataset.imports.reshape import (
    ANSWER,
    OptionColumns,
    by_item,
    by_set,
    item_columns,
    spellings,
    with_item_roles,
    write_labels,
)
from panoptes.study.table_formats import JSON_OBJECT, json_value
from panoptes.study.table_reader import MissingColumnError, read_table
from panoptes.study.tables import Table, column_key, is_unnamed

# The headers under which each role's column is found, unless the user names another.
ROLES = {
    "model": ("model",),
    "response": ("response",),
    "prompt": ("prompt",),
    "epoch": ("epoch",),
    "messages": (),
    "system": ("system_prompt", "system_instruction", "systeminstruction", "system"),
    "tool_calls": ("tool_calls",),
    "error": ("error", "error_message", "exception"),
    "stop_reason": ("stop_reason", "finish_reason"),
    "set": (),
    "position": (),
}
BATCH_FIELDS = ("id", "response", "result", "error")  # besides `custom_id`

_CHOICE = "(the choice)"  # the key of the responses, where a table has only their codes
_INDEX_HEADERS = ("X", "X.1", "index", "level_0")  # what R and pandas call a saved row index
_HINTS = {
    "model": "Name its column with --model-column, or give --model NAME for all rows.",
    "response": "Name its column with --response-column, or a column of whole conversations "
    "with --messages-column. If each item of a questionnaire has a column, give --items.",
}


class TableLayout(Struct, frozen=True, kw_only=True):
    """The user's settings for importing a table: which column holds what, and how to read it.

    With `factors` unstated, they are all the other columns.
    """

    columns: Mapping[str, str]  # the header of each of the `ROLES` that goes by another name
    factors: Sequence[str] | None  # each `column`, or `name=column`
    numbers: Collection[str]  # the factors whose levels are amounts, and no ids
    codes: Mapping[str, str]  # the header of each code's column
    model: str | None  # for a table with no such column
    family: str
    empty: Literal["failed", "answer"] | None  # what an empty response is
    sheet: str | None
    encoding: str | None
    is_batch: bool = False
    options: Sequence[str] = ()  # as `factors`, but of each option that an answer was shown
    set_size: int | None = None  # how many consecutive rows are the options of one answer
    choices: Sequence[Code] = ()  # those of `codes` that name an order
    items: str | Path | Sequence[str] = ()  # the columns of a wide table, or a table of those
    item_factor: str = "item"


class Columns(Struct, frozen=True):
    """Which column of a table holds each role (such as "response"), each factor and each code."""

    roles: dict[str, str]
    factors: dict[str, str]
    codes: dict[str, str]


def read_columns(
    path: Path, layout: TableLayout, logged: Collection[str], planned: Collection[str]
) -> tuple[Table, Columns]:
    """Read a table to import, and return it with the `Columns` that say what each column is.

    A column named after a factor that was `logged` by an earlier import, or is `planned` by the
    study, is taken for that factor without further checks.
    """
    stated = {role: column_key(header) for role, header in layout.columns.items()}
    needed = dict(stated)
    if not layout.is_batch:
        needed = ({} if layout.model else {"model": "model"}) | needed
        # A choice, or the cell of an item, is its own response.
        is_optional = "messages" in stated or layout.choices or layout.items
        needed = needed if is_optional else {"response": "response"} | needed
    factors = named_factors(layout.factors or (), column_key)
    codes = {code: column_key(header) for code, header in layout.codes.items()}
    if layout.items:  # a code that names no other column is in the items' own
        codes = {
            code: ANSWER if key in (column_key(code), "response") else key
            for code, key in codes.items()
        }
    given = _option_columns(layout, stated)
    described = (given.options or {}).values() if given.is_long else ()
    table = _read(path, layout, needed, [*factors.values(), *described], codes.values())
    if items := item_columns(table, layout.items, layout.item_factor) if layout.items else None:
        table, stated = by_item(table, items), stated | {"response": ANSWER}
        factors |= {name: name for name in items.factors}
        planned = [*planned, *items.factors]
    spoken_for = {*stated.values(), *codes.values(), *(BATCH_FIELDS if layout.is_batch else ())}
    roles = dict(stated)
    for role, headers in ROLES.items():
        free = (key for key in headers if key in table.columns and key not in spoken_for)
        if role not in roles and (key := next(free, None)) and _suits(table, role, key):
            roles[role] = key
    if layout.model and "model" in roles:
        raise InputError("the table names its own models", where=path, fix="Leave out --model.")
    keys = [*factors.values(), *(roles[role] for role in ("model", "epoch") if role in roles)]
    roles = {role: key for role, key in roles.items() if role not in ("set", "position")}
    table, added = by_set(table, given, keys, roles.values())
    if layout.choices and roles.keys().isdisjoint(("response", "messages")):
        roles["response"], key = _CHOICE, next(iter(given.codes))
        for row in table.rows:
            row.cells[_CHOICE] = row.cells[key]
    factors |= {key: key for key in added}
    spelt = spellings([*table.columns, *factors], [*planned, *logged], given.order)
    if layout.factors is None:
        trusted = {*map(column_key, [*logged, *planned]), *spelt}
        trusted |= {"custom_id"} if layout.is_batch else set()
        factors = _other_columns(table, roles, spoken_for, trusted)
    factors = {spelt.get(name, name): key for name, key in factors.items()}
    write_labels(table, given, factors)
    if items:
        skips_fail = layout.empty != "answer"
        roles = with_item_roles(table, items, roles, factors.values(), skips_fail=skips_fail)
    return table, Columns(roles, factors, codes)


def _option_columns(layout: TableLayout, stated: Mapping[str, str]) -> OptionColumns:
    """Return what the user said of the columns that describe a choice's options."""
    return OptionColumns(
        options=named_factors(layout.options, column_key) or None,
        set_column=stated.get("set"),
        set_size=layout.set_size,
        position=stated.get("position"),
        codes={column_key(layout.codes[code.name]): code for code in layout.choices},
    )


def _read(
    path: Path,
    layout: TableLayout,
    needed: dict[str, str],
    factors: list[str],
    codes: Collection[str],
) -> Table:
    """Read the table with the columns that it must have, and refuse one with no rows."""
    usual = [key for headers in ROLES.values() for key in headers]
    may_lack = [needed[role] for role in needed if role not in ("model", "prompt", "epoch")]
    try:
        table = read_table(
            path,
            [*needed.values(), *factors],
            optional=None if layout.factors is None or layout.choices or layout.items else usual,
            nullable=[*may_lack, *(key for key in codes if key != ANSWER)],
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


def _suits(table: Table, role: str, key: str) -> bool:
    """Return whether a column's contents fit the role that its header suggests.

    A column `system` of single words, for example, is a factor and not the system prompt.
    """
    if role == "system":
        return key != "system" or any(" " in row.cells[key].strip() for row in table.rows)
    if role == "tool_calls":
        return any(json_value(row.cells[key]) is not None for row in table.rows)
    return role != "error" or not all(row.cells[key].strip().isdigit() for row in table.rows)


def _other_columns(
    table: Table, roles: dict[str, str], spoken_for: set[str], trusted: set[str]
) -> dict[str, str]:
    """Return the columns that have no other use as factors, and refuse any doubtful one.

    A wrong guess could not be taken out of the log again.
    """

    def column(key: str) -> list[str]:
        return [row.cells[key].strip() for row in table.rows]

    used = spoken_for | set(roles.values())
    parents = {key for key in table.columns for path in used if path.startswith(f"{key}.")}
    parents |= {path.partition("[")[0] for path in used}
    others = {
        key: column(key)
        for key in table.columns
        if key not in used | parents and (key in trusted or not is_unnamed(key))
    }
    doubtful = [key for key in others if key not in trusted]
    # Short system prompts are also what was varied.
    for role in roles.keys() & {"system", "error", "stop_reason"}:
        values = column(key := roles[role])
        if key in trusted or (role == "system" and not why_no_factor(key, values, ())):
            others[key] = values
    questions = []
    if "prompt" in roles and len(others) > 1:
        asked = (column(roles[role]) for role in ("prompt", "system") if role in roles)
        questions = list(zip(*asked, strict=True))
    responses = column(roles.get("response") or roles.get("messages") or "custom_id")
    # An outcome is usually written after what led to it, and an uneven pair tells on both.
    reasons = [(key, _why_no_factor(table, key, others[key], questions)) for key in doubtful]
    reasons += ((key, why_an_outcome(key, others, responses)) for key in reversed(doubtful))
    for key, reason in reasons:
        if reason:
            cause = f'it is unclear which columns are factors: "{key}" {reason}'
            fix = f'Name them with --factors A,B (or "" for none), from: {listed(others, 30)}.'
            raise InputError(cause, where=table.path, fix=fix)
    return {key: key for key in table.columns if key in others}


def _why_no_factor(
    table: Table, key: str, values: list[str], questions: list[tuple[str, ...]]
) -> str | None:
    """Return why a column that the user did not name may be no factor, or `None`."""
    if "" in values:
        return f"is empty in row {table.rows[values.index('')].number}"
    if any(row.caveat(key) is JSON_OBJECT for row in table.rows):
        return f"holds JSON, whose fields go by a path such as {key}.NAME"
    is_counted = len(set(values)) == len(values) and all(map(str.isdigit, values))
    if table.columns[key] in _INDEX_HEADERS and is_counted:
        return "looks like the row index that pandas or R saves"
    return why_no_factor(key, values, questions)
