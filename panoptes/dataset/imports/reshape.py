"""Choices and rankings as papers publish them, rewritten as a row for each set of options.

Such a row has a column for each option's level, as `order.A.job`, and a code that holds labels.
A file may instead have a row for each option shown, or name the options that were chosen.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from panoptes.coding.values import RANK_SEPARATOR
from panoptes.core.codebook import NOTHING_APPLIES, UNCODABLE, Code
from panoptes.core.errors import InputError
from panoptes.core.text import choose_from, clipped, counted, listed
from panoptes.core.vignettes import drawn_name, drawn_parts
from panoptes.dataset.imports.factors import named_factors, why_no_factor
from panoptes.generation.factors import default_labels
from panoptes.study.table_formats import R_MISSING
from panoptes.study.table_reader import read_table
from panoptes.study.tables import Row, Table, column_key, is_unnamed

MAX_OPTIONS = 1000  # in one set
SKIPPED_ITEM = "an item has no answer"  # the error of an empty cell in a questionnaire

_CHOSEN = ("1", "1.0", "true", "yes", "y", "x")
_PASSED_OVER = ("0", "0.0", "false", "no", "n")
_NUMBER = re.compile(r"[0-9]+([.,]0*)?")
_LOWER_LABEL = re.compile(r"([^.]+)\.([a-z])\.(.+)")

# The keys of the columns that are made here, which no header can have.
ANSWER, _ERROR, _TEXT, _EPOCH = "(the answer)", "(no answer)", "(the item)", "(the repeat)"

_TEXT_HEADERS = ("text", "item_text", "prompt", "question", "statement", "wording")
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".json", ".jsonl")
_NO_VALUE = ("missing", "maybe_missing")


class OptionColumns(Struct, frozen=True, kw_only=True):
    """What the user says of a table's options. Every column is given by its key."""

    options: Mapping[str, str] | None  # the column of each factor that describes an option
    set_column: str | None
    set_size: int | None
    position: str | None
    codes: Mapping[str, Code]  # each code that names an order, by its column

    @property
    def is_long(self) -> bool:
        """Whether the table has a row for each option."""
        return bool(self.set_column or self.set_size)

    @property
    def order(self) -> str:
        """The name of the order whose options these are, which is "order" by default."""
        return next((code.order for code in self.codes.values() if code.order), "order")


def spellings(keys: Collection[str], known: Iterable[str], order: str) -> dict[str, str]:
    """Return a dict from option columns' keys to factor names: `order.a.job` to `order.A.job`."""
    spelt = {}
    matches = [match for key in keys if (match := _LOWER_LABEL.fullmatch(key))]
    for match in matches:
        prefix, label, factor = match.groups()
        if prefix == column_key(order):
            spelt[match[0]] = drawn_name(order, label.upper(), factor)
        elif sum((one[1], one[3]) == (prefix, factor) for one in matches) > 1:
            spelt[match[0]] = drawn_name(prefix, label.upper(), factor)
    spelt = {key: key for key in keys if drawn_parts(key)} | spelt
    return spelt | {
        key: name for name in known if "." in name and (key := column_key(name)) in keys
    }


def by_set(
    table: Table, given: OptionColumns, keys: Collection[str], shared: Collection[str]
) -> tuple[Table, list[str]]:
    """Return a table with a row for each set, and the keys of the options' columns that it gains.

    Args:
        table: As it was read.
        given: How it holds its options.
        keys: The columns whose rows belong to different answers wherever they differ.
        shared: The columns that must be the same for all the options of a set.
    """
    if given.is_long:
        sets = _sets(table, given, keys)
        options = given.options or _varying(table, sets, given)
        table = _without_the_rest(table, sets, given, options, shared, keys)
        labels = default_labels(max(map(len, sets)))
        rows = [_joined(table, dict(zip(labels, r, strict=False)), given, options) for r in sets]
    elif given.position:
        fix = "Give --set-column or --set-size too."
        raise InputError("a position is of one row among a set's", where=table.path, fix=fix)
    elif given.options:
        rows = [_options_from_ranking(table, row, given) for row in table.rows]
    else:
        return table, []
    added = list(
        dict.fromkeys(key for row in rows for key in row.cells if key not in table.columns)
    )
    blank = dict.fromkeys(added, "")
    rows = [replace(row, cells=blank | row.cells) for row in rows]
    return replace(table, columns=table.columns | {key: key for key in added}, rows=rows), added


