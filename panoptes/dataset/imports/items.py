"""A table with a row for each respondent and a column for each item, as a row for each answer."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.text import choose_from, clipped, listed
from panoptes.dataset.imports.factors import named_factors, why_no_factor
from panoptes.study.table_reader import read_table
from panoptes.study.tables import Row, Table, column_key, is_unnamed

# The keys of the columns that are made here, which no header can have.
ANSWER, _ERROR, _TEXT, _EPOCH = "(the answer)", "(no answer)", "(the item)", "(the repeat)"

_TEXT_HEADERS = ("text", "item_text", "prompt", "question", "statement", "wording")
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".json", ".jsonl")
_NO_VALUE = ("missing", "maybe_missing")


class ItemColumns(Struct, frozen=True):
    """The items of a wide table. `levels` has each one's factors, by the key of its column."""

    levels: dict[str, dict[str, str]]
    texts: dict[str, str] = {}

    @property
    def factors(self) -> list[str]:
        return list(next(iter(self.levels.values())))


def item_columns(table: Table, given: str | Path | Sequence[str], name: str) -> ItemColumns:
    """Return the items that `--items` names, as levels of the factor `name`.

    Args:
        table: The answers.
        given: A table of the items; or their headers, of which `A1:A5` is a run.
        name: The factor's.
    """
    if isinstance(given, Path) or (isinstance(given, str) and given.lower().endswith(_SUFFIXES)):
        found = _described(table, read_table(Path(given)), name)
    else:
        keys = _listed(table, given.split(",") if isinstance(given, str) else given)
        found = ItemColumns({key: {name: table.columns[key].strip()} for key in keys})
    if not found.levels:
        raise InputError("this names no column", where="--items", fix="Write A1,A2 or A1:A5.")
    named_factors(found.factors, column_key)
    for factor in (one for one in found.factors if one in table.columns.keys() - found.levels):
        cause = f'"{factor}" is both a column of the answers and a factor of the items'
        raise InputError(cause, where=table.path, fix="Rename that column.")
    return found


def _listed(table: Table, headers: Iterable[str]) -> list[str]:
    order, keys = list(table.columns), []
    for header in filter(str.strip, headers):
        ends = [header] if header in table else header.split(":", 1)
        for end in (end for end in ends if end not in table):
            cause, fix = (
                f'there is no column "{clipped(end)}"',
                choose_from(end, table.columns.values()),
            )
            raise InputError(cause, where=table.path, fix=fix)
        places = [order.index(column_key(end)) for end in ends]
        keys += order[min(places) : max(places) + 1]
    return list(dict.fromkeys(keys))


def _described(answers: Table, items: Table, name: str) -> ItemColumns:
    """Return the items of a table, one of whose columns has the headers of the answers."""
    columns = {key: [row.cells[key].strip() for row in items.rows] for key in items.columns}
    ids = max(columns, key=lambda key: len({cell for cell in columns[key] if cell in answers}))
    if lacking := [cell for cell in columns[ids] if cell not in answers]:
        cause = f"{answers.path.name} has no column for {listed(list(map(clipped, lacking)), 5)}"
        fix = "One column of this table must have the header of each item's answers."
        raise InputError(cause, where=items.path, fix=fix)
    keys = list(map(column_key, items.by_id(ids)))
    text = next((key for key in _TEXT_HEADERS if key in columns and key != ids), None)
    factors = {name: columns[ids]}
    for key, cells in columns.items():
        groups = len(set(cells)) < len(cells) and not is_unnamed(key)
        if groups and key not in (name, text):
            if reason := why_no_factor("column", cells, ()):
                fix = "Each column that groups the items is a factor. Fill it in, or delete it."
                raise InputError(f'"{key}" {reason}', where=items.path, fix=fix)
            factors[key] = cells
    levels = {key: {n: own[at] for n, own in factors.items()} for at, key in enumerate(keys)}
    return ItemColumns(levels, dict(zip(keys, columns[text], strict=True)) if text else {})


def by_item(table: Table, items: ItemColumns) -> Table:
    """Return the table with a row for each answer, which keeps its respondent's row number."""
    others = {key: header for key, header in table.columns.items() if key not in items.levels}
    rows = []
    for row in table.rows:
        shared = {key: row.cells[key] for key in others}
        caveats = {key: caveat for key in others if (caveat := row.caveat(key))}
        for key, levels in items.levels.items():
            cells = shared | levels | {ANSWER: row.cells[key]}
            own = caveats | {ANSWER: caveat} if (caveat := row.caveat(key)) else caveats
            rows.append(Row(row.number, cells, own or None))
    added = {name: name for name in (*items.factors, ANSWER)}
    return Table(table.path, others | added, rows, table.totals)


def with_item_roles(
    table: Table,
    items: ItemColumns,
    roles: Mapping[str, str],
    factors: Collection[str],
    *,
    skips_fail: bool,
) -> dict[str, str]:
    """Add the columns that a table from `by_item` still lacks, and return the roles of all.

    Those are each item's text, an epoch that keeps a respondent's answers together, and, if
    `skips_fail`, an error for each item that was not answered.
    """
    roles, keys = dict(roles), list(items.levels)
    cell_keys = [*factors, *([roles["model"]] if "model" in roles else [])]
    repeats = Counter[tuple[str, ...]]()
    for at, row in enumerate(table.rows):
        cells, caveat = row.cells, row.caveat(ANSWER)
        is_skipped = not cells[ANSWER].strip() or (caveat and caveat.kind in _NO_VALUE)
        stated = cells[roles["error"]] if "error" in roles else ""
        cells[_ERROR] = "an item has no answer" if is_skipped and skips_fail else stated
        cells[_TEXT] = items.texts.get(keys[at % len(keys)], "")
        cell = tuple(cells[key].strip() for key in cell_keys)
        cells[_EPOCH] = str(repeats[cell])
        repeats[cell] += 1
    return (
        {"epoch": _EPOCH} | ({"prompt": _TEXT} if items.texts else {}) | roles | {"error": _ERROR}
    )
