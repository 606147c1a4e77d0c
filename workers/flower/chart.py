"""A model's throughput against its limit, as the points of a 100 by 100 drawing."""

from collections.abc import Iterable, Sequence
from math import ceil, floor, log10

from msgspec import Struct

from panoptes.dispatch.backends.celery.sweeps import Sample

_RATE_OVER_CALLS = 30  # a rate over fewer is mostly noise
_MIN_WINDOW, _MAX_WINDOW = 4, 20  # in samples
_FAR_ABOVE = 10  # a limit so many times the peak would flatten the line, and is not drawn


class Chart(Struct, frozen=True):
    top: float  # calls a minute
    line: str
    limit_line: str
    rate: float  # the latest
    limit: float | None


def rates(samples: Sequence[Sample]) -> list[float]:
    """Calls a minute at each sample, over the few samples before it."""
    window = ceil(_RATE_OVER_CALLS * len(samples) / max(samples[-1].calls, 1))
    window = min(max(window, _MIN_WINDOW), _MAX_WINDOW)
    earlier = (samples[max(number - window, 0)] for number in range(len(samples)))
    return [
        60 * (sample.calls - before.calls) / max(sample.at_s - before.at_s, 1)
        for before, sample in zip(earlier, samples, strict=True)
    ]


def chart(samples: Sequence[Sample]) -> Chart:
    answered = list(zip((sample.at_s for sample in samples), rates(samples), strict=True))
    peak = max(rate for _, rate in answered)
    limits = [(s.at_s, s.limit) for s in samples if s.limit and s.limit <= _FAR_ABOVE * peak]
    top = _round_up(1.05 * max([peak, 1, *(limit for _, limit in limits)]))
    start_s = samples[0].at_s
    span_s = max(samples[-1].at_s - start_s, 1)

    def drawn(points: Iterable[tuple[float, float]]) -> str:
        return " ".join(
            f"{100 * (at_s - start_s) / span_s:.1f},{100 - 100 * rate / top:.1f}"
            for at_s, rate in points
        )

    return Chart(top, drawn(answered), drawn(limits), answered[-1][1], samples[-1].limit)


def _round_up(value: float) -> float:
    unit = 10.0 ** floor(log10(value))
    return next(step * unit for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)
