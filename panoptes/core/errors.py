"""Why a command stops early: an error, a problem that `check` found in a study, or Ctrl-C.

Each error says where, what, and what to do. A finalizer or a library can swallow the
`KeyboardInterrupt` of a Ctrl-C, so the key press is also remembered.
"""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

EXIT_INCOMPLETE = 3  # the exit code of a command that did only part of its work


class PanoptesError(Exception):
    """A fault of Panoptes or of the system, such as a full disk."""

    exit_code = 1

    def __init__(self, cause: str, *, where: object = None, fix: str | None = None) -> None:
        place = f"{where}: " if where else ""
        remedy = f"{cause.rstrip('.')}. {fix}" if fix else cause
        super().__init__(place + remedy)
        self.cause, self.where, self.fix = cause, str(where or ""), fix or ""


class InputError(PanoptesError):
    """An error in what the user gave. Nothing was changed."""

    exit_code = 2


class ManyInputErrors(InputError):  # noqa: N818
    """All the errors in one input, raised together so that they can be fixed in one pass."""

    def __init__(self, errors: Sequence[InputError]) -> None:
        super().__init__("\n".join(map(str, errors)))
        self.errors = tuple(errors)


def refuse_newer(
    found: int, known: int, *, what: str = "this", where: object = None, fix: str | None = None
) -> None:
    """Raise `InputError` if the format number `found` is later than the one this version knows."""
    if found > known:
        cause = f"{what} has format {found}, from a newer Panoptes; this one reads up to {known}"
        raise InputError(cause, where=where, fix=fix or "Upgrade Panoptes.")


_pressed = threading.Event()


def remember_ctrl_c() -> bool:
    """Start remembering each Ctrl-C, and return whether that could be done.

    It cannot be done outside the main thread, or in a program that handles the signal itself.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if can := is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    return can


@contextmanager
def remembering_ctrl_c() -> Iterator[None]:
    """Remember each Ctrl-C while the block runs, and then restore Python's own handler."""
    began = remember_ctrl_c()
    try:
        yield
    finally:
        if began:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _pressed.clear()


def raise_swallowed_ctrl_c() -> None:
    """Raise `KeyboardInterrupt` if Ctrl-C was pressed, and the program has gone on regardless."""
    if _pressed.is_set():
        _pressed.clear()
        raise KeyboardInterrupt


def _interrupt(*_: object) -> None:
    """Handle SIGINT by remembering it and raising `KeyboardInterrupt`."""
    _pressed.set()
    raise KeyboardInterrupt


# The refusals that `allow` in study.toml lifts, each as Methods then describes it.
ALLOWABLE = {
    "ambiguous-turn": "a code whose `turn` is another question in different conversations",
    "blank-answers": "answers that were blank because they reached max_tokens",
    "broken-turn": "a later turn that could not be filled in with stand-in answers",
    "cell-error": "a spreadsheet's error in a table",
    "cell-format": "a workbook's cell that is not sent as it is shown",
    "confounded": "two factors whose levels always go together",
    "cut-prompt": "prompts that the server counted as shorter than they were",
    "empty-cell": "an empty cell of a table in a prompt",
    "fixed-seed": "one seed for several epochs",
    "lookalike-levels": "levels that differ only in capitals, spaces or a full stop",
    "lost-backslash": "a control character where a backslash may have been meant",
    "lost-log": "a log that lacks answers which were sealed",
    "missing-value": "a mark for a missing value, such as NA, in a prompt or a level",
    "no-logprobs": "a model that gives no log-probabilities for the rule that reads them",
    "same-option": "an option set against itself",
    "text-as-true": 'a text such as "false" that a template takes for true',
    "twin-levels": "two levels of a factor that give the same requests",
    "unconnected": "a sample of sets that does not connect all the items",
    "unfilled-name": "a name in braces that is sent as it stands",
    "unknown-level": "a template or an exclusion that names a level which does not exist",
    "unused-factor": "a factor that changes no request",
}


class Problem(Struct, frozen=True):
    """Something in a study that may not be what its author meant.

    An error would waste money or change a conclusion, and stops the command that would do so.
    A warning is of something unusual, whose result is right as it stands.
    """

    code: str
    where: str
    cause: str
    fix: str = ""
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        said = f"{self.where}: {self.cause.rstrip('.')}. {self.fix}".strip()
        return f"{said} [{self.code}]" if self.severity == "error" else said


class RefusedError(InputError):
    """The error for `problems` that stopped a command before it changed anything."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        lines = list(map(str, problems))
        if codes := sorted({problem.code for problem in problems} & ALLOWABLE.keys()):
            quoted = ", ".join(f'"{code}"' for code in codes)
            lines.append(f"If that is what you mean, begin study.toml with allow = [{quoted}].")
        super().__init__("\n".join(lines))
        self.problems = tuple(problems)