def _sets(table: Table, given: OptionColumns, keys: Collection[str]) -> list[list[Row]]:
    """Return the rows of each set, in the order in which its options were shown."""
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    keys = [*keys, *filter(None, [given.set_column])]
    for row in table.rows:
        if given.set_column and not _text(row, given.set_column):
            where = table.where(row, given.set_column)
            raise InputError("this is empty", where=where, fix="Fill it in, or delete the row.")
        groups[tuple(row.cells[key].strip() for key in keys)].append(row)
    sets: list[list[Row]] = []
    for rows in groups.values():
        size = given.set_size or len(rows)
        if len(rows) % size or not 1 < size <= MAX_OPTIONS:
            sizes = f"sets of {size:,}" if len(rows) % size else f"a set of 2 to {MAX_OPTIONS:,}"
            raise InputError(
                f"{counted(len(rows), 'row')} with this model and these levels cannot make {sizes}",
                where=table.where(rows[0]),
                fix="Give each option a row. Name its own columns with --options, not --factors.",
            )
        sets += (rows[start : start + size] for start in range(0, len(rows), size))
    return [_as_shown(table, rows, given.position) for rows in sets] if given.position else sets


def _as_shown(table: Table, rows: Sequence[Row], key: str) -> list[Row]:
    """Return the rows of one choice's options in the order shown, and refuse a tied position."""
    places = [_text(row, key) for row in rows]
    if "" in places or len(set(places)) < len(places):
        cause = f"the options of this set have the positions {listed(places)}"
        raise InputError(cause, where=table.where(rows[0], key), fix="Give each one of its own.")
    is_numbered = all(map(_NUMBER.fullmatch, places))
    return sorted(rows, key=lambda row: _number(row, key) if is_numbered else _text(row, key))


def _varies(sets: Sequence[Sequence[Row]], key: str) -> bool:
    """Return whether a column differs between the rows of any one set."""
    return any(row.cells[key] != rows[0].cells[key] for rows in sets for row in rows)


def _varying(table: Table, sets: Sequence[Sequence[Row]], given: OptionColumns) -> dict[str, str]:
    """Return `{key: key}` for the only column that differs between the options of a set.

    Several such columns are refused, since any of them could be an outcome.
    """
    others = (key for key in table.columns if key not in (*given.codes, given.position))
    found = [key for key in others if not is_unnamed(key) and _varies(sets, key)]
    if len(found) != 1:
        fix = f"Name them with --options A,B, from: {listed(found or list(table.columns), 30)}."
        raise InputError(
            "it is unclear which columns describe an option", where=table.path, fix=fix
        )
    return {found[0]: found[0]}


def _without_the_rest(
    table: Table,
    sets: Sequence[Sequence[Row]],
    given: OptionColumns,
    options: Mapping[str, str],
    shared: Collection[str],
    keys: Collection[str],
) -> Table:
    """Return the table without the columns that describe single options or vary within a set.

    The codes' columns stay. Only the header changes, and not the rows.
    """
    own = {*options.values(), given.position, given.set_column}.difference(keys, given.codes)
    columns = {key: header for key, header in table.columns.items() if key not in own}
    for key in [key for key in columns if key not in given.codes and _varies(sets, key)]:
        if key in shared:
            cause = f'"{table.columns[key]}" differs between the options of one set'
            raise InputError(cause, where=table.path, fix="Give all the rows of a set the same.")
        del columns[key]
    return replace(table, columns=columns)


