"""Reading `[analysis] reference`: what people answered, as published rates, means or effects."""

import math
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.codebook import UNCODABLE, Code
from panoptes.core.errors import InputError, Problem
from panoptes.core.text import choose_from, clipped, did_you_mean, listed
from panoptes.core.vignettes import OPTION, drawn_parts, position_name, spelling
from panoptes.dataset.imports.transcripts import comparable
from panoptes.dataset.scales import TOTAL, merged_codes
from panoptes.dataset.snapshot import Snapshot
from panoptes.study.files import MB, named_file, reading
from panoptes.study.table_reader import read_table
from panoptes.study.tables import (
    Row,
    Table,
    column_key,
    is_percentage,
    read_numbers,
    refuse_unclear_marks,
)
from panoptes.study.toml import place

MAX_ROWS = 50_000
MAX_BYTES = 50 * MB
CONTRAST = ("factor", "level", "baseline")
FIGURES = ("estimate", "n", "se", "sd", "low", "high")

# How papers, R, SPSS and Stata head each figure's column, without spaces or punctuation.
_HEADERS = {
    "n": re.compile(r"n|samplesize|n?obs|observations|respondents|participants"),
    "se": re.compile(r"sem?|(st|std|standard)err(or)?(mean)?"),
    "sd": re.compile(r"sd|std|(st|std|standard)dev(iation)?"),
    "low": re.compile(r"(ci|conf)?(low|lower|ll)(ci|bound|limit)?"),
    "high": re.compile(r"(ci|conf)?(high|upper|ul)(ci|bound|limit)?"),
}
_BLANKS = frozenset(("", "na", "n/a", "#n/a", "nan", "null", ".", "-", "\N{EN DASH}"))
_ROUNDING = 0.03  # by which published shares may miss their total
_REACH = 1.96

Levels = tuple[tuple[str, str], ...]  # some factors, each with a level


class Entry(Struct, frozen=True, kw_only=True):
    """One published rate, mean or effect for people. A number that the file omits is NaN."""

    row: int
    outcome: str
    cell: Levels
    contrast: tuple[str, ...] = ()  # of an effect: its factor, level and baseline
    estimate: float
    n: float = math.nan
    se: float = math.nan
    sd: float = math.nan


class Published(Struct, frozen=True, kw_only=True):
    """People's published figures for one code, or for one scale's score."""

    code: str
    numeric: bool  # `points` are in the code's own units, and not shares
    points: Sequence[Entry]  # rates, means or effects; of a rating's steps, their means
    shares: Sequence[Entry] = ()  # if each cell has a whole distribution: every value's share

    @property
    def is_effects(self) -> bool:
        """Whether its figures are differences between levels, and not rates or means."""
        return bool(self.points[0].contrast)

    @property
    def has_errors(self) -> bool:
        """Whether the file gives enough to know each figure's sampling error."""
        return all(
            one.se >= 0 or (one.n >= 0 and (one.sd >= 0 or not self.numeric)) for one in self.points
        )


def level_key(level: str) -> str:
    """Return a level in a form that ignores capitals, spaces and how a number is written."""
    return " ".join(comparable(level).casefold().split())


def read_reference(snapshot: Snapshot) -> list[Published]:
    """Return what the study's reference says of each code.

    Raises:
        InputError: If the file cannot be read, or could be read in two ways.
    """
    if snapshot.study.spec.analysis.reference is None:
        return []
    table = reference_table(snapshot)
    reader, by_code = _ReferenceReader(snapshot, table), defaultdict(list)
    for entry in reader.entries():
        by_code[entry.outcome.partition("=")[0]].append(entry)
    if not by_code:
        raise InputError("no row has an estimate", where=table.path, fix="Fill in `estimate`.")
    published = [reader.published(code, entries) for code, entries in by_code.items()]
    if not all(one.has_errors for one in published):
        reader.refuse_unread_numbers()
    return published


