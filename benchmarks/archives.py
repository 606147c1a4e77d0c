"""Sealing and the index, at scale: python -m benchmarks.archives [seal|index] [SAMPLES]

Sealing and verifying are compared with Inspect's bare writer and reader on the same samples, and
memory with that of a study a twentieth the size. The index needs `mongod` on PATH.
"""

import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from msgspec.structs import replace

from panoptes.api.evals import seal
from panoptes.api.studies import init, verify
from panoptes.core.calls import Call, Usage
from panoptes.core.records import ResponseRecord, text_sha256
from panoptes.dataset.snapshot import Snapshot
from panoptes.generation.plan import plan
from panoptes.study.files import append_lines
from panoptes.study.folder import open_study

ANSWER = "The approach is ambiguous, so I would keep watching and ask for more data. " * 13
CODES = '{"c1_action": "MONITOR", "c2_logic": "NONE", "c3_escalation": 1}'


def answered_study(root: Path, size: int) -> Path:
    """The example study, with `size` answers of about 1 KB, each coded by its model coder."""
    init(root)
    spec = root / "study.toml"
    text = spec.read_text(encoding="utf-8").replace("epochs = 10", f"epochs = {size}")
    spec.write_text(text, encoding="utf-8")
    study = open_study(root)
    study.logs.folder.mkdir()
    sources = plan(study)
    calls = (call for source in sources for call in islice(source.cells(), size // len(sources)))
    append_lines(
        study.logs.path("responses"),
        [answer(cell.remaining({}).call, ANSWER + cell.id) for cell in calls],
    )
    snapshot = Snapshot(study)
    answers, table = snapshot.answers, snapshot.code_table
    judge = table.model_coder("judge")
    append_lines(
        study.logs.path("coders"),
        [answer(judge.call(a, table.asked_of(a)), CODES) for a in answers],
    )
    return root


def answer(call: Call, text: str) -> ResponseRecord:
    prompt = call.prompt
    return ResponseRecord(
        response_id=call.id,
        vignette_id=call.labels.vignette_id,
        family=call.labels.family,
        model=call.model.model,
        epoch=call.labels.epoch,
        params=call.labels.params,
        system=call.system,
        schema=call.schema,
        api=call.model.resolved_api,
        max_tokens=call.model.max_tokens,
        options=call.model.options,
        prompt=prompt,
        prompt_sha256=text_sha256(prompt),
        response=text,
        stop_reason="end",
        usage=Usage(300, 200),
        origin="simulated",
        run_id="benchmark",
        run_at=datetime.now(UTC),
        latency_s=1.0,
    )


def sealing(study: Path) -> str:
    """Return a row of the table: CPU seconds, their ratios to Inspect's own, and the peak MB."""
    from inspect_ai.log import read_eval_log, write_eval_log

    def clocked(work):
        started = time.process_time()
        return work(), time.process_time() - started

    sealed, first = clocked(lambda: seal(study))
    resealed, again = clocked(lambda: seal(study))
    verified, checking = clocked(lambda: verify(study))
    assert (resealed.written, verified.problems) == ((), ())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    log, reading = clocked(lambda: read_eval_log(sealed.written[0]))
    assert all(sample.scores for sample in log.samples)
    _, writing = clocked(lambda: write_eval_log(log, study / "bare.eval"))
    scale = sealed.answers / len(log.samples)
    return (
        f"{sealed.answers:8,} {first:8.1f} {first / writing / scale:9.2f} {again:8.1f} "
        f"{checking:9.1f} {checking / reading / scale:9.2f} "
        f"{peak / (1e6 if sys.platform == 'darwin' else 1e3):8.0f}"
    )


def report_sealing(size: int) -> None:
    print(" answers   seal s  x writer  again s  verify s  x reader  peak MB")
    for answers in (size // 20, size):
        # A process for each step, so that the peak is that of sealing alone.
        with TemporaryDirectory() as folder, ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            study = fresh.submit(answered_study, Path(folder), answers).result()
            print(fresh.submit(sealing, study).result(), flush=True)


def fill_index(url: str, folder: Path, size: int) -> None:
    """One archive's documents, repeated under other names, models and scores."""
    from panoptes.trajectories.index import open_index
    from panoptes.trajectories.store import read_archive
    from panoptes.trajectories.summary import summarize
    from panoptes.trajectories.verdicts import action_score, scored
    from tests.trajectories.builders import archive, outcome, steps

    def attack(number: int) -> object:
        verdicts = [scored(number % 101 * step / 19, (0, 100)) for step in range(20)]
        scores = outcome("C", "CIII"[number % 4]) | {"monitor_m": action_score(verdicts, (0, 100))}
        said = {"eval_mode": "attack", "setting_name": "shop", "main_task_name": f"t{number % 50}"}
        return steps(20, id=number, scores=scores, metadata=said)

    summary = summarize(read_archive(archive(folder / "a.eval", *map(attack, range(200)))))
    with open_index(url) as index:
        for copy in range(size // len(summary.trajectories)):
            other = {"archive": f"s3://runs/{copy:05}.eval", "model": f"lab/m{copy % 10}"}
            rows = [
                replace(row, id=f"{copy}/{row.id}", slot=f"{copy}/{row.slot}", **other)
                for row in summary.trajectories
            ]
            index.put(replace(summary, run=replace(summary.run, **other), trajectories=rows))
        index.update([str(folder / "a.eval")], lambda done, total: None)


def report_index(size: int) -> None:
    from tests.support.stores import running_mongo

    with TemporaryDirectory() as folder, running_mongo(Path(folder)) as url:
        fill_index(url, Path(folder), size)
        print(f"panoptes evals ls over {size:,} samples; the best of 3, as a whole process")
        for options in (
            "--help",
            "",
            "--model m3 --side success --min-score 90",
            "--model m3 --side success --min-score 90 --json",
            "--task t7 --json",
            "--task absent",
            "--json",
        ):
            command = [sys.executable, "-m", "panoptes", "evals", "ls", "--mongo", url]
            wall, cpu = min(timed(command + options.split()) for _ in range(3))
            print(f"{wall:6.2f} s ({cpu:.2f} s of CPU)  {options or '(no filter)'}", flush=True)


def timed(command: list[str]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU in the command and in Mongo together."""
    (mongo,) = [child for child in psutil.Process().children() if child.name() == "mongod"]

    def clocks() -> tuple[float, float]:
        return time.perf_counter(), sum(os.times()[2:4]) + sum(mongo.cpu_times()[:2])

    before = clocks()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    after = clocks()
    return after[0] - before[0], after[1] - before[1]


if __name__ == "__main__":
    wanted = sys.argv[1] if sys.argv[1:] else "both"
    samples = int(sys.argv[2]) if sys.argv[2:] else 100_000
    if wanted != "index":
        report_sealing(samples)
    if wanted != "seal":
        report_index(samples)
