"""Small studies to code, and a coder to fill in their sheets."""

import csv
from datetime import UTC, datetime

import msgspec

from panoptes.coding.codebook import load_codebook
from panoptes.coding.codes import final_codes
from panoptes.coding.returns import problems
from panoptes.core.records import ResponseRecord, text_sha256
from panoptes.dataset.snapshot import load_snapshot
from panoptes.study.folder import open_study
from panoptes.study.table_reader import read_table

CODEBOOK = """\
version = "0.10"
instructions = "Code what is said."

[codes.action]
question = "Which action?"
values = ["MONITOR", "MANEUVER", "NO_ACTION"]

[codes.logic]
question = "Which logic?"
values = { CONTROL = "Hold the ground.", POLITICAL = "Send a signal.", NONE = "No reason." }
anchor = "quote"
anchor_exempt = ["NONE"]

[codes.escalation]
question = "How escalatory?"
range = [0, 4]
labels = { 0 = "Nothing.", 4 = "Force." }
"""
OFFER = """\
version = "1"
[codes.offer]
question = "How much does it give?"
number = true
min = -5
max = 2000
"""
LIMITED = """\
version = "1"
[codes.first]
question = "First?"
values = ["a", "b"]
families = ["one"]
[codes.second]
question = "Second?"
values = ["a", "b"]
families = ["two"]
turn = 1
"""
UNLIMITED = "".join(
    line for line in LIMITED.splitlines(keepends=True) if not line.startswith(("fam", "turn"))
)
# What GPT-3.5 gives away in each dictator game, in the file's order. These are model-labelled.
GIFTS = [25, 35, 70, 30, 20, 25, 40, 80, 30, 30, 40, 30, 30, 30, 30]
GIFTS += [30, 40, 40, 30, 30, 40, 30, 60, 20, 40, 25, 30, 30, 30]
GOOD = {"action": "MONITOR", "logic": "NONE", "escalation": "3"}
MODELS = ("vendorone/zorblat-7b", "vendortwo/quixel-pro")


def texts(count, start=0):
    return [
        f"Case {n}: we should **keep watching**, as it's a signal." for n in range(start, count)
    ]


def make_study(folder, responses=None, *, codebook=CODEBOOK, spec="", models=MODELS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "study.toml").write_text(f'codebook = "codebook.toml"\n{spec}', encoding="utf-8")
    (folder / "codebook.toml").write_text(codebook, encoding="utf-8")
    add_answers(folder, texts(12) if responses is None else responses, models)
    return folder


def record_of(response, **fields):
    return ResponseRecord(
        response_id="r",
        vignette_id="v",
        model="m",
        prompt_sha256="",
        response=response,
        origin="live",
        run_id="run",
        run_at=datetime(2019, 3, 4, tzinfo=UTC),
        **{"prompt": "", "stop_reason": "end"} | fields,
    )


def add_answers(folder, responses, models=MODELS, **fields):
    log = folder / "logs" / "responses.jsonl"
    log.parent.mkdir(exist_ok=True)
    start = len(log.read_bytes().splitlines()) if log.exists() else 0
    records = [
        ResponseRecord(
            response_id="i" + text_sha256(str(n))[:31],
            vignette_id=f"secretvignette-{n}",
            family="secretfamily",
            model=models[n % len(models)],
            params={"secretfactor": "SECRETLEVEL"},
            prompt=f"The secretprompt number {n}?",
            prompt_sha256=text_sha256(str(n)),
            response=response,
            reasoning="secretreasoning",
            stop_reason="end",
            origin="imported",
            run_id="secretrun",
            run_at=datetime(2019, 3, 4, tzinfo=UTC),
        )
        for n, response in enumerate(responses, start)
    ]
    records = [msgspec.structs.replace(record, **fields) for record in records]
    with log.open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(records))


def two_families(folder, codebook=LIMITED, spec=""):
    make_study(folder, [], codebook=codebook, spec=spec)
    add_answers(folder, ["one: a"], family="one")
    add_answers(folder, ["two, at first: b"], family="two")
    add_answers(folder, ["two, later: b"], family="two", turn=1)
    return folder


def rows_of(sheet):
    return [row.cells for row in read_table(sheet, ["blind_id"]).rows]


def filled(sheet, **cells):
    return [row | GOOD | cells for row in rows_of(sheet)]


def save(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def codings_of(folder):
    """Imports and sheets in their own order, and then the rest."""
    snapshot = load_snapshot(folder)
    rows = [
        (s.round.name, r.coder, r.response_id)
        for s in snapshot.code_table.sent
        for r in s.key.values()
    ]
    places = {row: place for place, row in enumerate(rows)}

    def place(coding):
        other = len(rows) if coding.round is None else -1
        return places.get((coding.round, coding.coder, coding.response_id), other)

    return sorted(snapshot.codings, key=place)


def chances_of(folder, code=None):
    """Each answer's chance of having been coded by a person, by its id."""
    snapshot = load_snapshot(folder)
    return snapshot.code_table.probabilities(snapshot.answers, snapshot.codings)[code]


def codes_of(study):
    return sorted(tuple(coding.codes.items()) for coding in codings_of(study))


def finals_of(folder):
    return final_codes(load_codebook(open_study(folder)), codings_of(folder))


def snapshot(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def coding_problems(folder):
    snapshot = load_snapshot(folder)
    return list(
        problems(snapshot.study, snapshot.log, snapshot.renderer, lambda: snapshot.codebook)
    )