def reference_table(snapshot: Snapshot) -> Table:
    """Return the reference's file as text, with each figure under its own key in `FIGURES`."""
    study = snapshot.study
    name = study.spec.analysis.reference or ""
    if not (path := named_file(study.root, name)).is_file():
        where = place(study.path, "analysis", "reference")
        files = (one.name for one in study.root.iterdir())
        fix = did_you_mean(name, files) or "Name it by its path from study.toml."
        raise InputError(f'there is no file "{name}"', where=where, fix=fix)
    with reading(path, MAX_BYTES), path.open("rb") as file:  # as Excel saves "Unicode Text"
        encoding = "utf-16" if file.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE) else None
    table = read_table(path, ("outcome", "estimate"), encoding=encoding, encoding_option="")
    if len(table.rows) > MAX_ROWS:
        cause = f"a reference has at most {MAX_ROWS:,} rows, and this has {len(table.rows):,}"
        raise InputError(cause, where=path, fix="Give people's rates, and not their answers.")
    # Unmerged, since an empty level would stand for all levels.
    return _with_plain_headers(table.unmerged(), factor_names(snapshot))


def unplanned_levels(snapshot: Snapshot, published: Sequence[Published]) -> Iterator[Problem]:
    """Yield a warning for each factor for which the reference has levels that the study lacks."""
    design, given = snapshot.design, defaultdict[str, dict[str, None]](dict)
    for entry in (entry for one in published for entry in one.points):
        for name, level in (*entry.cell, *product(entry.contrast[:1], entry.contrast[1:])):
            given[name][level] = None
    for name, factor in (design.factors | design.drawn_factors).items():
        known = {level_key(spelling(level)): spelling(level) for level in factor.levels}
        if others := [level for level in given[name] if level_key(level) not in known]:
            cause = f"the study's {name} lacks {listed(others, 5)}, whose rows are left out"
            fix = did_you_mean(others[0], known.values()) or ""
            where = str(
                named_file(snapshot.study.root, snapshot.study.spec.analysis.reference or "")
            )
            yield Problem("unplanned-level", where, cause, fix, "warning")


def factor_names(snapshot: Snapshot) -> dict[str, str]:
    """Return the factor names that a reference may use, keyed by their form as a column key."""
    design = snapshot.design
    names = [*design.factors, *design.drawn_factors, "family", "turn", "speaker"]
    for name in sorted({name for params in snapshot.logged_levels() for name in params}):
        parts = drawn_parts(name)
        names.append(parts.factor if parts else name)
    names += (name for family in design.families for name in family.spec.tables)
    names += snapshot.questionnaire.describing
    if any(code.order for code in snapshot.codebook.codes):
        names += OPTION, position_name(names)
    return {column_key(name): name for name in names}


