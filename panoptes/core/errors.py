"""The errors that a person sees. Each says where, what, and what to do."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_pressed = threading.Event()


def remember_ctrl_c() -> bool:
    """Note each Ctrl-C from now on, unless the program handles it. Returns whether it began to."""
    is_main = threading.current_thread() is threading.main_thread()
    if can := is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    return can


@contextmanager
def remembering_ctrl_c() -> Iterator[None]:
    """Note each Ctrl-C while the block runs, in a program that may outlive one."""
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
    _pressed.set()
    raise KeyboardInterrupt


EXIT_INCOMPLETE = 3


class PanoptesError(Exception):
    """A fault of ours or of the system, such as a full disk."""

    exit_code = 1

    def __init__(self, cause: str, *, where: object = None, fix: str | None = None) -> None:
        place = f"{where}: " if where else ""
        remedy = f"{cause.rstrip('.')}. {fix}" if fix else cause
        super().__init__(place + remedy)
        self.cause, self.where, self.fix = cause, str(where or ""), fix or ""


class InputError(PanoptesError):
    """Bad input. Nothing was changed."""

    exit_code = 2


class ManyInputErrors(InputError):  # noqa: N818
    """Everything that is wrong with one input, so that it can be fixed in one pass."""

    def __init__(self, errors: Sequence[InputError]) -> None:
        super().__init__("\n".join(map(str, errors)))
        self.errors = tuple(errors)


def refuse_newer(
    found: int, known: int, *, what: str = "this", where: object = None, fix: str | None = None
) -> None:
    """Stop at a stored format that is later than the one this version writes."""
    if found > known:
        cause = f"{what} has format {found}, from a newer Panoptes; this one reads up to {known}"
        raise InputError(cause, where=where, fix=fix or "Upgrade Panoptes.")
