"""CPU per call: the slope between two sizes of sweep, so that starting up counts for nothing."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from benchmarks.meter import Reading
from benchmarks.peers.running import ASYNCIO, CURATOR, INSPECT, Peer
from benchmarks.rig import Rig
from benchmarks.rows import Row
from panoptes.dispatch.celery.launch import check_port

_FLEET = ("--workers=1", "--concurrency=200")
_SIZES = (1_000, 11_000)
_SLOW_SIZES = (500, 2_500)  # a dearer call stands out from the noise sooner

Sweep = Callable[[int], Reading]


class Cost(Struct, frozen=True):
    """CPU milliseconds a call."""

    ms: float
    by_role: dict[str, float]

    def __str__(self) -> str:
        parts = ", ".join(f"{role} {ms:.2f}" for role, ms in sorted(self.by_role.items()))
        return f"{self.ms:.2f} ms: {parts}" if len(self.by_role) > 1 else f"{self.ms:.2f} ms"


def cpu(rig: Rig) -> Iterator[Row]:
    """CPU per call of the fleet, the embedded engine and Flower, each beside its peer."""
    fleet = _ours(rig, *_FLEET)
    for peer, sizes, least in ((CURATOR, _SIZES, 1), (INSPECT, _SLOW_SIZES, 5)):
        ours, theirs = slopes((fleet, _SIZES), (_peer(rig, peer), sizes))
        times = theirs.ms / ours.ms
        measured = f"{times:.1f}x less ({theirs} against {ours})"
        yield Row(f"CPU, fleet against {peer.name}", measured, f"{least}x less", times >= least)
    embedded = _ours(rig, "--concurrency=200")
    watched = _ours(rig, *_FLEET, "--flower", f"--flower-port={check_port(0)}")
    for name, sweep, baseline, most in (
        ("embedded against bare asyncio", embedded, _peer(rig, ASYNCIO), 1),
        ("with Flower against without", watched, fleet, 3),
    ):
        ours, base = slopes((sweep, _SIZES), (baseline, _SIZES))
        times = ours.ms / base.ms
        measured = f"{times:.2f}x ({ours}, against {base.ms:.2f} ms)"
        yield Row(f"CPU, {name}", measured, f"at most {most}x", times <= most)


def slopes(*entrants: tuple[Sweep, tuple[int, int]]) -> list[Cost]:
    """The entrants run at the same time, since a shared host's speed drifts by the minute."""
    with ThreadPoolExecutor() as pool:
        # Writes the bytecode, and warms the disk's cache.
        list(pool.map(lambda entrant: entrant[0](100), entrants))
        small = list(pool.map(lambda entrant: entrant[0](entrant[1][0]), entrants))
        large = list(pool.map(lambda entrant: entrant[0](entrant[1][1]), entrants))
    return list(map(_cost, small, large, (more - fewer for _, (fewer, more) in entrants)))


def _cost(small: Reading, large: Reading, calls: int) -> Cost:
    scale = 1000 / calls
    by_role = {
        role: (cpu_s - small.cpu_by_role[role]) * scale for role, cpu_s in large.cpu_by_role.items()
    }
    return Cost((large.cpu_s - small.cpu_s) * scale, by_role)


def _ours(rig: Rig, *flags: str) -> Sweep:
    return lambda cells: rig.sweep(rig.model(), cells, *flags)


def _peer(rig: Rig, peer: Peer) -> Sweep:
    return lambda cells: peer.sweep(rig, rig.model(), cells)
