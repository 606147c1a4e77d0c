"""Checking rounds, keys and returned files against each other and the log."""

from collections.abc import Iterator, Sequence

from panoptes.coding.codebook import load_codebook
from panoptes.coding.coded import load_coded
from panoptes.coding.keys import read_key, read_population
from panoptes.coding.rounds import Round, RoundFiles, check_version, read_rounds
from panoptes.core.errors import InputError
from panoptes.core.spelling import counted
from panoptes.study.folder import Study

_Logged = dict[str, tuple[int, int]]


def problems(study: Study) -> Iterator[str]:
    """What is wrong with a study's coding, a line each."""
    try:
        rounds = read_rounds(study)
        yield from _orphans(study, rounds)
        records = study.logs.records() if rounds else ()
        logged = {record.response_id: (record.epoch, record.turn) for record in records}
        for round_ in rounds:
            yield from _round_problems(study, round_, logged)
        if study.spec.codebook is not None:
            check_version(study, load_codebook(study), rounds)
    except InputError as error:
        yield from str(error).splitlines()


def _orphans(study: Study, rounds: Sequence[Round]) -> Iterator[str]:
    known = {RoundFiles(study, round_).key for round_ in rounds}
    for key in sorted(set((study.root / "keys").glob("round-*.csv")) - known):
        yield f"{key}: this key has no record, coding/{key.stem}/round.json, so it is not used"


def _round_problems(study: Study, round_: Round, logged: _Logged) -> Iterator[str]:
    files = RoundFiles(study, round_)
    try:
        key, population = read_key(study, round_).values(), read_population(study, round_)
        strays = [row for row in key if logged.get(row.response_id) != (row.epoch, row.turn)]
        if strays:
            yield f"{files.key}: the log does not match {counted(len(strays), 'row')}"
        if outside := [row for row in key if row.response_id not in population]:
            yield f"{files.population}: it lacks {counted(len(outside), 'row')} of the key"
        for coder in round_.coders:
            for path in list(files.returns(coder).values())[-1:]:
                load_coded(study, [round_], path, coder)
    except InputError as error:
        yield from str(error).splitlines()
    loaded = {path for coder in round_.coders for path in files.returns(coder).values()}
    for path in sorted(set(files.coded.glob("[!.~]*")) - loaded):
        yield f"{path}: this file is not used. Load it with `panoptes code load`, and move it away"
