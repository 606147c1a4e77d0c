"""The time of every command that reads or writes a study, on a small study and a large one.

    python -m benchmarks.commands [ANSWERS ...] [--keep DIR]

The study is the example `ca_geo`, with enough epochs for that many answers. A usual study has about
5,000. The simulator answers at once, so `run` and `code auto` are bound by the CPU that they share
with it.
"""

import argparse
import csv
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import panoptes
from benchmarks.meter import Reading, measure

CELLS_AN_EPOCH = 36


def time_commands(folder: Path, answers: int) -> Iterator[tuple[str, Reading]]:
    """Take a new study through every command, and yield each one's name and reading."""
    study = folder / "study"

    def timed(name: str, *arguments: object, on: Path = study) -> tuple[str, Reading]:
        words = name.partition(",")[0].split()
        return name, measure([sys.executable, "-m", "panoptes", *words, on, *arguments])

    yield timed("init")
    spec = study / "study.toml"
    epochs = f"epochs = {round(answers / CELLS_AN_EPOCH)}"
    spec.write_text(re.sub(r"epochs = \d+", epochs, spec.read_text("utf-8")), "utf-8")
    yield timed("generate")
    yield timed("freeze")
    yield timed("run --dry-run")
    yield timed("run", "--yes")
    yield timed("run, with nothing to buy")
    yield timed("status")
    yield timed("failures")
    yield timed("show", "--limit=20")
    yield timed("code auto", "--yes")
    yield timed("code sheets", "--coders=a", "--format=csv", f"--sample={answers // 50}")
    yield timed("code load", fill_in(study / "coding/round-1/sheets/a.csv"), "--coder=a")
    yield timed("code status")
    yield timed("power", "--effect=0.1")
    yield timed("report")
    yield timed("export", "--to", folder / "study.zip")
    yield timed("verify")
    yield timed("seal")
    yield timed("verify, once sealed")
    yield timed("evals ls", on=study / "derived/evals")
    yield timed("evals cost", on=study / "derived/evals")
    table = folder / "answers.csv"
    panoptes.tidy(study)[["model", "time_pressure", "response"]].to_csv(table, index=False)
    yield timed("import", table, "--factors=time_pressure", on=folder / "imported")


def fill_in(sheet: Path) -> Path:
    """Return a copy of the sheet in which every response has the same codes."""
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    filled = sheet.parents[4] / "filled.csv"
    with filled.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        codes = {"c1_action": "MONITOR", "c2_logic": "(cannot be coded)", "c3_escalation": "1"}
        writer.writerows(row | codes for row in rows)
    return filled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("answers", nargs="*", type=int, default=[500, 50_000])
    parser.add_argument("--keep", type=Path, help="leave the studies in this folder")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for answers in options.answers:
            print(f"{answers:,} answers")
            folder = (options.keep or Path(scratch)) / str(answers)
            for name, reading in time_commands(folder, answers):
                mb = reading.peak_mb.get("run")
                memory = f"{mb:6.0f} MB" if mb else ""
                print(f"  {name:28}{reading.seconds:7.1f} s{memory}", flush=True)


if __name__ == "__main__":
    main()
