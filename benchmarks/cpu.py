"""CPU per call: the slope between two sizes of sweep, so that starting up counts for nothing."""

from collections.abc import Callable, Iterator

from benchmarks.meter import Reading
from benchmarks.peers.running import ASYNCIO, CURATOR, INSPECT, Peer
from benchmarks.rig import Rig
from benchmarks.rows import Row
from panoptes.dispatch.fleet.launch import check_port

FLEET = ("--workers=2", "--concurrency=100")
_SIZES = (2_000, 14_000)
_SLOW_SIZES = (1_000, 5_000)  # a dearer call stands out from the noise sooner


def cpu(rig: Rig) -> Iterator[Row]:
    """CPU per call of the fleet, the embedded engine and Flower, beside three peers."""
    fleet, parts = ours(rig, *FLEET)
    yield Row("CPU per call, fleet", f"{fleet:.2f} ms ({parts})")
    for peer, times in ((INSPECT, 6), (CURATOR, 2)):
        ms = _peer(rig, peer, _SLOW_SIZES)
        measured = f"{ms / fleet:.1f}x less ({ms:.2f} ms)"
        yield Row(f"  against {peer.name}", measured, f"{times}x less", ms / fleet >= times)
    ms, parts = ours(rig, *FLEET, "--flower", f"--flower-port={check_port(0)}")
    measured = f"{ms / fleet:.2f}x ({ms:.2f} ms: {parts})"
    yield Row("  with Flower attached", measured, "at most 3x", ms / fleet <= 3)
    ms, _ = ours(rig, "--concurrency=200")
    bare = _peer(rig, ASYNCIO, _SIZES)
    measured = f"{ms / bare:.2f}x ({ms:.2f} ms against {bare:.2f})"
    yield Row("CPU per call, embedded", measured, "at most 1x bare asyncio", ms <= bare)


def ours(rig: Rig, *flags: str) -> tuple[float, str]:
    return _slope(lambda cells: rig.sweep(rig.model(), cells, *flags), _SIZES)


def _peer(rig: Rig, peer: Peer, sizes: tuple[int, int]) -> float:
    return _slope(lambda cells: peer.sweep(rig, rig.model(), cells), sizes)[0]


def _slope(sweep: Callable[[int], Reading], sizes: tuple[int, int]) -> tuple[float, str]:
    """Milliseconds a call, and each role's part of them."""
    sweep(100)  # writes the bytecode, and warms the disk's cache
    small, large = map(sweep, sizes)
    scale = 1000 / (sizes[1] - sizes[0])
    parts = (
        f"{role} {(cpu_s - small.cpu_by_role[role]) * scale:.2f}"
        for role, cpu_s in sorted(large.cpu_by_role.items())
    )
    return (large.cpu_s - small.cpu_s) * scale, ", ".join(parts)