class _ReferenceReader:
    """Turns a table's rows into entries, and each code's entries into what it publishes."""

    def __init__(self, snapshot: Snapshot, table: Table) -> None:
        self._table, self._factors = table, factor_names(snapshot)
        codes, self._scales = snapshot.codebook.codes, snapshot.questionnaire.spec
        self._codes = {code.name: code for code in merged_codes(codes)}
        self._outcomes = [one for code in self._codes.values() for one in _outcomes(code)]
        scores = (one for one in snapshot.questionnaire.outcomes(codes) if ":" in one.name)
        self._scores = {one.name: one for one in scores}
        for score in self._scores.values():
            self._outcomes += list(_outcomes(score))[: 1 if _is_number(score) else None]
        self._spellings = defaultdict(list)
        for outcome in self._outcomes:
            for spelt in {outcome, outcome.rpartition("=")[2]}:
                self._spellings[_outcome_key(spelt)].append(outcome)
        self._is_long = "factor" in table and "level" in table
        own = {"outcome", *FIGURES, *(CONTRAST if self._is_long else ())}
        others = [key for key in table.columns if key not in own]
        self._columns = sorted(key for key in others if key in self._factors)
        self._ignored = [table.columns[key] for key in others if key not in self._factors]
        self._percentages: set[int] = set()  # the rows whose estimate says that it is one

    def _where(self, row: int) -> str:
        """Return the file and a row's number, for an error."""
        return f"{self._table.path}, row {row}"

    def entries(self) -> Iterator[Entry]:
        """Yield an entry for each row with an estimate, and refuse a figure given twice."""
        table, firsts = self._table, dict[object, int]()
        self._refuse_misspelt_columns()
        columns = {key: self._numbers(key) for key in FIGURES if key in table}
        is_effects = "baseline" in table and any(row["baseline"].strip() for row in table.rows)
        if is_effects and not self._is_long:
            fix = "Add the columns `factor` and `level`."
            raise InputError("a `baseline` is of an effect", where=table.path, fix=fix)
        for at, row in enumerate(table.rows):
            figures = {key: column[at] for key, column in columns.items()}
            if math.isnan(figures["estimate"]):
                continue
            cell, contrast = self._place(row, is_effects)
            if contrast and level_key(contrast[1]) == level_key(contrast[2]):
                continue  # papers list the baseline, with an effect of 0
            width = figures.pop("high", math.nan) - figures.pop("low", math.nan)
            if math.isnan(figures.get("se", math.nan)):
                figures["se"] = abs(width) / (2 * _REACH)
            if is_percentage(row["estimate"]):
                self._percentages.add(row.number)
                if not any(is_percentage(row[key]) for key in ("se", "low") if key in table):
                    figures["se"] /= 100
            outcome, cell = self._on_a_scale(row, self._outcome(row), cell)
            entry = Entry(row=row.number, outcome=outcome, cell=cell, contrast=contrast, **figures)
            key = outcome, _cell_key(cell), tuple(map(level_key, contrast))
            if (first := firsts.setdefault(key, row.number)) != row.number:
                fix = "Keep one of them."
                if self._ignored:
                    fix += f" These columns are no factors of the study: {listed(self._ignored)}."
                cause = f"row {first} has the same outcome and levels"
                raise InputError(cause, where=table.where(row), fix=fix)
            yield entry

    def refuse_unread_numbers(self) -> None:
        """Refuse an ignored column of numbers, which may hold the errors that figures lack."""
        for header in self._ignored:
            if not all(map(math.isnan, read_numbers(row[header] for row in self._table.rows))):
                raise InputError(
                    f'the numbers under "{clipped(header)}" may be the errors of its figures',
                    where=self._table.path,
                    fix="Give those as `n`, `sd`, `se`, or the `low` and `high` of a 95% interval. "
                    "If it holds something else, remove it.",
                )

    def _refuse_misspelt_columns(self) -> None:
        """Refuse an ignored column whose header is nearly a factor's name."""
        unused = [name for key, name in self._factors.items() if key not in self._table]
        for header in self._ignored:
            if guess := did_you_mean(header, unused):
                cause = f'the column "{header}" is no factor of this study'
                raise InputError(cause, where=self._table.path, fix=f"{guess} Else remove it.")

    def _numbers(self, key: str) -> list[float]:
        """Return a column as numbers, with NaN for a blank, and refuse anything else."""
        rows, is_count = self._table.rows, key == "n"
        texts = [row[key].strip().strip("()") for row in rows]
        refuse_unclear_marks(
            texts, lambda at: self._table.where(rows[at], key), groups=False, is_count=is_count
        )
        numbers = read_numbers(texts, groups=False, is_count=is_count)
        for row, text, number in zip(self._table.rows, texts, numbers, strict=True):
            where = self._table.where(row, key)
            if math.isnan(number) and text.casefold() not in _BLANKS:
                fix = "Write one number, or leave it empty."
                raise InputError(f'"{clipped(text)}" is not a number', where=where, fix=fix)
            if number < {"n": 0, "se": 0, "sd": 0}.get(key, -math.inf):
                raise InputError(f"{text} is negative", where=where, fix="Leave it empty.")
        return numbers

    def _place(self, row: Row, is_effects: bool) -> tuple[Levels, tuple[str, ...]]:
        """Return a row's (factor, level) pairs and, for an effect, its (factor, level, baseline).

        An empty level stands for all of a factor's levels, and is left out.
        """
        levels = {self._factors[key]: row[key].strip() for key in self._columns}
        contrast: tuple[str, ...] = ()
        if self._is_long:
            named, level = row["factor"].strip(), row["level"].strip()
            if named and column_key(named) not in self._factors:
                cause = f'"{clipped(named)}" is not a factor of this study'
                fix = choose_from(named, self._factors.values())
                raise InputError(cause, where=self._table.where(row, "factor"), fix=fix)
            factor = self._factors.get(column_key(named), "")
            if is_effects:
                contrast = factor, level, row["baseline"].strip()
            else:
                levels[factor] = level
            if not all(contrast) or bool(named) != bool(level):
                fix = "Fill them in. A file holds effects or rates, and not both."
                cause = "this row lacks its `factor`, its `level` or its `baseline`"
                raise InputError(cause, where=self._table.where(row), fix=fix)
        return tuple(sorted(one for one in levels.items() if one[1])), contrast

    def _outcome(self, row: Row) -> str:
        """Return the study's outcome that a row names, however the row spells it."""
        text = row["outcome"].strip()
        if len(found := self._spellings.get(_outcome_key(text), [])) == 1:
            return found[0]
        cause = f'"{clipped(text)}" is not an outcome, as rates.csv would spell it'
        fix = choose_from(text, found or self._outcomes)
        raise InputError(cause, where=self._table.where(row, "outcome"), fix=fix)

    def _on_a_scale(self, row: Row, outcome: str, cell: Levels) -> tuple[str, Levels]:
        """Return a row's outcome and levels, with the outcome renamed if it is a scale's score.

        It is one if the row names no item. The scale then moves from the levels into the name.
        """
        levels, (code, equals, value) = dict(cell), outcome.partition("=")
        scores = [name for name in self._scores if name.startswith(f"{code}:")]
        if not (self._scales and scores) or self._scales.items in levels:
            return outcome, cell
        scale = levels.pop(self._scales.by or "", TOTAL)
        if (
            len(found := self._spellings.get(_outcome_key(f"{code}:{scale}{equals}{value}"), []))
            == 1
        ):
            return found[0], tuple(levels.items())
        fix = f"Name its {self._scales.items}, or give a score's mean, such as {scores[0]}."
        cause = f"{outcome} would be averaged over a questionnaire's items"
        raise InputError(cause, where=self._table.where(row, "outcome"), fix=fix)

    def published(self, name: str, entries: Sequence[Entry]) -> Published:
        """Return one code's entries as a `Published`, with distributions if all are complete."""
        code = (self._codes | self._scores)[name]
        is_number = _is_number(code)
        means = [one for one in entries if is_number and "=" not in one.outcome]
        rates = [one for one in entries if not is_number or "=" in one.outcome]
        by_cell = defaultdict(list)
        for entry in rates:
            by_cell[_cell_key(entry.cell), entry.contrast].append(entry)
        is_exclusive = code.kind in ("nominal", "ordinal") and not code.order
        cells = [self._as_shares(own, is_exclusive) for own in by_cell.values()]
        if cells and is_exclusive and not entries[0].contrast:
            wholes = [self._whole(own, code) for own in cells]
            if all(wholes):
                points = map(_mean_step, wholes) if is_number else _listed(cells, wholes, code)
                shares = [entry for own in wholes for entry in own]
                return Published(code=name, numeric=is_number, points=[*points], shares=shares)
        if means and rates:
            cause = f"{name} has both its mean and the shares of only some of its steps"
            fix = "Give every step in every cell, or the mean alone."
            raise InputError(cause, where=self._where(rates[0].row), fix=fix)
        for entry in (one for one in means if not one.contrast):
            self._require_on_scale(entry, code)
        return Published(
            code=name, numeric=bool(means), points=means or [*_listed(cells, cells, code)]
        )

    def _as_shares(self, entries: Sequence[Entry], is_exclusive: bool) -> list[Entry]:
        """Return one cell's rates from 0 to 1. A distribution may be in percent, or counts."""
        total, sizes = sum(one.estimate for one in entries), [one.n for one in entries]
        is_whole = is_exclusive and len(entries) > 1 and not entries[0].contrast
        is_plain = is_whole and entries[0].row not in self._percentages
        unit = 1.0
        if is_plain and (abs(total / 100 - 1) <= _ROUNDING or total in (sizes[0], sum(sizes))):
            unit = total if total > 1 + _ROUNDING else 1
        # An `n` that follows the shares counts those who gave each value.
        given = [size for size in sizes if size >= 0]
        size = min(given, default=math.nan)
        if is_whole and len(set(given)) > 1 and len(given) == len(sizes):
            gaps = (abs(one.n / sum(given) - one.estimate / unit) for one in entries)
            size = sum(given) if max(gaps) <= _ROUNDING else size
        shares = [
            replace(
                one, estimate=one.estimate / unit, se=one.se / unit, n=size if is_whole else one.n
            )
            for one in entries
        ]
        for one in shares:
            if not (-1 if one.contrast else 0) <= one.estimate <= 1:
                figure = one.estimate * unit
                fix = f"For {figure:g} percent, write {figure / 100:g} or {figure:g}%."
                raise InputError(f"{figure:g} is not a share", where=self._where(one.row), fix=fix)
        return shares

    def _whole(self, entries: Sequence[Entry], code: Code) -> list[Entry]:
        """Return an entry for every value of a code in one cell, with shares that add up to 1.

        One missing share is inferred. The list is empty if the shares cannot be completed.
        """
        given = {one.outcome: one for one in entries}
        total = sum(one.estimate for one in entries)
        outcomes = [f"{code.name}={value}" for value in code.values]
        lacking = [outcome for outcome in outcomes if outcome not in given]
        if total > 1 + _ROUNDING or (not lacking and total < 1 - _ROUNDING):
            cause = f"the shares of {code.name} in this cell add up to {total:.3g}, and not to 1"
            fix = "Mend them. If some people gave no answer, give shares of those who did."
            raise InputError(cause, where=self._where(entries[0].row), fix=fix)
        rest = max(1 - total, 0) if len(lacking) == 1 else 0
        if total + rest < 1 - _ROUNDING:
            return []
        given |= {
            outcome: replace(entries[0], outcome=outcome, estimate=rest) for outcome in lacking
        }
        return [
            replace(given[outcome], estimate=given[outcome].estimate / (total + rest))
            for outcome in dict.fromkeys([*outcomes, *given])
        ]

    def _require_on_scale(self, entry: Entry, code: Code) -> None:
        """Refuse a mean that lies outside its code's range."""
        lowest = -math.inf if code.min is None else code.min
        highest = math.inf if code.max is None else code.max
        if code.values:
            lowest, highest = int(code.values[0]), int(code.values[-1])
        if not lowest <= entry.estimate <= highest:
            cause = f"a mean of {entry.estimate:g} is off the scale, {lowest:g} to {highest:g}"
            fix = f"Put people's answers on the scale of {code.name}."
            raise InputError(cause, where=self._where(entry.row), fix=fix)


