"""Large sweeps and long logs."""

import sys
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from pathlib import Path

from benchmarks.meter import Reading, measure
from benchmarks.rig import ANSWER_CHARS, PANOPTES, Rig
from benchmarks.rows import Row
from panoptes.core.calls import ModelResponse, Usage
from panoptes.core.records import ResponseRecord
from panoptes.core.sources import Cell
from panoptes.dispatch.executor import record_of
from panoptes.generation.plan import plan
from panoptes.study.files import append_lines
from panoptes.study.folder import open_study

MILLION = 1_000_000
_FLAT_OUT = ("--workers=2", "--concurrency=200")
_seconds = attrgetter("seconds")
_QUICK = {"latency": 0.02}
_ANSWER = ModelResponse(
    text="word " * (ANSWER_CHARS // 5), stop_reason="end", usage=Usage(255, 375)
)

_BARE_SCAN = """
import sys, msgspec
class Line(msgspec.Struct, gc=False):
    response_id: str
decode = msgspec.json.Decoder(Line).decode
with open(sys.argv[1], "rb", buffering=1 << 20) as log:
    done = {decode(line).response_id for line in log}
"""


def million(rig: Rig) -> Iterator[Row]:
    """A million distinct vignettes through a fleet, to the end."""
    model = rig.model(**_QUICK)
    reading = rig.sweep(model, MILLION, *_FLAT_OUT)
    first = rig.stats(model)["first_paid_at"] - reading.started_at
    yield Row("A million cells: first call", f"{first:.1f} s", "within 15 s", first <= 15)
    yield from _memory(reading, "all")
    yield Row("  the whole sweep", f"{reading.seconds:.0f} s")


def ends(rig: Rig) -> Iterator[Row]:
    """The start of a million-cell sweep, and its last 10,000 cells after a resume."""
    model = rig.model(**_QUICK)
    with rig.study(model, MILLION) as root:
        start = measure([*PANOPTES, "run", root, *_FLAT_OUT, "--limit=100"], rig.env)
    first = rig.stats(model)["first_paid_at"] - start.started_at
    yield Row("A million cells: first call", f"{first:.1f} s", "within 15 s", first <= 15)
    with rig.study(rig.model(**_QUICK), MILLION, epochs=100) as root:
        _fill_log(root, MILLION - 10_000)
        yield from _memory(measure([*PANOPTES, "run", root, *_FLAT_OUT], rig.env), "last 10,000")


def _memory(reading: Reading, cells: str) -> Iterator[Row]:
    for role, name, most in (("redis", "Redis", 50), ("run", "the `run` process", 300)):
        mb = reading.peak_mb[role]
        yield Row(f"  {name}, {cells} cells", f"{mb:.0f} MB", f"under {most} MB", mb < most)
    worker, writer = reading.peak_mb["provider"], reading.peak_mb["writer"]
    yield Row(f"  a worker, and the writer, {cells} cells", f"{worker:.0f} MB, {writer:.0f} MB")


def growth(rig: Rig) -> Iterator[Row]:
    """100,000 cells against 10,000."""
    (few_ms, few), (many_ms, many) = (_per_cell(rig, cells) for cells in (10_000, 100_000))
    change = many_ms / few_ms - 1
    measured = f"{change:+.0%} ({many_ms:.2f} ms against {few_ms:.2f})"
    yield Row("100,000 cells against 10,000: time", measured, "within 20%", abs(change) <= 0.2)
    before, after = few.peak_mb["provider"], many.peak_mb["provider"]
    measured = f"{after:.0f} MB against {before:.0f}"
    yield Row("  a worker's memory", measured, "flat (within 5%)", after <= 1.05 * before)
    yield from _memory(many, "100,000")


def _per_cell(rig: Rig, cells: int) -> tuple[float, Reading]:
    """From the first call to the last. A stated limit, out of reach, leaves out the ramp."""
    model = rig.model(**_QUICK)
    reading = rig.sweep(model, cells, *_FLAT_OUT, limits={"requests_per_minute": 10**7})
    stats = rig.stats(model)
    return (stats["last_paid_at"] - stats["first_paid_at"]) / cells * 1000, reading


def resume(rig: Rig) -> Iterator[Row]:
    """`status` and a rerun with nothing to buy on a million-line log, against a bare scan of it."""
    for shape, epochs in (("10,000 vignettes", 100), ("a million vignettes", 1)):
        with rig.study(rig.model(**_QUICK), MILLION, epochs=epochs) as root:
            log = _fill_log(root, MILLION)
            status, run = [*PANOPTES, "status", root], [*PANOPTES, "run", root]
            first = measure(status, rig.env)
            commands = ([sys.executable, "-c", _BARE_SCAN, log], status, run)
            rounds = [[measure(command, rig.env) for command in commands] for _ in range(3)]
            scan, again, rerun = (min(each, key=_seconds) for each in zip(*rounds, strict=True))
            log.touch()  # as after a run or a copy, when the log's bytes are checked
            touched = measure(status, rig.env)
        yield Row(f"A million lines, {shape}: bare scan", f"{scan.seconds:.1f} s")
        for name, reading, most in (
            ("`status`, the first time", first, None),
            ("`status`", again, 1),
            ("`status`, once the log has changed", touched, 1),
            ("a rerun with nothing to buy", rerun, 1.5),
        ):
            times, mb = reading.seconds / scan.seconds, reading.peak_mb["run"]
            measured = f"{times:.1f}x ({reading.seconds:.1f} s, {mb:.0f} MB)"
            if most is None:
                yield Row(f"  {name}", measured)
            else:
                target = f"at most {most}x, in 300 MB"
                yield Row(f"  {name}", measured, target, times <= most and mb <= 300)


def answer_to(cell: Cell) -> ResponseRecord:
    return record_of(cell.remaining({}).call, _ANSWER, "benchmark", 0.5)


def _fill_log(root: Path, lines: int) -> Path:
    log = root / "logs" / "responses.jsonl"
    log.parent.mkdir()
    (source,) = plan(open_study(root))
    records = map(answer_to, islice(source.cells(), lines))
    while batch := list(islice(records, 10_000)):
        append_lines(log, batch)
    return log
