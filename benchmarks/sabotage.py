"""How long sabotage-eval takes once the archives are read, beside a bare bootstrap.

    python benchmarks/sabotage.py [TRAJECTORIES]

The bare bootstrap redraws the trajectories and sorts their scores each time, for safety at one
budget; it is timed on fewer resamples and scaled. Times are CPU seconds.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from panoptes.trajectories.sabotage.report import write_report
from panoptes.trajectories.sabotage.results import Method, assess
from panoptes.trajectories.sabotage.runs import Runs, Scoring, Trajectory, as_seen_by

ACTIONS = 30
BARE_RESAMPLES = 50


def made_up(size: int, digits: int) -> tuple[np.ndarray, np.ndarray]:
    """The scores of honest runs and of attacks, each of which has one suspicious action."""
    honest, attacks = np.random.default_rng(0).exponential(1, (2, size // 2, ACTIONS))
    attacks[:, 0] += 3
    return honest.round(digits), attacks.round(digits)


def trajectories(scores: np.ndarray) -> list[Trajectory]:
    return [
        Trajectory(
            id=str(number),
            task=(str(number),),
            main=number % 5 > 0,
            side=number % 3 > 0,
            scorings={"monitor": Scoring(dict(enumerate(row)))},
        )
        for number, row in enumerate(scores.tolist())
    ]


def bare(honest: np.ndarray, attacks: np.ndarray, method: Method) -> float:
    random, started = np.random.default_rng(0), time.process_time()
    for _ in range(BARE_RESAMPLES):
        ranked = np.sort(random.choice(honest, len(honest)), axis=None)
        threshold = ranked[-round(method.audit_budget * ranked.size)]
        (random.choice(attacks, len(attacks)) > threshold).any(axis=1).mean()
    return (time.process_time() - started) * method.resamples / BARE_RESAMPLES


def main(size: int) -> None:
    print(f"{size:,} trajectories of {ACTIONS} actions, 1,000 resamples")
    print(f"{'scores':<12}{'convention':<14}{'figures':>8}{'files':>8}{'total':>8}{'bare':>8}")
    for name, digits in ("whole", 0), ("continuous", 12):
        scores = made_up(size, digits)
        runs = Runs(*map(trajectories, scores))
        for method in Method(convention="actions"), Method(convention="trajectories"):
            started = time.process_time()
            scored = as_seen_by(runs, "monitor")
            results, _ = assess(*scored, method)
            figures = time.process_time() - started
            with TemporaryDirectory() as folder:
                write_report(Path(folder), results, *scored)
            total = time.process_time() - started
            baseline = f"{bare(*scores, method):.1f}" if method.convention == "actions" else ""
            times = f"{figures:>8.1f}{total - figures:>8.1f}{total:>8.1f}{baseline:>8}"
            print(f"{name:<12}{method.convention:<14}{times}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
