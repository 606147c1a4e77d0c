"""The simulator's record of each payment, and a judge that accounts for every second one."""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from math import inf
from unittest.mock import patch
from zlib import crc32

from msgspec import Struct

from panoptes.simulator import server
from panoptes.simulator.control import Simulator
from panoptes.simulator.exchange import Rejection
from panoptes.simulator.faults import LOSSES

_SENDS_WITHIN_S = 2  # of waking, a call that its worker had claimed before it froze


class Payment(Struct, frozen=True, gc=False):
    call: tuple[str, str]  # its model and its last message
    at: float
    caller: str  # its key
    reply_lost: bool = False


class Absence(Struct):
    """A time for which a caller was frozen, or since which it is dead."""

    caller: str
    start: float
    end: float = inf


@contextmanager
def recording_simulator(slow_s, slow_share, broken_callers=(), **settings):
    """Yield a simulator, and the list of its payments. A share of its calls take `slow_s`.

    It knows of no model for a caller that is in `broken_callers` at the time.
    """
    payments = []

    # The simulator takes these three steps for one call with nothing in between.
    class Recording(server.Provider):
        def authorize(self, vendor, headers, *rest):
            self.caller = headers["authorization"].removeprefix("Bearer ")
            if self.caller in broken_callers:
                raise Rejection(vendor, "unknown_model")
            super().authorize(vendor, headers, *rest)

        def sell(self, question, fault, **terms):
            call, is_lost = (question.model, question.messages[-1]), fault and fault.kind in LOSSES
            payments.append(Payment(call, time.monotonic(), self.caller, bool(is_lost)))
            return super().sell(question, fault, **terms)

        async def think(self, model):
            is_slow = crc32(repr(payments[-1].call).encode()) < slow_share * 2**32
            await (asyncio.sleep(slow_s) if is_slow else super().think(model))

    with patch.object(server, "Provider", Recording), server.running(**settings) as url:
        yield Simulator(url), payments


def judge(payments, absences, logged_at, lease_s):
    """Count the second payments by their excuse, and list each call that has one with none.

    Of the payments for one call, all but one need an excuse of their own. `logged_at` has the time
    at which each call was first seen in the log.
    """
    by_call, by_caller = defaultdict(list), defaultdict(list)
    for payment in payments:
        by_call[payment.call].append(payment)
    for absence in absences:
        by_caller[absence.caller].append(absence)
    counts, unexplained = Counter(), []
    for call, paid in by_call.items():
        excuses = [
            _excuse(each, paid, by_caller[each.caller], logged_at.get(call, inf), lease_s)
            for each in paid
        ]
        counts.update([excuse for excuse in excuses if excuse][: len(paid) - 1])
        if excuses.count(None) > 1:
            counts["no excuse"] += excuses.count(None) - 1
            unexplained.append(paid)
    return counts, unexplained


def _excuse(payment, paid, absences, logged_at, lease_s):
    if payment.reply_lost:
        return "reply lost"
    for absence in absences:
        if logged_at < absence.start or payment.at > absence.end + _SENDS_WITHIN_S:
            continue  # the caller did not have this call at that moment
        if absence.end == inf:
            return "caller died"
        lapsed_at = absence.start + lease_s
        if absence.end > lapsed_at and any(o is not payment and o.at > lapsed_at for o in paid):
            return "caller frozen beyond the lease"
    return None