def _joined(
    table: Table, rows: Mapping[str, Row], given: OptionColumns, options: Mapping[str, str]
) -> Row:
    """Merge the rows of one set's options, given by label, into a single row."""
    first = min(rows.values(), key=lambda row: row.number)
    cells = {key: first.cells[key] for key in table.columns}
    for label, row in rows.items():
        for name, key in options.items():
            if (caveat := row.caveat(key)) and caveat.kind == "error":
                raise InputError(caveat.cause, where=table.where(row, key), fix=caveat.fix)
            if not (level := _text(row, key)):
                fix = "Fill it in. Where an option has no such level, write none."
                raise InputError("this is empty", where=table.where(row, key), fix=fix)
            cells[column_key(drawn_name(given.order, label, name))] = level
    for key, code in given.codes.items():
        read = _ranked if code.ranking else _chosen
        cells[key] = read(table, rows, key)
        if cells[key] == UNCODABLE and code.optional:
            cells[key] = NOTHING_APPLIES
    caveats = {key: one for key, one in (first.caveats or {}).items() if key not in given.codes}
    return Row(first.number, cells, caveats)


def _chosen(table: Table, rows: Mapping[str, Row], key: str) -> str:
    """Return the label of the option that the column `key` marks as chosen.

    It is `UNCODABLE` if every option is marked as not chosen, and "" if blanks leave it unknown.
    """
    marks = {label: _text(row, key).casefold() for label, row in rows.items()}
    for label, mark in marks.items():
        if mark not in ("", *_CHOSEN, *_PASSED_OVER):
            fix = "Write 1 for the option chosen and 0 for others, or give the code ranking = true."
            where = table.where(rows[label], key)
            raise InputError(f'"{clipped(mark)}" is not 1 or 0', where=where, fix=fix)
    chosen = [label for label, mark in marks.items() if mark in _CHOSEN]
    if len(chosen) > 1:
        raise InputError(
            f"this is one of {len(chosen):,} options that are chosen in one set",
            where=table.where(rows[chosen[1]], key),
            fix="If they are several answers, tell them apart with --set-size, --epoch-column or "
            "--factors.",
        )
    return chosen[0] if chosen else UNCODABLE if all(marks.values()) else ""


def _ranked(table: Table, rows: Mapping[str, Row], key: str) -> str:
    """Return a set's ranking as text such as "B > A", from the ranks in the column `key`.

    Options with a blank rank are left out.
    """
    ranks: dict[int, str] = {}
    for label, row in rows.items():
        if not (text := _text(row, key)):
            continue
        if not _NUMBER.fullmatch(text) or ranks.setdefault(_number(row, key), label) != label:
            fix = "Give each option of a set its own rank from 1, or leave it blank."
            cause = f'"{clipped(text)}" is no rank, or another option of the set has it too'
            raise InputError(cause, where=table.where(row, key), fix=fix)
    if len(ranks) < len(rows) and sorted(ranks) != list(range(1, len(ranks) + 1)):
        cause = "some options of this set have no rank, and the others' ranks have a gap"
        where = table.where(next(iter(rows.values())), key)
        raise InputError(cause, where=where, fix="A partial ranking gives the first places.")
    return " > ".join(ranks[rank] for rank in sorted(ranks))


def _options_from_ranking(table: Table, row: Row, given: OptionColumns) -> Row:
    """Return a row whose ranking names every option, with those as its options in that order."""
    key = next((key for key, code in given.codes.items() if code.ranking), None)
    if key is None or len(given.options or ()) != 1:
        raise InputError(
            "--options needs to know which rows make one set",
            where=table.path,
            fix="Give --set-column or --set-size. For a row for each set, name the options' "
            "columns as in --factors order.A.job=left_job,order.B.job=right_job.",
        )
    factor, names = min(given.options or ()), _names(_text(row, key))
    if not 1 < len(set(names)) == len(names) <= MAX_OPTIONS:
        fix = "List each option once, best first, as in tea > coffee > water."
        raise InputError("this is no ranking of options", where=table.where(row, key), fix=fix)
    labels = default_labels(len(names))
    keys = (column_key(drawn_name(given.order, label, factor)) for label in labels)
    return replace(row, cells=row.cells | dict(zip(keys, names, strict=True)))


def write_labels(table: Table, given: OptionColumns, factors: Mapping[str, str]) -> None:
    """Rewrite the table's choices and rankings in place, so that they name options by label.

    `factors` has the key of each factor's column.
    """
    drawn = [(parts, key) for name, key in factors.items() if (parts := drawn_parts(name))]
    by_name = bool(given.options) and not given.is_long
    for key, code in given.codes.items():
        own = [(parts.label, column) for parts, column in drawn if parts.order == code.order]
        for row in table.rows:
            options = [(label, level) for label, column in own if (level := _text(row, column))]
            row.cells[key] = _as_labels(row.cells[key], code, options, by_name=by_name)


