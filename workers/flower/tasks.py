"""Flower's tasks: workers say when one begins, and the writer how it ended."""

import time
from threading import Thread
from typing import Any

from flower.app import Flower
from flower.events import EventsState
from redis import Redis, RedisError

from panoptes.core.errors import PanoptesError
from workers.outcomes import Outcome, OutcomeReader


class TaskState(EventsState):  # type: ignore[misc]
    """Counts each step of a task once, whoever tells of it first and however often."""

    def event(self, event: dict[str, Any]) -> None:
        group, _, step = event["type"].partition("-")
        if group != "task" or not getattr(self.tasks.get(event["uuid"]), step, None):
            super().event(event)

    def ended(self, outcomes: list[Outcome], clock: int) -> None:
        """The worker's own events may come later, or never: it sends none until it is asked."""
        for outcome in outcomes:
            began = outcome.at - (outcome.runtime or 0)
            task = {"uuid": outcome.task_id, "hostname": outcome.worker, "clock": clock}
            task["local_received"] = None  # which would pass for a sign of the worker's life
            self.event(task | {"type": "task-received", "timestamp": began, "name": outcome.model})
            self.event(task | {"type": "task-started", "timestamp": began})
            ending = {"timestamp": outcome.at, "runtime": outcome.runtime}
            self.event(task | ending | {"type": f"task-{outcome.state}"} | _cause(outcome))


def _cause(outcome: Outcome) -> dict[str, str]:
    # The list of tasks has a column for the result, and none for the exception.
    return {"exception": outcome.cause, "result": outcome.cause} if outcome.cause else {}


def follow_outcomes(flower: Flower, redis: Redis) -> None:
    state = flower.events.state = TaskState(
        max_workers_in_memory=flower.options.max_workers,
        max_tasks_in_memory=flower.options.max_tasks,
    )
    try:
        reader = OutcomeReader(redis)
    except RedisError as error:
        raise PanoptesError(f"cannot use the broker ({error})") from None

    def follow() -> None:
        while True:
            try:
                outcomes = list(reader.read())
            except RedisError:
                time.sleep(1)
            else:
                flower.io_loop.add_callback(state.ended, outcomes, flower.capp.clock.forward())

    Thread(target=follow, name="outcomes", daemon=True).start()
