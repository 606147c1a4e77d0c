"""A fleet on a virtual clock, and the record of what it paid for.

The scheduler, the budget, the Celery backend, the leases and the logs are the real ones. The
workers and the writer take the steps of `workers/`, in the same order.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from random import Random

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from redis import RedisError

from panoptes.core.calls import (
    Call,
    Labels,
    ModelResponse,
    ModelSpec,
    Price,
    Request,
    Usage,
    dialogue,
)
from panoptes.core.sources import Job, Remaining, Source
from panoptes.dispatch.backlog import backlog_of
from panoptes.dispatch.budget import Budget
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.backend import FleetBackend
from panoptes.dispatch.celery.broker import HEARTBEAT_S, LEASE_S, Heartbeat, WriteRequest
from panoptes.dispatch.executor import failure_of, record_of
from panoptes.dispatch.outbox import SPOOL_AFTER_S, deliver
from panoptes.dispatch.queues import ModelQueue
from panoptes.dispatch.retries import MAX_ERRORS, outcome_of
from panoptes.dispatch.scheduler import Scheduler
from panoptes.dispatch.tasks import CallResult, ResultBatch, Task
from panoptes.providers.errors import CallError
from panoptes.study.log_index import LogIndex
from panoptes.study.log_writer import LogWriter
from panoptes.study.logs import Logs
from tests.support.model.clock import Clock, Process
from tests.support.model.redis import Connection, Server, Store

STUDY = "study"
# Every call costs a dollar, which is also its worst case: a reservation has nothing to spare.
MODELS = [
    ModelSpec(f"sim/{name}", max_tokens=1000, price=Price(input=0, output=1000)) for name in "ab"
]
_USAGE = Usage(10, 1000)
_EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
_POLL_S = 0.25


class Conversation(Struct, frozen=True):
    model: ModelSpec
    name: str
    turns: int

    def remaining(self, log):
        logged, answer = (), ""
        for turn in range(self.turns):
            if (call_id := f"{self.name}-{turn}-{answer}") not in log:
                labels = Labels(self.name, turn=turn)
                call = Call(self.model, dialogue(call_id), id=call_id, labels=labels)
                later = (Request(self.model, dialogue("?", "", "?")),) * (self.turns - turn - 1)
                return Remaining(logged, call, later.__iter__ if later else None)
            logged, answer = (*logged, call_id), log[call_id].response
        return Remaining(logged)


class Delivery(Struct, eq=False):
    """One worker's hold on one task, and the payment that it may come to."""

    task: Task
    worker: str
    paid_at: float | None = None
    answer: str | None = None
    batch: ResultBatch | None = None
    excuse: str | None = None  # why its call may be bought again


class World:
    def __init__(self, folder, seed, cells, turns, latencies, budget_usd):
        self.clock, self.random = Clock(), Random(seed)
        self.latencies, self.budget_usd = latencies, budget_usd
        self.serials = count()
        self.server = Server(self.clock)
        self.logs = Logs(folder)
        self.logs.folder.mkdir()
        self.cells = [
            Conversation(model, f"{model.model_id}{n}", 1 + n % turns)
            for model in MODELS
            for n in range(cells)
        ]
        sources = tuple(map(self._source, MODELS))
        self.job = Job(folder, sources, {}, prices={each.model: each.price for each in MODELS})
        self.processes, self.workers = [], []
        self.payments = defaultdict(list)  # by turn, whichever answers came before it
        self.messages = []  # that workers have taken
        self.provider_faults = []  # for the next calls
        self.written = set()  # batches
        self.slowest_command_s = self.write_s = 0.01
        self.tasks_may_be_out, self.runs = False, frozenset()
        self._uptime, self._up_since = 0.0, 0.0
        self.writer, self.run = Writer(self), None

    def _source(self, model):
        cells = [cell for cell in self.cells if cell.model == model]
        return Source(model.model_id, model, len(cells), partial(iter, cells))

    def lag(self):
        return self.slowest_command_s * self.random.random() ** 4

    def uptime(self):
        """For how long Redis has taken writes. At other times, silence is no worker's fault."""
        return self._uptime + (0 if self._up_since is None else self.clock.now - self._up_since)

    def set_redis(self, server, *, full=False):
        self._uptime, self._up_since = self.uptime(), None if full or not server else self.clock.now
        self.server = server
        if server:
            server.is_full = full

    @property
    def bill_usd(self):
        return sum(map(len, self.payments.values()))

    def pay(self, delivery):
        labels = delivery.task.call.labels
        payments = self.payments[labels.vignette_id, labels.turn]
        assert all(each.task.id != delivery.task.id for each in payments), "a task paid twice"
        delivery.paid_at = self.clock.now
        payments.append(delivery)
        for worker in self.workers:
            worker.check_silence()
        callers = [(each.worker, round(each.paid_at, 2)) for each in payments if not each.excuse]
        assert len(callers) <= 1, f"{labels} was paid twice with no excuse: {callers}"
        assert self.budget_usd is None or self.bill_usd <= self.budget_usd, "the cap was passed"

    def unfinished(self):
        answers = LogIndex(self.job).catch_up().answers["responses"]
        return [cell.name for cell in self.cells if cell.remaining(answers).call]


