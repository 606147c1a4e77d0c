"""The scheduler issues tasks within the budget, and learns from the logs what became of them."""

import time
from collections.abc import Callable, Collection, Iterable
from itertools import count
from math import isnan

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Call, images_in
from panoptes.core.records import Failure, Receipt
from panoptes.core.sources import End, Refusal, Remaining, Source, Terms
from panoptes.core.text import usd
from panoptes.dispatch.backlog import Backlog, backlog_of, mixing_problem
from panoptes.dispatch.budget import Admission, Budget
from panoptes.dispatch.caching import CachePlanner
from panoptes.dispatch.executor import failure_of
from panoptes.dispatch.progress import Answered, Listener
from panoptes.dispatch.queues import ModelQueue, OpenCell, problem_of
from panoptes.dispatch.retries import BLANK_ANSWERS, CUT_PROMPT, Blanks
from panoptes.dispatch.tasks import (
    Activity,
    Backend,
    BackendStatus,
    Fate,
    ModelProblem,
    Task,
    call_of,
    new_task_id,
)
from panoptes.study.log_index import LogIndex
from panoptes.study.logs import ImageStore

SUSPECT_AT = 2  # workers' deaths, after which a cell runs apart from other suspects
MAX_IN_A_ROW = 20  # cells that fail, beyond those in flight, before their model is stopped
_ISSUE_FOR_S = 0.25  # a slow plan must not keep the scheduler from its other duties


class _TaskInFlight(Struct):
    """A task that has been issued, with its cell and what is reserved for it."""

    id: str | None  # None for a call that an earlier run left in a batch
    call_id: str
    cell: OpenCell
    queue: ModelQueue
    serial: int = 0
    worst_usd: float = 0.0
    has_later: bool = True
    probe: bool = False


