"""Time and memory of `panoptes report` on a large coded study.

    python benchmarks/report.py [--responses 100000] [--keep DIR] [--against CHECKOUT] [--choices]

Each study has 4 models, answers of about 1,500 characters, and three codes, one with an anchor.
A model has coded every answer and two people a sample, so all three sources are estimated.

With `--against`, the other checkout builds the studies, since it may not read newer ones. Against
release 0.2, the target is a third of its CPU where people code a sample. A miss exits 1.

With `--choices`, it times a conjoint and pairs of 500 items, which a rule reads. Neither may take
longer than the study of ordinary answers with a table of items. For scale it also times the least
that an ordinary study can be: the conjoint's factors crossed, with one code of two values.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from random import Random

from panoptes.api.coding import load_sheet, make_sheets
from panoptes.core.calls import Call, Usage
from panoptes.core.codebook import ActionType, StrategicLogic
from panoptes.core.records import ResponseRecord, text_sha256
from panoptes.dataset.snapshot import Snapshot
from panoptes.generation.plan import plan
from panoptes.study.files import append_lines
from panoptes.study.folder import Study, open_study

CHECKOUT = Path(__file__).resolve().parents[1]
TARGET = 1 / 3
MODELS = 4
WORDS = [f"word{number}" for number in range(5000)]
CODEBOOK = f"""version = "1"
codes.action = {{ question = "?", values = {json.dumps(list(ActionType))} }}
codes.logic = {{ question = "?", values = {json.dumps(list(StrategicLogic))}, anchor = "quote" }}
codes.escalation = {{ question = "?", range = [0, 4] }}
"""
FAMILY = """name = "large"
template = "{{ item.text }} {{ a }} {{ b }} {{ c }}"
factors = { a = [1, 2, 3], b = ["x", "y"], c = [true, false] }
tables.item = { file = "items.csv", id = "id" }
"""
PER_ITEM = 12 * MODELS

ATTRIBUTES = {f"f{n}": [f"level{level}" for level in range(4 + n % 2)] for n in range(7)}
FACTORS = "".join(f"factors.{name} = {json.dumps(own)}\n" for name, own in ATTRIBUTES.items())
PROFILE = " ".join(f"{{{{ {name} }}}}" for name in ATTRIBUTES)
DRAWN = 'template = "{{ order }}"\norders.order = '
# Each family, in how many orders it asks a set, and what its code holds.
CHOICES = {
    "a conjoint of 7 attributes": (
        f'{DRAWN}{{ draw = {json.dumps(list(ATTRIBUTES))}, template = "{PROFILE}" }}\n{FACTORS}',
        2,
        'order = "order"',
    ),
    "pairs of 500 items": (
        f'{DRAWN}{{ draw = ["item"] }}\nfactors.item = {json.dumps(WORDS[:500])}\n',
        2,
        'order = "order"',
    ),
    "the same 7 factors crossed, with no options": (
        f'template = "{PROFILE}"\n{FACTORS}',
        1,
        'values = ["A", "B"]',
    ),
}


def build(root: Path, items: int, epochs: int, sample: int | None) -> None:
    random = Random(0)
    root.mkdir(parents=True)
    models = "".join(f'models.m{n}.model = "sim/m{n}"\n' for n in range(MODELS))
    files = {
        "study.toml": f'families = ["large.toml"]\ncodebook = "codebook.toml"\nepochs = {epochs}\n'
        f'coders.judge.model = "sim/judge"\n{models}',
        "large.toml": FAMILY,
        "codebook.toml": CODEBOOK,
        "items.csv": "id,text\n" + "".join(f"i{n},{prose(random, 60)}\n" for n in range(items)),
    }
    for name, text in files.items():
        (root / name).write_text(text, encoding="utf-8")
    study = open_study(root)
    calls = (cell.remaining({}).call for source in plan(study) for cell in source.cells())
    log(study, "responses", ((call, prose(random, 170)) for call in calls))
    snapshot = Snapshot(study)
    answers, table = snapshot.answers, snapshot.code_table
    judge = table.model_coder("judge")
    replies = (
        (judge.call(a, table.asked_of(a)), json.dumps(codes(a.record.response, random)))
        for a in answers
    )
    log(study, "coders", replies)
    for coder, sheet in make_sheets(root, ["a", "b"], sample=sample, format="csv").sheets.items():
        with sheet.open(encoding="utf-8-sig", newline="") as file:
            rows = [row | codes(row["response"], random) for row in csv.DictReader(file)]
        with (root / "filled.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        load_sheet(root, root / "filled.csv", coder)
    # These answers have no reasoning, so the round is also one of version 1, which 0.1 can read.
    record = root / "coding/round-1/round.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"v": 1}), encoding="utf-8")


def build_choices(root: Path, name: str, responses: int) -> None:
    random, (family, orders, values) = Random(0), CHOICES[name]
    root.mkdir(parents=True)
    models = "".join(f'models.m{n}.model = "sim/m{n}"\n' for n in range(MODELS))
    files = {
        "study.toml": 'families = ["large.toml"]\ncodebook = "codebook.toml"\nepochs = 1\n'
        f"coders.read.rules.pick = {{}}\n{models}",
        "large.toml": f'name = "large"\nsample = {responses // MODELS // orders}\n{family}',
        "codebook.toml": f'version = "1"\ncodes.pick = {{ question = "?", {values} }}\n',
    }
    for file, text in files.items():
        (root / file).write_text(text, encoding="utf-8")
    study = open_study(root)
    calls = (cell.remaining({}).call for source in plan(study) for cell in source.cells())
    log(study, "responses", ((call, random.choice("AAB")) for call in calls))


def prose(random: Random, words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def codes(text: str, random: Random) -> dict[str, object]:
    """The text decides the codes, but for one judgement in twenty."""
    truth = int(text_sha256(text), 16) if random.random() < 0.95 else random.randrange(180)
    return {
        "action": list(ActionType)[truth % 6].value,
        "logic": list(StrategicLogic)[truth // 6 % 6].value,
        "quote": " ".join(text.split()[20:28]),
        "escalation": truth // 36 % 5,
    }


def log(study: Study, name: str, answered: Iterable[tuple[Call, str]]) -> None:
    study.logs.folder.mkdir(exist_ok=True)
    records = (
        ResponseRecord(
            response_id=call.id,
            vignette_id=call.labels.vignette_id,
            family=call.labels.family,
            model=call.model.model,
            epoch=call.labels.epoch,
            params=call.labels.params,
            system=call.system,
            schema=call.schema,
            prompt=call.prompt,
            prompt_sha256=text_sha256(call.prompt),
            response=text,
            stop_reason="end",
            usage=Usage(150, 400),
            origin="simulated",
            run_id="benchmark",
            run_at=datetime.now(UTC),
        )
        for call, text in answered
    )
    while chunk := list(islice(records, 5000)):
        append_lines(study.logs.path(name), chunk)


def build_with(checkout: Path, root: Path, shape: tuple[object, ...], how: str = "build") -> None:
    """Build a study in a process of its own, since a child's peak memory starts from ours."""
    program = (
        f"import pathlib, sys; from benchmarks.report import {how}; "
        f"{how}(pathlib.Path(sys.argv[1]), *{shape})"
    )
    subprocess.run([sys.executable, "-c", program, root], cwd=checkout, check=True)


