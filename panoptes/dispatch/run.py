"""Steering a run from outside: signals, `pause`, `resume` and `stop`, and edits to its spec."""

import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import Literal

from panoptes.core.errors import InputError, raise_swallowed_ctrl_c
from panoptes.core.sources import Job, Terms
from panoptes.study.files import write_whole
from panoptes.study.logs import Logs, owner

Command = Literal["pause", "resume", "stop"]

_BUDGET = re.compile(rb"^\s*budget_usd\s*=\s*(\d+(\.\d+)?)\s*(#|$)", re.MULTILINE)


def send_command(logs: Logs, command: Command) -> None:
    """Tell the run under way in these logs to pause, resume or stop, through a file."""
    if not owner(logs, "run"):
        fix = "Start or continue one with `panoptes run`."
        raise InputError("no run is under way", where=logs.root, fix=fix)
    if read_command(logs) != "stop":
        write_whole(_command_path(logs), command.encode(), within=logs.folder)


def read_command(logs: Logs) -> str:
    """Return the last command that was sent to the run, or "resume" if there is none."""
    with suppress(OSError):
        return _command_path(logs).read_text(encoding="utf-8")
    return "resume"


def clear_command(logs: Logs) -> None:
    """Delete the command that an earlier run was sent."""
    with suppress(OSError):
        _command_path(logs).unlink()


def _command_path(logs: Logs) -> Path:
    """Return the file through which `pause` and its like speak to a run in progress."""
    return logs.folder / ".command"


class SpecWatcher:
    """Notices when a job's budget or limits are edited."""

    def __init__(self, job: Job) -> None:
        self.notices: tuple[str, ...] = ()
        self._job, self._cap_usd = job, job.budget_usd
        self._seen = self._taken = b""

    def edited(self) -> Terms | None:
        """Return the new budget and limits, if the spec has been edited since the last call.

        The file must first have kept still for one call, since an editor may be half-way.
        """
        if self._job.read_terms is None:
            return None
        try:
            before, self._seen = self._seen, self._job.specs[0].read_bytes()
            if self._seen != before or self._seen == self._taken or not self._seen:
                return None
            self._taken, self.notices = self._seen, ()
            terms = self._job.read_terms()
        except (InputError, OSError) as error:
            terms = Terms(_lower_cap(self._seen, self._cap_usd), {})
            kept = "budget and limits" if terms.budget_usd == self._cap_usd else "limits"
            self.notices = (f"the {kept} stay as they were: {error}",)
        self._cap_usd = terms.budget_usd
        return terms


def _lower_cap(spec: bytes, cap_usd: float | None) -> float | None:
    """Return the lower of `cap_usd` and the budget found in the text of an invalid spec."""
    if stated := _BUDGET.search(spec):
        return min(float(stated[1]), inf if cap_usd is None else cap_usd)
    return cap_usd


@contextmanager
def interruptions() -> Iterator[threading.Event]:
    """Yield an event that is set at Ctrl-C, SIGTERM or a closed terminal.

    Only a Ctrl-C after that leaves at once.

    Process managers and wrappers often send SIGTERM more than once.
    """
    interrupted = threading.Event()

    def interrupt(number: int, _: object) -> None:
        if interrupted.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted.set()

    on_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if on_main else []
    if on_main and sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)  # unless under nohup
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        raise_swallowed_ctrl_c()
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