class _Member(Process):
    def __init__(self, world):
        super().__init__(world.clock)
        self.world, self.redis = world, Connection(world, self)
        world.processes.append(self)
        self.spawn(self.main)

    def repeat(self, seconds, duty):
        while True:
            with suppress(RedisError):
                duty()
            self.sleep(seconds)


class _Index(LogIndex):
    def new_answers(self):
        self.process.reach("answers")
        return super().new_answers()

    def new_failures(self):
        self.process.reach("failures")
        return super().new_failures()


class Run(_Member):
    """`ending` is set if it ends by itself."""

    scheduler = ending = None

    def main(self):
        world, run_id = self.world, f"run{next(self.world.serials):06}"
        index = _Index(world.job)
        index.process = self
        backlogs = [backlog_of(source, index.catch_up()) for source in world.job.sources]
        queues = [ModelQueue(backlog, backlog.to_do) for backlog in backlogs]
        if any(backlog.to_do for backlog in backlogs):
            self._buy(index, queues, run_id)
        if not any(backlog.to_do for backlog in backlogs):
            assert not world.unfinished(), "the run called an unfinished sweep complete"
            self.ending = "complete"
        else:
            self.ending = "budget" if any(queue.over_budget for queue in queues) else "incomplete"
        self.kill()

    def _buy(self, index, queues, run_id):
        world, store = self.world, Store(self.redis)
        after_crash, world.tasks_may_be_out = world.tasks_may_be_out, True
        earlier_runs, world.runs = world.runs, world.runs | {run_id}
        fleet = FleetBackend(
            store,
            STUDY,
            run_id,
            "the model",
            read_image=bytes,
            supervise=lambda: None,
            private=False,
            after_crash=after_crash,
            earlier_runs=earlier_runs,
            clock=self.clock,
        )
        budget = Budget(index, world.budget_usd, run_id, batch=False)
        self.scheduler = scheduler = Scheduler(
            fleet, queues, index, budget, STUDY, run_id, lambda _: None, 1800, self.clock
        )
        scheduler.step()
        while not scheduler.finished:
            self.sleep(world.random.uniform(0.05, 0.4))
            scheduler.step()
        with suppress(RedisError):
            store.close()
        world.tasks_may_be_out = not fleet.earlier_tasks_are_over
        scheduler.close()


