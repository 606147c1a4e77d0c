"""What every part shares: one simulator process, a scratch folder, and the same workload."""

import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.meter import Reading, environment, measure
from panoptes.simulator.control import Simulator
from panoptes.study.logs import Logs
from tests.support.logs import failures_in

PANOPTES = (sys.executable, "-P", "-m", "panoptes")

PREAMBLE = "A satellite drifts towards ours, and its operator does not answer. " * 15  # 1 KB
ANSWER_CHARS = 1500
MAX_TOKENS = 512
USUAL = {"latency": 0.5, "jitter": 0.2, "answer_chars": ANSWER_CHARS}

_STUDY = """families = ["bench.toml"]
epochs = {epochs}
budget_usd = 100_000

[models.bench]
model = "{provider}/{model}"
api = "{api}"
max_tokens = {max_tokens}
price = {{ input = 2, output = 10 }}
limits = {{ {limits} }}
"""
_FAMILY = """name = "bench"
template = "{preamble}Case {{{{ hundred }}}}-{{{{ unit }}}}."

[factors]
hundred = {hundreds}
unit = {units}
"""


class Rig:
    def __init__(self, simulator: Simulator, scratch: Path) -> None:
        self.simulator = simulator
        self.scratch = scratch
        self.env = {
            "HOME": str(scratch),
            "OPENAI_BASE_URL": f"{simulator.url}/v1",
            "OPENAI_API_KEY": "simulated",
            "ANTHROPIC_BASE_URL": simulator.url,
            "ANTHROPIC_API_KEY": "simulated",
        }
        self._numbers = count()

    def model(self, **settings: Any) -> str:
        """A new model of the simulator, with limits and counts of its own."""
        name = f"bench-{next(self._numbers)}"
        self.simulator.configure(models={name: USUAL | settings})
        return name

    def stats(self, model: str) -> dict[str, Any]:
        stats: dict[str, Any] = self.simulator.stats()["models"].get(model, {})
        return stats

    @contextmanager
    def study(
        self,
        model: str,
        cells: int,
        *,
        epochs: int = 1,
        provider: str = "openai",
        limits: Mapping[str, float] = {},
    ) -> Iterator[Path]:
        """A study of so many cells, with a price and a budget. Vignettes come by the hundred."""
        hundreds, rest = divmod(cells, 100 * epochs)
        assert hundreds
        assert not rest
        root = self.scratch / model
        root.mkdir()
        study = _STUDY.format(
            epochs=epochs,
            provider=provider,
            model=model,
            api="messages" if provider == "anthropic" else "chat",
            max_tokens=MAX_TOKENS,
            limits=", ".join(f"{name} = {value}" for name, value in limits.items()),
        )
        family = _FAMILY.format(
            preamble=PREAMBLE, hundreds=list(range(hundreds)), units=list(range(100))
        )
        (root / "study.toml").write_text(study, encoding="utf-8")
        (root / "bench.toml").write_text(family, encoding="utf-8")
        try:
            yield root
        finally:
            shutil.rmtree(root)

    def sweep(self, model: str, cells: int, *flags: object, **study: Any) -> Reading:
        """`panoptes run` on a new study. Each cell must be paid for once, and be in the log."""
        with self.study(model, cells, **study) as root:
            reading = measure([*PANOPTES, "run", root, *flags], self.env)
            with (root / "logs" / "responses.jsonl").open("rb") as log:
                logged = sum(1 for _ in log)
            paid = self.stats(model)["paid"]
            if not cells == logged == paid:
                causes = Counter(failure.cause for failure in failures_in(Logs(root)))
                raise RuntimeError(f"{cells} cells, {paid} paid for, {logged} logged: {causes}")
        return reading


@contextmanager
def open_rig() -> Iterator[Rig]:
    command = [*PANOPTES, "simulate", "--port=0"]
    with (
        TemporaryDirectory(prefix="panoptes-bench-") as scratch,
        subprocess.Popen(
            command,
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Linux shares the CPU by session, and each worker has one
        ) as process,
    ):
        assert process.stdout
        try:
            yield Rig(Simulator(process.stdout.readline().strip()), Path(scratch))
        finally:
            process.terminate()