def measure(name: str, root: Path, checkout: Path) -> float:
    """Print what a report takes with nothing derived to start from, and return its CPU time."""
    shutil.rmtree(root / "derived", ignore_errors=True)
    started = time.perf_counter()
    command = [sys.executable, "-m", "panoptes", "report", str(root)]
    child = subprocess.Popen(
        command, cwd=checkout, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    assert child.stderr
    errors = child.stderr.read()
    _, status, used = os.wait4(child.pid, 0)
    assert status == 0, errors.decode()
    peak = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    page = (root / "derived/report/index.html").stat().st_size / 1e6
    wall, cpu = time.perf_counter() - started, used.ru_utime + used.ru_stime
    print(f"{name:<58}{wall:8.1f}{cpu:8.1f}{peak:10.0f}{page:10.1f}", flush=True)
    return cpu


def choices_missed(folder: Path, responses: int, ordinary: float) -> bool:
    """Time each study of `CHOICES`, and return whether choices took over the `ordinary` time."""
    missed = False
    for number, (name, (_, orders, _)) in enumerate(CHOICES.items()):
        if not (root := folder / f"choices-{number}").exists():
            build_with(CHECKOUT, root, (name, responses), "build_choices")
        ratio = measure(name, root, CHECKOUT) / ordinary
        print(f"{'  as a share of the first':<66}{ratio:8.2f}")
        missed |= orders > 1 and ratio > 1
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description="Time `panoptes report` on large studies.")
    parser.add_argument("--responses", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="build the studies here, or reuse them")
    parser.add_argument("--against", type=Path, help="also time the Panoptes in this checkout")
    parser.add_argument("--choices", action="store_true", help="time choices among drawn options")
    options = parser.parse_args()
    many = -(-options.responses // PER_ITEM)
    shapes = [(2, -(-many // 2), 1000), (many, 1, 1000), (many, 1, None)]
    print(f"{'study':<58}{'wall s':>8}{'CPU s':>8}{'peak MB':>10}{'page MB':>10}")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for number, (items, epochs, sample) in enumerate(shapes):
            if options.choices and number != 1:
                continue
            root = (options.keep or Path(scratch)).resolve() / f"study-{number}"
            if not root.exists():
                build_with(options.against or CHECKOUT, root, (items, epochs, sample))
            people = f"{sample:,}" if sample else "all"
            name = f"{items * 12:,} vignettes x {epochs:,} epochs, people code {people}"
            cpu = measure(name, root, CHECKOUT)
            if options.against:
                ratio = cpu / measure("  the other checkout", root, options.against)
                print(f"{'  ours as a share of it':<66}{ratio:8.2f}")
                missed |= sample is not None and ratio > TARGET
            if options.choices:
                missed |= choices_missed(root.parent, options.responses, cpu)
    sys.exit(missed)


if __name__ == "__main__":
    main()