class Scheduler:
    """Issues one run's tasks, from a queue for each model.

    `patience_s` is how long it waits for a model that has answered, and then gone down.
    `in_batches` returns the ids of the calls that wait in a provider's batch. `allow` has the
    codes of the problems that are not to stop a model.
    """

    def __init__(
        self,
        backend: Backend,
        queues: list[ModelQueue],
        index: LogIndex,
        budget: Budget,
        study: str,
        run_id: str,
        emit: Listener,
        patience_s: float,
        clock: Callable[[], float] = time.monotonic,
        in_batches: Callable[[], Collection[str]] = set,
        allow: Collection[str] = (),
    ) -> None:
        self.queues = queues
        self.status = BackendStatus()
        self.draining = self.paused = False
        self._backend, self._index, self._budget = backend, index, budget
        self._study, self._run_id = study, run_id
        self._emit, self.patience_s, self._clock = emit, patience_s, clock
        self._in_flight: dict[str, _TaskInFlight] = {}  # by the id of its call
        self._finished: list[str] = []
        self._serials = count()
        self._is_issuing = False
        self._by_name = {queue.name: queue for queue in queues}
        self._images = ImageStore(index.logs)
        self._in_batches, self._trusts_servers = in_batches, CUT_PROMPT in allow
        self._blanks = {
            queue: Blanks(queue.backlog, index.answers[queue.backlog.source.log])
            for queue in queues
            if BLANK_ANSWERS not in allow
        }
        self._cache_planners: dict[ModelQueue, CachePlanner] = {}
        self._admission = Admission(budget, index, queues)
        for queue in queues:
            self._adopt_batched(queue, queue.backlog)

    @property
    def finished(self) -> bool:
        """Whether the run has nothing left to wait for."""
        is_asking = any(queue.wants_more for queue in self.queues)
        idle = not is_asking and all(queue.is_idle for queue in self.queues)
        if self.status.wait is None:
            return not self._in_flight and (self.draining or idle)
        is_held_up = is_asking or (self.paused and not idle)
        return self.draining or not (self.status.wait or self._is_issuing or is_held_up)

    def step(self) -> None:
        """Take in what has happened, and issue the tasks that there is room for."""
        for queue in [queue for queue in self.queues if queue.wants_more]:
            self._ask_for_more(queue)
        self._withdraw_unwanted()
        # In this order: what a status says has ended, the logs that are read after it explain.
        self.status = self._backend.status(
            {queue.name: queue.demand for queue in self._calling_queues()}
        )
        self.read_logs()
        for task_id, fate in self.status.ended.items():
            task = self._in_flight.get(call_of(task_id))
            if task and task.id in (task_id, None):
                self._on_task_ended(task, fate)
        self._backend.forget(self._finished)
        self._finished = []
        self._budget.refresh()
        now = self._clock()
        for queue in self.queues:
            activity = self.status.activity.get(queue.name) or Activity()
            has_no_slot = not (self.status.slots.get(queue.name) or activity.calling)
            is_unserved = has_no_slot and bool(self.status.causes or self.status.waiting_for)
            queue.observe(now, activity, is_held=self.paused or is_unserved)
            if problem := self._reason_to_stop(queue, now):
                self._stop([queue], problem)
        self._is_issuing = False
        if not (self.draining or self.paused or self.status.trouble):
            tasks = self._fill_windows(now)
            self._budget.commit(now)  # on disk before any of them is called
            self._backend.submit(tasks)
        elif not self.status.trouble:
            self._budget.commit(now)
        for queue in self.queues:
            if queue.backlog.source.settle and (self.draining or queue.stopped):
                queue.refuse_waiting(is_run_ending=self.draining)

    def pause(self, paused: bool) -> None:
        """Stop or resume issuing tasks. A pause takes back the tasks that have not begun."""
        if paused and not self.paused:
            self._withdraw(self.queues)
        self.paused = paused

    def change(self, terms: Terms) -> None:
        """Adopt an edited budget or limits. Tasks that were issued under the old ones come back."""
        changed = [q for q in self.queues if terms.limits.get(q.name) not in (None, q.model.limits)]
        for queue in changed:
            queue.model = replace(queue.model, limits=terms.limits[queue.name])
        self._withdraw(changed if terms.budget_usd == self._budget.cap_usd else self.queues)
        self._budget.cap_usd = terms.budget_usd

    def drain(self) -> None:
        """Issue nothing more, and let the calls under way finish."""
        if not self.draining:
            self.draining = True
            self._withdraw(self.queues)

    def close(self) -> None:
        """Write the final reservation, once the backend has logged all that it will."""
        self.read_logs()
        self._budget.close()

    def read_logs(self) -> None:
        """Read the newly logged answers and failures, and close the tasks that they end."""
        failures = list(self._index.new_failures())  # first: a duplicate is logged after its answer
        for receipt, cost in self._index.new_answers():
            if task := self._in_flight.get(receipt.response_id):
                self._on_answer(task, receipt, cost)
        for failure in failures:
            task = self._in_flight.get(failure.response_id)
            if task and (self._backend.is_batch or failure.run_id == self._run_id):
                self._on_failure(task, failure)

    def _calling_queues(self) -> list[ModelQueue]:
        """Return the queues that have had cells to make calls for."""
        return [q for q in self.queues if q.backlog.source.size or q.backlog.source.is_partner]

    def _ask_for_more(self, queue: ModelQueue) -> None:
        """Ask a drained queue's source for further cells, or note that it has ended."""
        source = queue.backlog.source
        if queue.more is None or (self.draining and not source.settle):
            return
        more = queue.more(self._index.answers[source.log])
        if not isinstance(more, End):
            fed = [self._add_source(each) for each in more]
            queue.fed = [] if source.settle else fed
            return
        queue.more = None
        if short := more.shortfall:
            queue.shortfall = ModelProblem(queue.name, short.cause, 0, short.message, short.fix)
        if source.settle:
            self.drain()

    def _withdraw_unwanted(self) -> None:
        """Take back the tasks whose answers no gateway caller is waiting for any longer."""
        calls = (call for queue in self.queues for call in queue.backlog.source.unwanted())
        if tasks := [task.id for task in map(self._in_flight.get, calls) if task and task.id]:
            self._backend.withdraw(tasks)

    def _add_source(self, source: Source) -> ModelQueue:
        """Put a further source's cells in its model's queue, less those that are bought."""
        if source.name not in self._by_name:
            empty = Backlog(replace(source, size=0, cells=().__iter__))
            self._by_name[source.name] = ModelQueue(empty, 0)
            self.queues.append(self._by_name[source.name])
        queue = self._by_name[source.name]
        if source.settle:
            added = Backlog(source)
            if queue.stopped and not queue.in_flight:
                queue.resume()  # a key or a credit may have been mended
        else:
            added = backlog_of(source, self._index, self._in_batches())
        queue.extend(added)
        self._adopt_batched(queue, added)
        return queue

    def _adopt_batched(self, queue: ModelQueue, backlog: Backlog) -> None:
        """Track the cells that an earlier run left in batches, as if this run had sent them."""
        for call_id, waiting in list(backlog.in_batches.items()):
            cell = OpenCell(waiting, queue)
            self._admission.promise(cell, self._remaining(cell))
            if self._backend.is_batch:
                self._in_flight[call_id] = _TaskInFlight(None, call_id, cell, queue)
                queue.in_flight += 1
                del queue.backlog.in_batches[call_id]

    def _fill_windows(self, now: float) -> list[Task]:
        """Return new tasks, taken from each queue in turn until none has room for more."""
        slots = self.status.slots
        windows = {q.name: q.window(slots[q.name]) if q.name in slots else 0 for q in self.queues}
        tasks: list[Task] = []
        # Partners come last, so that they see the cells that are handed to them in the same pass.
        issuing = sorted(self.queues, key=lambda queue: queue.backlog.source.is_partner)
        away = sum(queue.away for queue in issuing)
        while issuing and self._clock() < now + _ISSUE_FOR_S:
            issuing = [
                queue
                for queue in issuing
                if self._try_next_cell(queue, windows[queue.name], now, tasks)
            ]
        self._is_issuing = bool(tasks or issuing) or away != sum(q.away for q in self.queues)
        return tasks

    def _try_next_cell(
        self, queue: ModelQueue, window: float, now: float, tasks: list[Task]
    ) -> bool:
        """Add a task for a queue's next cell to `tasks`, and return whether to try another."""
        if (cell := queue.next_to_issue(window, now)) is None:
            return False
        if self._try_cell(queue, cell, now, tasks):
            return True
        begun = queue.peek(now)
        if begun is not None and begun is not cell and self._try_cell(queue, begun, now, tasks):
            return True
        queue.over_budget = True
        return False

    def _try_cell(self, queue: ModelQueue, cell: OpenCell, now: float, tasks: list[Task]) -> bool:
        """Add a task for the cell's next call, if due. Return `False` if money is short."""
        remaining = self._remaining(cell)
        if (call := remaining.call) is None:
            queue.take(cell)
            self._finish_cell(queue, cell, remaining)
            return True
        if self._must_wait(cell, call.id):
            queue.take(cell)
            queue.put_back(cell, now + 0.5)
            return True
        worst = self._budget.worst_case(remaining.bound or call)
        if not self._admission.admit(cell, remaining, worst, is_new=queue.is_fresh(cell)):
            return self._defer_or_refuse(queue, cell, worst)
        queue.take(cell)
        if self._queue_for(cell, remaining) is queue:
            call = replace(call, cache_marks=self._cache_marks(cell.home, remaining))
            tasks.append(self._issue(queue, cell, call, worst, remaining.later is not None))
        else:
            self._queue_next_call(queue, cell, remaining)
        return True

    def _cache_marks(self, home: ModelQueue, remaining: Remaining) -> tuple[int, ...] | None:
        """Return the lengths, in messages, of the next call's prefixes to cache, or `None`."""
        if self._backend.is_batch:  # its calls may be made all at once, or hours apart
            return None
        if home not in self._cache_planners:
            source = home.backlog.source
            log = self._index.answers[source.log]
            self._cache_planners[home] = CachePlanner(source, home.upcoming, log, self._clock)
        return self._cache_planners[home].plan(remaining).marks

    def _defer_or_refuse(self, queue: ModelQueue, cell: OpenCell, worst: float) -> bool:
        """Hold or refuse a cell that the budget forbids, and return whether to try another."""
        budget = self._budget
        left = budget.free + budget.outstanding  # if the calls in flight cost next to nothing
        if not (queue.backlog.source.settle and worst > left):
            return queue.hold_back(cell)
        queue.take(cell)
        message = (
            f"the budget of {usd(budget.cap_usd)} is reached: "
            f"{usd(max(left, 0))} is left, and this call may cost {usd(worst)}"
        )
        cell.settle(Refusal("budget", message))
        return True

    def _queue_for(self, cell: OpenCell, remaining: Remaining) -> ModelQueue:
        """Return the queue of the model that a cell calls next: its own, or a partner's."""
        return self._by_name[remaining.partner] if remaining.partner else cell.home

    def _queue_next_call(self, queue: ModelQueue, cell: OpenCell, remaining: Remaining) -> None:
        """Put a cell in the queue of the model that its next call goes to."""
        home, to = cell.home, self._queue_for(cell, remaining)
        home.away += (to is not home) - (queue is not home)
        if to.stopped:
            self._admission.release(cell)
        cell.reset_attempts()
        to.put_back(cell)

    def _issue(
        self, queue: ModelQueue, cell: OpenCell, call: Call, worst: float, has_later: bool
    ) -> Task:
        """Reserve a call's worst cost, note it as in flight, and return its task."""
        if read_image := cell.source.read_image:
            for image in images_in(call):
                self._images.keep(image.sha256, read_image)
        id_, probe = new_task_id(self._study, call.id, self._run_id), queue.is_down
        self._in_flight[call.id] = _TaskInFlight(
            id_, call.id, cell, queue, next(self._serials), worst, has_later, probe
        )
        self._budget.reserve(worst)
        queue.in_flight += 1
        queue.probing |= probe
        if call.model.limits != queue.model.limits:
            call = replace(call, model=replace(call.model, limits=queue.model.limits))
        failures = 0 if probe else cell.failures - cell.excused
        return Task(
            id_,
            self._run_id,
            queue.name,
            call,
            cell.attempts,
            failures,
            probe,
            worst,
            cell.failed_on,
            self._trusts_servers,
        )

    def _must_wait(self, cell: OpenCell, call_id: str) -> bool:
        """Return whether a call must wait, as it is already in flight or may crash its worker.

        Calls that are suspected of killing workers run one at a time.
        """
        if call_id in self._in_flight or call_id in self.status.elsewhere:
            return True
        return cell.deaths >= SUSPECT_AT and any(
            task.cell.deaths >= SUSPECT_AT for task in self._in_flight.values()
        )

    def _on_answer(self, task: _TaskInFlight, receipt: Receipt, cost: float) -> None:
        """Close a task whose answer is logged, and finish its cell or queue its next call."""
        if task.id and receipt.run_id.partition(".")[0] != self._run_id:
            # An earlier run's late answer: ours would be a second.
            self._backend.withdraw([task.id])
            return
        queue, cell = task.queue, task.cell
        if isnan(cost) and task.id:
            self._budget.lose(task.worst_usd)
        elif task.id and self._budget.is_overrun(receipt.model, cost, task.worst_usd):
            self._withdraw([queue])  # those tasks have too little reserved
        queue.answered(task.serial)
        cell.home.backlog.count_answer(receipt, cost)
        self._emit(Answered(queue.name, receipt))
        self._close_task(task)
        if self._stop_if_mixed(queue, receipt):
            self._admission.release(cell)
            queue.send_home(cell)
            return
        if queue in self._blanks:
            self._blanks[queue].count(receipt)
        self._admission.answered(cell, cost)
        remaining = self._remaining(cell)
        if remaining.call is None:
            self._finish_cell(queue, cell, remaining)
        elif task.has_later or queue.take_spare():
            self._queue_next_call(queue, cell, remaining)

    def _stop_if_mixed(self, queue: ModelQueue, receipt: Receipt) -> bool:
        """Stop a model that has both real and simulated answers.

        Returns true if it has both and this answer is simulated, and so must not count.
        """
        source = queue.backlog.source
        problem = mixing_problem(queue.name, queue.model, self._index.answers[source.log])
        if problem is None or source.settle:  # a gateway's caller gets what it asked for
            return False
        self._stop([queue], problem)
        return receipt.origin == "simulated"

    def _on_failure(self, task: _TaskInFlight, failure: Failure) -> None:
        """Close a task whose failure is logged, and retry its cell or give it up."""
        queue, cell = task.queue, task.cell
        if failure.duplicate:  # the log has an answer, so the cell moves on
            self._close_task(task)
            queue.put_back(cell)
            return
        if failure.ticket not in (task.id, None):
            return
        if failure.maybe_billed:
            self._budget.lose(task.worst_usd)
        if failure.cause == "timeout":
            queue.timed_out()
        self._close_task(task)
        if failure.outcome != "again":
            self._give_up(queue, cell, failure)
            return
        serial = None if self._backend.is_batch else task.serial  # a batch has no order of calls
        if queue.retry(cell, failure, serial, self._clock(), is_probe=task.probe):
            self._withdraw([queue])

    def _on_task_ended(self, task: _TaskInFlight, fate: Fate) -> None:
        """Close a task that ended with nothing logged, and requeue its cell or give it up."""
        queue, cell = task.queue, task.cell
        if fate in ("killed", "unknown"):
            self._budget.lose(task.worst_usd)
        self._close_task(task)
        cell.deaths += fate == "killed"
        cell.unread += fate == "unread"
        if cell.is_hopeless and (call := self._remaining(cell).call):
            attempts, error = cell.deaths + cell.unread, cell.hopeless_error(call)
            failure = failure_of(call, error, "failed", self._run_id, attempts, task.id)
            self._backend.record(failure)
            self._give_up(queue, cell, failure)
        else:
            queue.put_back(cell)

    def _give_up(self, queue: ModelQueue, cell: OpenCell, failure: Failure) -> None:
        """Give a cell up for this run, and stop its model or provider if others would fail too."""
        self._admission.release(cell)
        queue.give_up(cell, failure)
        problem = problem_of(queue.name, failure)
        home = cell.home  # cells that are each somebody's own request have nothing in common
        has_more_alike = (home.unissued or home.more) and not home.backlog.source.settle
        if failure.outcome == "provider_stopped":
            provider = queue.model.provider
            self._stop([each for each in self.queues if each.model.provider == provider], problem)
        elif failure.outcome == "model_stopped":
            self._stop([queue], problem)
        elif queue.streak >= MAX_IN_A_ROW + queue.in_flight and has_more_alike:
            message = f"{queue.streak} cells in a row failed: {failure.message}"
            self._stop([queue], replace(problem, message=message))

    def _reason_to_stop(self, queue: ModelQueue, now: float) -> ModelProblem | None:
        """Return why a model should get no more calls in this run, if it should not."""
        siblings = [each for each in self.queues if each.model.provider == queue.model.provider]
        for problem in self.status.stopped:
            # Workers that started during an outage cannot tell it from a wrong address.
            may_pass = problem.cause == "unreachable" and any(each.bought for each in siblings)
            if problem.name == queue.name and not may_pass:
                return problem
        is_last = queue.is_drained and not queue.backlog.source.is_partner
        if queue in self._blanks and (blank := self._blanks[queue].problem(is_last=is_last)):
            return blank
        was_up = queue.bought > 0 or any(each.bought and each.is_down for each in siblings)
        return queue.outage_problem(now, self.patience_s if was_up else None)

    def _stop(self, queues: list[ModelQueue], problem: ModelProblem) -> None:
        """Stop these models for the rest of the run, and take back their tasks."""
        queues = [queue for queue in queues if not queue.stopped]
        for queue in queues:
            queue.stop(replace(problem, name=queue.name))
            for cell in queue.waiting():
                self._admission.release(cell)
        self._withdraw(queues)
        if any(queue.backlog.source.is_partner for queue in queues):
            # Or they would go on beginning conversations that cannot be finished.
            self._stop([q for q in self.queues if not q.backlog.source.is_partner], problem)

    def _withdraw(self, queues: Iterable[ModelQueue]) -> None:
        """Have the backend make no further attempt at these queues' tasks."""
        tasks, chosen = self._in_flight.values(), set(queues)
        if chosen:
            self._backend.withdraw([task.id for task in tasks if task.id and task.queue in chosen])

    def _close_task(self, task: _TaskInFlight) -> None:
        """Forget a task that is over, and release the money reserved for it."""
        del self._in_flight[task.call_id]
        if task.id:
            self._budget.release(task.worst_usd)
            self._finished.append(task.id)
        if task.queue.stopped:
            self._admission.release(task.cell)
        task.queue.probing &= not task.probe
        task.queue.in_flight -= 1

    def _finish_cell(self, queue: ModelQueue, cell: OpenCell, remaining: Remaining) -> None:
        """Count a cell that has no call left as done, and learn from what it cost."""
        self._admission.finished(cell)
        queue.finish(cell, remaining, self._index.answers[cell.source.log])

    def _remaining(self, cell: OpenCell) -> Remaining:
        """Return a cell's `Remaining`: the ids of its logged answers, and its next call."""
        return cell.cell.remaining(self._index.answers[cell.source.log])
