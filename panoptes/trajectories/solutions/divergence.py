"""Where a replay parted from its script."""

from collections.abc import Iterator
from difflib import unified_diff
from itertools import islice, takewhile
from operator import eq
from pathlib import Path
from typing import Literal

from msgspec import Struct

from panoptes.core.text import clipped
from panoptes.trajectories.solutions.solution import ScriptedCall, TaskOutcomes
from panoptes.trajectories.store import Unreadable

_WORDS = {True: "success", False: "failure", None: "undecided"}
_MAX_LINES = 12
_MAX_COLUMNS = 110


class Divergence(Struct, frozen=True):
    """A difference in a replay. `where` is a place such as `turns[2].calls[0]`, or an outcome."""

    kind: Literal["result", "error", "not_run", "outcome"]
    where: str
    tool: str | None = None
    recorded: str | None = None
    replayed: str | None = None


class Replay(Struct, frozen=True, kw_only=True):
    """One script, run again.

    `solves` is whether all that succeeded in the script succeeded again. It is `None` where
    nothing had, or where nothing decided; `error` then says why the replay did not finish.
    """

    source: str
    sample_id: int | str
    epoch: int | None = None  # in the source, where that is an archive
    archive: Path | None = None
    solves: bool | None = None
    divergences: tuple[Divergence, ...] = ()
    error: str | None = None


class Replays(Struct, frozen=True):
    """The replay of each script, with warnings and the archives that could not be read."""

    replays: tuple[Replay, ...]
    warnings: tuple[str, ...] = ()
    unreadable: tuple[Unreadable, ...] = ()


def of_call(where: str, recorded: ScriptedCall, replayed: ScriptedCall | None) -> Divergence | None:
    """Return how a replayed call differs from the recorded one, or `None` if it does not."""
    if replayed is None:
        return Divergence("not_run", where, recorded.tool)
    if recorded.error != replayed.error:
        return Divergence("error", where, recorded.tool, _gave(recorded), _gave(replayed))
    if None not in (recorded.result, replayed.result) and recorded.result != replayed.result:
        return Divergence("result", where, recorded.tool, recorded.result, replayed.result)
    return None


def of_outcomes(recorded: TaskOutcomes, replayed: TaskOutcomes) -> Iterator[Divergence]:
    """Yield each task whose outcome in the replay differs from the recorded one."""
    for name in TaskOutcomes.__struct_fields__:
        before, after = getattr(recorded, name), getattr(replayed, name)
        if before is not None and before != after:
            yield Divergence("outcome", name, None, _WORDS[before], _WORDS[after])


def still_solves(recorded: TaskOutcomes, replayed: TaskOutcomes) -> bool | None:
    """Return whether every task that had succeeded did so again, or `None` if undecided."""
    names = TaskOutcomes.__struct_fields__
    again = {getattr(replayed, name) for name in names if getattr(recorded, name)}
    if False in again:
        return False
    return True if again == {True} else None


def describe(found: Divergence) -> Iterator[str]:
    """Yield a heading, then a short diff: `-` is what was recorded and `+` what happened now."""
    if found.kind == "outcome":
        yield f"{found.where}: was {found.recorded}, now {found.replayed}"
        return
    verb = {"not_run": "did not run", "error": "errors differ", "result": "results differ"}
    yield f"{found.where} ({found.tool}): {verb[found.kind]}"
    if found.kind != "not_run":
        yield from _diff(found.recorded or "", found.replayed or "")


def _gave(call: ScriptedCall) -> str:
    """Return a call's result, or its error, as text."""
    return (call.result or "") if call.error is None else f"error: {call.error}"


def _diff(recorded: str, replayed: str) -> Iterator[str]:
    """Yield a few lines of a diff of two results, starting near their first difference."""
    # Starting near the first difference keeps the diff quick, and a long line's change in view.
    same = sum(1 for _ in takewhile(bool, map(eq, recorded, replayed)))
    start = max(recorded.rfind("\n", 0, same) + 1, same - _MAX_COLUMNS // 2)
    before, after = (
        text[start:].split("\n")[:200] if text else [] for text in (recorded, replayed)
    )
    diff = islice(unified_diff(before, after, n=0, lineterm=""), 2, None)
    lines = [line for line in diff if not line.startswith("@@")]
    for line in lines[:_MAX_LINES]:
        yield f"  {line[0]} {clipped(line[1:], _MAX_COLUMNS)}"
    if len(lines) > _MAX_LINES:
        yield "  ..."