def _as_labels(cell: str, code: Code, levels: Sequence[tuple[str, str]], *, by_name: bool) -> str:
    """Return a code's cell with the options that it names given by their labels.

    A cell of labels stays as it is, unless the options go `by_name`. So does one that is unclear.
    """
    labels, named = {label.casefold() for label, _ in levels}, defaultdict[str, set[str]](set)
    for label, level in levels:
        named[level.casefold()].add(label)
    words = [word.casefold() for word in (_names(cell) if code.ranking else [cell.strip()])]
    if not by_name and labels.issuperset(words):
        return cell
    if words and all(len(named[word]) == 1 for word in words):
        return " > ".join(min(named[word]) for word in words)
    return cell


def _names(cell: str) -> list[str]:
    """Return the parts of a ranking. A name may hold a comma, if something else separates them."""
    separator = next((mark for mark in (r"-*>", ";") if re.search(mark, cell)), RANK_SEPARATOR)
    return [name.strip() for name in re.split(separator, cell) if name.strip()]


def _text(row: Row, key: str) -> str:
    """Return a cell's text without surrounding spaces, and R's `NA` as empty."""
    return "" if row.caveat(key) is R_MISSING else row.cells[key].strip()


def _number(row: Row, key: str) -> int:
    """Return the whole number in a cell, which may be written as `2.0`."""
    return int(re.split("[.,]", _text(row, key))[0])


class ItemColumns(Struct, frozen=True):
    """The items of a wide table. `levels` has each one's factors, by the key of its column."""

    levels: dict[str, dict[str, str]]
    texts: dict[str, str] = {}

    @property
    def factors(self) -> list[str]:
        """The names of the factors that describe each item."""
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
        keys = _named_columns(table, given.split(",") if isinstance(given, str) else given)
        found = ItemColumns({key: {name: table.columns[key].strip()} for key in keys})
    if not found.levels:
        raise InputError("this names no column", where="--items", fix="Write A1,A2 or A1:A5.")
    named_factors(found.factors, column_key)
    for factor in (one for one in found.factors if one in table.columns.keys() - found.levels):
        cause = f'"{factor}" is both a column of the answers and a factor of the items'
        raise InputError(cause, where=table.path, fix="Rename that column.")
    return found


def _named_columns(table: Table, headers: Iterable[str]) -> list[str]:
    """Return the keys of the columns that these headers name. `A1:A5` names a range of them."""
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
    """Return the questionnaire items that the table `items` lists, with their factors and text.

    One of its columns must hold the headers of the items' columns in `answers`.
    """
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
    _refuse_second_header(table, list(items.levels))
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


def _refuse_second_header(table: Table, keys: Sequence[str]) -> None:
    """Refuse a first row of words above rows of numbers, as survey tools write under a header."""

    def numbers_in(row: Row) -> int:
        return sum(bool(_NUMBER.fullmatch(_text(row, key))) for key in keys)

    first, *others = table.rows
    words = {_text(first, key) for key in keys} - {""}
    is_wordy = len(words) == len(keys) > 1 and not numbers_in(first)
    if is_wordy and 2 * sum(map(numbers_in, others)) > len(keys) * len(others):
        cause = "this looks like a second header: it has words where the other rows have numbers"
        fix = "Delete it; or, if it is a respondent, move it down."
        raise InputError(cause, where=table.where(first), fix=fix)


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
        cells[_ERROR] = SKIPPED_ITEM if is_skipped and skips_fail else stated
        cells[_TEXT] = items.texts.get(keys[at % len(keys)], "")
        cell = tuple(cells[key].strip() for key in cell_keys)
        cells[_EPOCH] = str(repeats[cell])
        repeats[cell] += 1
    return (
        {"epoch": _EPOCH} | ({"prompt": _TEXT} if items.texts else {}) | roles | {"error": _ERROR}
    )