def _with_plain_headers(table: Table, factors: Collection[str]) -> Table:
    """Return the table with a header such as "Std. Error" taken for `se`, unless it is a factor."""
    renamed = {}
    for figure, spellings in _HEADERS.items():
        # The level of an interval is part of its name, and only 95% is taken out.
        found = [key for key in table.columns if spellings.fullmatch(re.sub(r"[\W_]|95", "", key))]
        found = [key for key in found if key not in factors]
        if len(found) == 1 and figure not in table:
            renamed[found[0]] = figure
    columns = {renamed.get(key, key): header for key, header in table.columns.items()}
    rows = [
        replace(row, cells={renamed.get(key, key): cell for key, cell in row.cells.items()})
        for row in table.rows
    ]
    return replace(table, columns=columns, rows=rows)


def _is_number(code: Code) -> bool:
    """Return whether a code's values are ratings or numbers, and so have a mean."""
    return code.kind in ("ordinal", "number")


def _outcomes(code: Code) -> Iterator[str]:
    """Yield the names of a code's outcomes, as `rates.csv` spells them."""
    if _is_number(code) or code.order:
        yield code.name
    if not code.order:
        yield from (f"{code.name}={value}" for value in code.values)
    if code.kind == "nominal" and not code.order:
        yield f"{code.name}={UNCODABLE}"


