"""The sheets that came back: keeping them, reading them again, and checking them for `verify`.

They are the originals, so codes are parsed from them on every read.
"""

import codecs
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from panoptes.coding.imported import imported_codings, read_imported
from panoptes.coding.release_0_2 import shown_in_0_2
from panoptes.coding.rendering import Masker, Renderer, text_hash
from panoptes.coding.rounds import (
    KeyRow,
    Round,
    RoundFiles,
    check_version,
    encoding_of,
    read_key,
    read_population,
    read_rounds,
    text_digest,
)
from panoptes.coding.sheet_reader import (
    CodedSheet,
    Texts,
    open_sheet,
    with_kept_file,
    with_new_file,
)
from panoptes.coding.values import NOT_ASKED
from panoptes.core.codebook import Codebook
from panoptes.core.errors import InputError, ManyInputErrors
from panoptes.core.records import Answer
from panoptes.core.sources import Log
from panoptes.core.text import choose_from, counted, listed
from panoptes.study.files import reading, write_whole
from panoptes.study.folder import Study
from panoptes.study.table_reader import MAX_BYTES

_CURE = "Restore it from a copy, or move it away and load a corrected file."


class Loaded(Struct, frozen=True, kw_only=True):
    """The result of loading a coder's file, of which the study stores a copy at `kept`.

    The counts cover all of that coder's files for the round.
    """

    round: str
    coder: str
    coded: int
    uncoded: int
    kept: Path
    supersedes: Path | None = None  # the coder's last file, wherever both give a code
    is_new: bool = True  # false if the same file was loaded last time
    warnings: tuple[str, ...] = ()
    notes: dict[str, str] = {}  # the coder's notes on rows that they left uncoded, by blind id
    from_earlier: int = 0  # the coded rows that only earlier files have
    changed: int = 0  # the codes to which an earlier file gave another value


class SentRound:
    """A round that has gone out: which text each row showed, and what has come back."""

    def __init__(self, study: Study, round_: Round, renderer: Renderer) -> None:
        self.round, self.files = round_, RoundFiles(study, round_)
        self._study, self._renderer = study, renderer

    @cached_property
    def key(self) -> dict[str, KeyRow]:
        """The rows of the round's key, by blind id."""
        return read_key(self._study, self.round)

    @cached_property
    def population(self) -> frozenset[str]:
        """The ids of all the responses that the round could have drawn."""
        return frozenset(read_population(self._study, self.round))

    @cached_property
    def has_returns(self) -> bool:
        """Whether any coder has sent a file back."""
        return any(map(self.files.returns, self.round.coders))

    @cached_property
    def sheets(self) -> list[CodedSheet]:
        """A `CodedSheet` for each coder. One who has sent nothing back has no rows."""
        return [self.sheet(coder) for coder in self.round.coders]

    def sheet(self, coder: str, texts: Texts | None = None) -> CodedSheet:
        """Return a coder's returned files merged into one sheet, in which later codes override.

        Given `texts`, each file is checked against them, and the first fault is raised.
        """
        key = {blind_id: row for blind_id, row in self.key.items() if row.coder == coder}
        sheet = CodedSheet(self.round, coder, key)
        for path in self.files.returns(coder).values():
            try:
                sheet = with_kept_file(sheet, path, texts)
            except InputError as error:
                cure = InputError("it was changed after it was loaded", where=path, fix=_CURE)
                raise ManyInputErrors([error, cure]) from None
        return sheet

    def showed(self, row: KeyRow, answer: Answer) -> bool:
        """Return whether a row showed this very answer, and not another logged under its id."""
        if row.text_hash:
            return row.text_hash == text_hash(answer, self.round.show)
        # An older key has only a hash of the first letters of the text, as it was masked.
        text = self._text(answer)
        return text_digest(text) == row.text_digest or any(
            text_digest(mask(text)) == row.text_digest for mask in self._maskers
        )

    def texts(self, log: Log) -> Texts:
        """Return each row's text before masking, by response id, or None where it has changed."""
        rows = {row.response_id: row for row in self.key.values()}
        counting = (a for a in self._renderer.answers() if a.record.response_id in rows)
        answers = {answer.record.response_id: answer for answer in counting}
        answers |= {one: Answer("", log[one]) for one in rows.keys() - answers.keys() if one in log}
        return {
            one: self._text(answer) if self.showed(rows[one], answer) else None
            for one, answer in answers.items()
        }

    def _text(self, answer: Answer) -> str:
        """Return an answer's text before masking, as the release that made this round showed it."""
        if self.round.v < 3:
            return answer.record.response if self.round.v == 1 else shown_in_0_2(answer.record)
        return self._renderer.response(answer, self.round.show)

    @cached_property
    def _maskers(self) -> list[Masker]:
        """The maskers that an older round may have used, as the study's models may have changed."""
        codebook, declared = self.round.codebook, self._study.spec.models
        names = {row.model for row in self.key.values()}
        then = {declared[name].model if name in declared else name for name in names}
        return [
            Masker(one, codebook.mask, codebook.unmask) for one in (then, self._renderer.models)
        ]


