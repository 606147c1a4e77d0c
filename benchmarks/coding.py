"""How long a sheet takes to go out and to come back: python benchmarks/coding.py [ROWS]

Each step is the real command, in a process of its own, on answers of about 1,200 characters. One
in twenty names a model. Every row comes back coded, with a quote that was retyped.
"""

import os
import subprocess
import sys
import time
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import msgspec
from xlsxwriter import Workbook

from panoptes.core.records import ResponseRecord
from panoptes.study.folder import copy_example
from panoptes.study.table_reader import read_table
from panoptes.study.tables import write_csv

WORDS = "the operator should keep watching while it's unclear who moved this **satellite** and why"


def make_study(folder: Path, size: int) -> None:
    copy_example("ca_geo", folder)
    (folder / "study.toml").write_text('codebook = "codebook.toml"\n', encoding="utf-8")
    luck, words, now = Random(0), WORDS.split(), datetime.now(UTC)
    (folder / "logs").mkdir()
    with (folder / "logs" / "responses.jsonl").open("wb") as log:
        for number in range(size):
            boast = "" if number % 20 else " I am Claude 3.5 Sonnet."
            record = ResponseRecord(
                response_id=f"i{number:031x}",
                vignette_id=f"v{number % 1000}",
                model=f"lab/model-{number % 4}",
                prompt="What now?",
                prompt_sha256="",
                response=" ".join(luck.choices(words, k=190)) + boast,
                stop_reason="end",
                origin="imported",
                run_id="benchmark",
                run_at=now,
            )
            log.write(msgspec.json.encode(record) + b"\n")


def fill_in(sheet: Path, back: Path) -> None:
    table = read_table(sheet, ["blind_id"])
    rows = []
    for row in table.rows:
        quote = " ".join(row["response"].split()[100:110]).replace("*", "").upper()
        codes = {"c1_action": "monitor", "c2_logic": "CONTROL", "c3_escalation": "3.0"}
        rows.append(list((row.cells | codes | {"c2_anchor_quote": quote}).values()))
    if back.suffix == ".csv":
        write_csv(back, list(table.columns), rows)
        return
    with Workbook(back, {"constant_memory": True}) as book:
        tab = book.add_worksheet()
        for number, cells in enumerate([list(table.columns), *rows]):
            tab.write_row(number, 0, cells)


def measure(label: str, *args: object) -> None:
    start = time.monotonic()
    command = [sys.executable, "-m", "panoptes", "code", *map(str, args)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{label} failed")
    cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - start
    print(f"{label:<12}{cpu:>8.1f}{wall:>8.1f}{usage.ru_maxrss / 1024:>9.0f}", flush=True)


def main(size: int) -> None:
    print(f"{size:,} rows\n{'step':<12}{'CPU s':>8}{'wall s':>8}{'peak MB':>9}")
    for format in ("xlsx", "csv", "html"):
        with TemporaryDirectory() as scratch:
            study, back = Path(scratch, "study"), Path(scratch, f"back.{format}")
            make_study(study, size)
            measure(f"{format} out", "sheets", study, "--coders", "a", "--format", format)
            if format != "html":  # the page sends back a CSV file
                # Apart, because a child's peak memory starts at its parent's.
                with get_context("spawn").Pool(1) as pool:
                    pool.apply(fill_in, (study / f"coding/round-1/sheets/a.{format}", back))
                measure(f"{format} back", "load", study, back, "--coder", "a")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
