"""CPU per call: the slope between two sizes of sweep, so that starting up counts for nothing."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from benchmarks.meter import Reading
from benchmarks.peers.running import ASYNCIO, CURATOR, INSPECT, Peer
from benchmarks.rig import Rig
from benchmarks.rows import Row
from panoptes.dispatch.fleet.launch import check_port

_FLEET = ("--workers=1", "--concurrency=200")
_SIZES = (2_000, 14_000)
_SLOW_SIZES = (1_000, 5_000)  # a dearer call stands out from the noise sooner


class Cost(Struct, frozen=True):
    """CPU milliseconds a call."""

    ms: float
    by_role: dict[str, float]

    def __str__(self) -> str:
        parts = ", ".join(f"{role} {ms:.2f}" for role, ms in sorted(self.by_role.items()))
        return f"{self.ms:.2f} ms: {parts}" if len(self.by_role) > 1 else f"{self.ms:.2f} ms"


def cpu(rig: Rig) -> Iterator[Row]:
    """CPU per call of the fleet, the embedded engine and Flower, beside three peers."""
    fleet = _ours(rig, *_FLEET)
    yield Row("CPU per call, fleet", str(fleet))
    for peer, least in ((INSPECT, 6), (CURATOR, 2)):
        cost = _peer(rig, peer, _SLOW_SIZES)
        times = cost.ms / fleet.ms
        measured = f"{times:.1f}x less (its {cost})"
        yield Row(f"  against {peer.name}", measured, f"{least}x less", times >= least)
    cost = _ours(rig, *_FLEET, "--flower", f"--flower-port={check_port(0)}")
    times = cost.ms / fleet.ms
    yield Row("  with Flower attached", f"{times:.2f}x ({cost})", "at most 3x", times <= 3)
    cost, bare = _ours(rig, "--concurrency=200"), _peer(rig, ASYNCIO, _SIZES)
    measured = f"{cost.ms / bare.ms:.2f}x ({cost} against {bare})"
    yield Row("CPU per call, embedded", measured, "at most 1x bare asyncio", cost.ms <= bare.ms)


def slope(sweep: Callable[[int], Reading], sizes: tuple[int, int]) -> Cost:
    sweep(100)  # writes the bytecode, and warms the disk's cache
    small, large = map(sweep, sizes)
    scale = 1000 / (sizes[1] - sizes[0])
    by_role = {
        role: (cpu_s - small.cpu_by_role[role]) * scale for role, cpu_s in large.cpu_by_role.items()
    }
    return Cost((large.cpu_s - small.cpu_s) * scale, by_role)


def _ours(rig: Rig, *flags: str) -> Cost:
    return slope(lambda cells: rig.sweep(rig.model(), cells, *flags), _SIZES)


def _peer(rig: Rig, peer: Peer, sizes: tuple[int, int]) -> Cost:
    return slope(lambda cells: peer.sweep(rig, rig.model(), cells), sizes)
