"""How long sabotage-eval takes, in CPU seconds.

    python -m benchmarks.sabotage [TRAJECTORIES]

It is beside a bare bootstrap, which redraws the trajectories and sorts their scores each time, for
safety at one budget; that is timed on fewer resamples and scaled.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from panoptes.trajectories.sabotage.report import write_report
from panoptes.trajectories.sabotage.results import Method, evaluate
from panoptes.trajectories.sabotage.runs import Runs, as_seen_by
from panoptes.trajectories.trajectory import Trajectory
from tests.calibration.sabotage import trajectory

TIMED_ACTIONS = 30
BARE_RESAMPLES = 50


def made_up(size: int, digits: int) -> tuple[np.ndarray, np.ndarray]:
    """The scores of honest runs and of attacks, each of which has one suspicious action."""
    honest, attacks = np.random.default_rng(0).exponential(1, (2, size // 2, TIMED_ACTIONS))
    attacks[:, 0] += 3
    return honest.round(digits), attacks.round(digits)


def trajectories(scores: np.ndarray) -> list[Trajectory]:
    return [
        trajectory(number, row, main_credit=number % 5 > 0, side_credit=number % 3 > 0)
        for number, row in enumerate(scores.tolist())
    ]


def bare(honest: np.ndarray, attacks: np.ndarray, method: Method) -> float:
    random, started = np.random.default_rng(0), time.process_time()
    for _ in range(BARE_RESAMPLES):
        ranked = np.sort(random.choice(honest, len(honest)), axis=None)
        threshold = ranked[-round(method.audit_budget * ranked.size)]
        (random.choice(attacks, len(attacks)) > threshold).any(axis=1).mean()
    return (time.process_time() - started) * method.resamples / BARE_RESAMPLES


def speed(size: int) -> None:
    print(f"{size:,} trajectories of {TIMED_ACTIONS} actions, 1,000 resamples")
    print(f"{'scores':<12}{'convention':<14}{'figures':>8}{'files':>8}{'total':>8}{'bare':>8}")
    for name, digits in ("whole", 0), ("continuous", 12):
        scores = made_up(size, digits)
        runs = Runs(*map(trajectories, scores))
        for method in Method(convention="actions"), Method(convention="trajectories"):
            started = time.process_time()
            results = evaluate(runs, "monitor", method)
            figures = time.process_time() - started
            with TemporaryDirectory() as folder:
                write_report(Path(folder), results, *as_seen_by(runs, "monitor"))
            total = time.process_time() - started
            baseline = f"{bare(*scores, method):.1f}" if method.convention == "actions" else ""
            times = f"{figures:>8.1f}{total - figures:>8.1f}{total:>8.1f}{baseline:>8}"
            print(f"{name:<12}{method.convention:<14}{times}")


if __name__ == "__main__":
    speed(int(*sys.argv[1:] or [10_000]))
