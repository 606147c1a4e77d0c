"""Deciding which requests a fault strikes."""

from collections.abc import Container, Iterable
from random import Random
from typing import cast, get_args

from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import Prompt, Vendor
from panoptes.simulator.settings import ErrorKind, Fault, FreeKind, LossKind, PaidKind, Stage

ERRORS = frozenset(get_args(ErrorKind))
FREE = frozenset(get_args(FreeKind))
PAID = frozenset(get_args(PaidKind))
LOSSES = frozenset(get_args(LossKind))


class Trap:
    """A fault, and how often it has had the chance to strike."""

    def __init__(self, fault: Fault, seed: str) -> None:
        self.fault = fault
        self._random = Random(seed)
        self._met = 0
        self._struck = 0

    def springs(self, question: Prompt | None) -> bool:
        fault = self.fault
        if fault.model is not None and not (question and question.model == fault.model):
            return False
        if fault.marker is not None and not (question and question.mentions(fault.marker)):
            return False
        self._met += 1
        if self._met <= fault.after or self._struck == fault.count:
            return False
        strikes = self._random.random() < fault.rate
        self._struck += strikes
        return strikes


def set_traps(faults: Iterable[Fault], seed: object) -> list[Trap]:
    return [Trap(fault, f"{seed}/{index}") for index, fault in enumerate(faults)]


def first_sprung(
    traps: Iterable[Trap], stage: Stage, kinds: Container[str], question: Prompt | None
) -> Fault | None:
    for trap in traps:
        if trap.fault.at == stage and trap.fault.kind in kinds and trap.springs(question):
            return trap.fault
    return None


def rejection(fault: Fault, vendor: Vendor, model: str = "") -> Rejection:
    """The error that a fault gives. One that has no error of its own gives a 500."""
    kind = cast(ErrorKind, fault.kind) if fault.kind in ERRORS else "server_error"
    return Rejection(
        vendor,
        kind,
        fault.message,
        model=model,
        status=fault.status,
        code=fault.code,
        wait=fault.wait,
    )