def load_returned_sheet(
    study: Study,
    log: Log,
    renderer: Renderer,
    codebook: Codebook,
    rounds: Sequence[Round],
    path: Path,
    coder: str,
    encoding: str | None = None,
) -> Loaded:
    """Check a coder's file and, if it has no fault, keep it as it came after their earlier ones."""
    coder = _known_coder(study, rounds, coder)
    with reading(path, MAX_BYTES):
        content = path.read_bytes()
    table, round_ = open_sheet(study, rounds, path, coder, encoding)
    sent = SentRound(study, round_, renderer)
    earlier, texts = sent.sheet(coder), sent.texts(log)
    sheet = with_new_file(earlier, table, texts)
    if path.read_bytes() != content:
        raise InputError("it changed while it was read", where=path, fix="Load it again.")
    _, last = max(sent.files.returns(coder).items(), default=(0, None))
    encoding = encoding and codecs.lookup(encoding).name
    if last and (last.read_bytes(), encoding_of(last)) == (content, encoding):
        kept, last, is_new = last, None, False
    else:
        kept, is_new = sent.files.next_return(coder, path.suffix, encoding), True
        write_whole(kept, content)
    return Loaded(
        round=round_.name,
        coder=coder,
        coded=len(sheet.rows),
        uncoded=len(sheet.key) - len(sheet.rows),
        kept=kept,
        supersedes=last,
        is_new=is_new,
        warnings=tuple(_load_warnings(sheet, texts, codebook)),
        notes=sheet.notes,
        from_earlier=len(sheet.rows) - sheet.in_last_file,
        changed=sum(
            sheet.rows[blind_id].codes[name] != value
            for blind_id, row in earlier.rows.items()
            for name, value in row.codes.items()
        ),
    )


def _known_coder(study: Study, rounds: Sequence[Round], coder: str) -> str:
    """Return a coder's name as the rounds spell it, or raise `InputError` if they had no sheet."""
    if not rounds:
        fix = "Make some with `panoptes code sheets`."
        raise InputError("no sheets have gone out", where=study.root, fix=fix)
    known = {name.casefold(): name for round_ in rounds for name in round_.coders}
    if (name := known.get(coder.strip().casefold())) is None:
        fix = choose_from(coder, known.values())
        raise InputError(f'no sheet was made for "{coder}"', where=study.root, fix=fix)
    return name


def _load_warnings(sheet: CodedSheet, texts: Texts, codebook: Codebook) -> Iterator[str]:
    """Yield a warning for the codes of a loaded file that will not be used, or if it has none."""
    if not (sheet.in_last_file or sheet.notes):
        yield "no row is coded. Is this the sheet as it went out, and not the one that came back?"
    if sheet.unasked:
        yield f"{counted(sheet.unasked, 'code')} will not be used, since the cell said {NOT_ASKED}."
    then = sheet.round.codebook
    if changed := [name for name, _ in then.definitions().items() - codebook.definitions().items()]:
        yield (
            f"{sheet.round.name} went out under codebook {then.version}. Its codes of "
            f"{listed(sorted(changed))} are kept, but not used, since that has changed."
        )
    if lost := sum(texts.get(sheet.key[blind_id].response_id) is None for blind_id in sheet.rows):
        yield (
            f"the codes of {counted(lost, 'row')} are kept, but not used: the answer that counts "
            "is no longer the text that the sheet showed."
        )


def problems(
    study: Study, log: Log, renderer: Renderer, load_codebook: Callable[[], Codebook]
) -> Iterator[str]:
    """Yield a line for each thing that is wrong with a study's stored sheets, keys and imports."""
    try:
        rounds = read_rounds(study)
        yield from _keys_without_rounds(study, rounds)
        for round_ in rounds:
            yield from _round_problems(SentRound(study, round_, renderer), log)
        if study.spec.codebook is not None:
            codebook = load_codebook()
            check_version(study, codebook, rounds)
            list(imported_codings(read_imported(study), codebook, rounds))
    except InputError as error:
        yield from str(error).splitlines()


def _keys_without_rounds(study: Study, rounds: Sequence[Round]) -> Iterator[str]:
    """Yield a line for each key file whose round has no record."""
    known = {RoundFiles(study, round_).key for round_ in rounds}
    for key in sorted(set((study.root / "keys").glob("round-*.csv")) - known):
        yield f"{key}: this key has no record, coding/{key.stem}/round.json, so it is not used"


def _round_problems(sent: SentRound, log: Log) -> Iterator[str]:
    """Yield a line for each mismatch between one round's key, its returned files and the log."""
    round_, files = sent.round, sent.files
    try:
        key, population = sent.key.values(), sent.population
        records = {row.response_id: log[row.response_id] for row in key if row.response_id in log}
        logged = {one: (record.epoch, record.turn) for one, record in records.items()}
        strays = [row for row in key if logged.get(row.response_id) != (row.epoch, row.turn)]
        if strays:
            yield f"{files.key}: the log does not match {counted(len(strays), 'row')}"
        if outside := [row for row in key if row.response_id not in population]:
            yield f"{files.population}: it lacks {counted(len(outside), 'row')} of the key"
        texts = sent.texts(log) if sent.has_returns else {}
        for coder in round_.coders:
            sent.sheet(coder, texts)
    except InputError as error:
        yield from str(error).splitlines()
    loaded = {path for coder in round_.coders for path in files.returns(coder).values()}
    for path in sorted(set(files.coded.glob("[!.~]*")) - loaded):
        yield f"{path}: this file is not used. Load it with `panoptes code load`, and move it away"