class Worker(_Member):
    def __init__(self, world, slots):
        super().__init__(world)
        self.name, self.slots = f"worker{next(world.serials)}", slots
        self.closing = False
        self._taken = 0
        self._held, self._returned, self._spent = {}, {}, set()
        self._heard_at = world.uptime()
        world.workers.append(self)

    def main(self):
        self.spawn(self.repeat, HEARTBEAT_S, self._beat)
        self.repeat(_POLL_S, self._take)

    def kill(self):
        super().kill()
        self._excuse("its caller died")

    def stop(self):
        if not self.closing:
            self.closing = True
            self.spawn(self._leave)

    def check_silence(self):
        if self.world.uptime() - self._heard_at > LEASE_S:
            self._excuse("its caller was silent beyond the lease")

    def _excuse(self, why):
        for delivery in self._held.values():
            if not (delivery.batch and delivery.batch.id in self.world.written):
                delivery.excuse = delivery.excuse or why

    def _beat(self, *, has_left=False):
        run, began_at = self.redis.get("run"), self.world.uptime()
        heartbeat = Heartbeat(
            name=self.name,
            providers=frozenset(["sim"]),
            slots=0 if self.closing else self.slots,
            held=list(self._held),
            returned=[task for task, at in self._returned.items() if self.clock.now - at < 5],
            activity={},
            rounds={run.run_id: run.round} if run else {},
            has_left=has_left,
        )
        self.redis.beat(heartbeat)
        self.check_silence()
        self._heard_at = began_at

    def _take(self):
        if self._taken < self.slots and not self.closing:
            for message in self.redis.pop("calls", self.slots - self._taken):
                self.world.messages.append(message)
                self._taken += 1
                self.spawn(self._work, _argument(message[1], Task))

    def _work(self, task):
        delivery = Delivery(task, self.name)
        if task.id in self._spent or self._held.setdefault(task.id, delivery) is not delivery:
            self._taken -= 1
            return
        result = self._call(delivery)
        self._taken -= 1
        if result:
            self._send(delivery, result)
        else:
            self._returned[task.id] = self.clock.now
        self._spent.add(task.id)
        del self._held[task.id]

    def _call(self, delivery):
        world, task = self.world, delivery.task
        for _ in range(MAX_ERRORS):
            if not self._claim(task):
                return None
            fault = world.provider_faults.pop() if world.provider_faults else None
            if fault == "error":
                self.sleep(0.5)
                continue
            world.pay(delivery)
            self.sleep(world.random.choice(world.latencies) * world.random.uniform(0.5, 1.5))
            if fault == "lost reply":
                delivery.excuse = "its reply was lost"
                break
            delivery.answer = str(serial := next(world.serials))
            response = ModelResponse(delivery.answer, "end", _USAGE)
            record = record_of(task.call, response, task.run_id)
            return CallResult(
                "responses", replace(record, run_at=_EPOCH + timedelta(seconds=serial))
            )
        error = CallError("retry", "server", "failed", maybe_billed=fault == "lost reply")
        outcome = outcome_of(error, task.failures)
        failure = failure_of(task.call, error, outcome, task.run_id, 1, task.id)
        return CallResult("responses", failure=failure)

    def _claim(self, task):
        while not self.closing:
            with suppress(RedisError):
                if (verdict := self.redis.claim(task, self.name)) != "wait":
                    return verdict == "granted"
            self.sleep(_POLL_S)
        return False

    def _send(self, delivery, result):
        batch = delivery.batch = ResultBatch(str(next(self.world.serials)), STUDY, [result])
        message, resend_at = broker.write_message(batch, self.name), 0
        while True:
            with suppress(RedisError):
                if self.clock.now >= resend_at and self.redis.get("writer") is not None:
                    self.redis.push("writes", message)
                    resend_at = self.clock.now + 3
                self.sleep(0.05)
                if self.redis.pop(("confirmed", batch.id)):
                    return
            self.sleep(_POLL_S)

    def _leave(self):
        while self._taken:
            self.sleep(_POLL_S)
        self.sleep(SPOOL_AFTER_S if self._held else 0)
        # Its spool is on another machine, and reaches the log at some later time.
        for batch in filter(None, [each.batch for each in self._held.values()]):
            self.clock.after(self.world.random.uniform(0, 30), partial(self._hand_over, batch))
        with suppress(RedisError):
            self._beat(has_left=True)
        self.kill()

    def _hand_over(self, batch):
        self.world.writer.write(batch)


class Writer(_Member):
    def __init__(self, world):
        super().__init__(world)
        self._writer = LogWriter(world.logs)

    def main(self):
        self.spawn(self.repeat, HEARTBEAT_S, partial(self.redis.set, "writer", "", 3))
        self.repeat(_POLL_S, self._take)

    def write(self, batch):
        deliver(self._writer, batch)
        self.world.written.add(batch.id)

    def dispose(self):
        super().dispose()
        self._writer.close()

    def _take(self):
        while messages := self.redis.pop("writes"):
            request = _argument(messages[0], WriteRequest)
            if request.batch.id not in self.world.written:
                self.sleep(self.world.write_s)
            self.write(request.batch)
            self.redis.push(("confirmed", request.batch.id), True)


class _Envelope(Struct):
    body: bytes


def _argument(message, kind):
    body = msgspec.json.decode(message, type=_Envelope).body
    return msgspec.json.decode(broker.decode_body(body)[0][0], type=kind)


def excuses(world):
    """How many second payments each excuse accounted for."""
    extra = (
        [each.excuse for each in payments if each.excuse][: len(payments) - 1]
        for payments in world.payments.values()
    )
    return Counter(excuse for some in extra for excuse in some)