def _outcome_key(outcome: str) -> tuple[str, ...]:
    """Return an outcome's code and value in a form that ignores their spelling."""
    return tuple(map(level_key, outcome.split("=", 1)))


def _cell_key(cell: Levels) -> Levels:
    """Return a cell in a form that ignores how its levels are spelt."""
    return tuple((factor, level_key(level)) for factor, level in cell)


def _listed(
    cells: Sequence[Sequence[Entry]], scaled: Sequence[Sequence[Entry]], code: Code
) -> Iterator[Entry]:
    """Yield the entries of `scaled` for the outcomes that the file gives in `cells`.

    A code with two values yields only one of them, since the other mirrors it.
    """
    is_mirrored = code.kind == "nominal" and len(code.values) == 2
    for given, own in zip(cells, scaled, strict=True):
        by_outcome: Mapping[str, Entry] = {one.outcome: one for one in own}
        if is_mirrored and len(own) == 2:
            yield by_outcome.get(cells[0][0].outcome, own[0])
        else:
            yield from (by_outcome[one.outcome] for one in given)


def _mean_step(shares: Sequence[Entry]) -> Entry:
    """Return an entry with a rating's mean and SD, given an entry for each value's share."""
    steps = {int(one.outcome.partition("=")[2]): one.estimate for one in shares}
    mean = sum(step * share for step, share in steps.items())
    sd = math.sqrt(sum((step - mean) ** 2 * share for step, share in steps.items()))
    code = shares[0].outcome.partition("=")[0]
    return replace(shares[0], outcome=code, estimate=mean, sd=sd, se=math.nan)
