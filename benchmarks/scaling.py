"""More workers, and more calls in one worker."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.rig import Rig
from benchmarks.rows import Row

PLOT = Path(__file__).parent.parent / "docs" / "images" / "workers.svg"

_WORKERS = (1, 2, 4, 8)
_SLOTS = 50  # of each worker
_LATENCY_S = 1.0
_SECONDS = 30
_STEADY = slice(-17, -2)  # seconds of a sweep in which every worker is up, and has work


def scaling(rig: Rig) -> Iterator[Row]:
    """Throughput of 1, 2, 4 and 8 workers on a latency-bound sweep. Redraws the plot."""
    rates = {workers: _rate(rig, workers) for workers in _WORKERS}
    _draw(rates)
    for workers, rate in rates.items():
        share = rate / (workers * _SLOTS / _LATENCY_S)
        measured = f"{share:.1%} ({rate:.0f} calls/s)"
        yield Row(f"Workers: {workers}", measured, "90% of linear", share >= 0.9)


def in_flight(rig: Rig) -> Iterator[Row]:
    """The memory of one worker with 1,000 calls in flight."""
    model = rig.model(latency=8)  # longer than the ramp
    reading = rig.sweep(model, 3000, "--workers=1", "--concurrency=1000")
    peak, mb = rig.stats(model)["peak_in_flight"], reading.peak_mb["provider"]
    measured = f"{peak:,} in flight, {mb:.0f} MB"
    yield Row("One worker", measured, "1,000 in flight, under 400 MB", peak >= 1000 and mb < 400)


def _rate(rig: Rig, workers: int) -> float:
    cells = int(workers * _SLOTS * _SECONDS / _LATENCY_S)
    flags = (f"--workers={workers}", f"--concurrency={_SLOTS}")
    rig.sweep(rig.model(latency=_LATENCY_S), cells, *flags)
    steady = rig.simulator.stats()["series"][_STEADY]
    seconds = steady[-1]["second"] - steady[0]["second"] + 1  # one with no call is not listed
    return fmean(second["paid"] for second in steady) * len(steady) / seconds


def _draw(rates: Mapping[int, float]) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    most = max(rates)
    ideal = most * _SLOTS / _LATENCY_S
    axes.plot([0, most], [0, ideal], "--", color="0.6", label="Every slot always busy")
    axes.plot(list(rates), list(rates.values()), "o-", color="#1f5fa8", label="Measured")
    for workers, rate in rates.items():
        axes.annotate(f"{rate:.0f}", (workers, rate), xytext=(6, -12), textcoords="offset points")
    axes.set(xticks=list(rates), xlim=(0, most + 0.8), ylim=0, ylabel="Calls a second")
    axes.set_xlabel(f"Workers, each with {_SLOTS} calls of {_LATENCY_S:g} s at once")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
