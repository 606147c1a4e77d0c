"""What each worker of a fleet is doing, by its last heartbeat."""

from typing import Literal

from msgspec import Struct
from redis import RedisError

from panoptes import __version__
from panoptes.core.errors import PanoptesError
from panoptes.dispatch.backends.celery import broker
from panoptes.dispatch.backends.celery.broker import Heartbeat, WorkerInfo
from panoptes.dispatch.tasks import Activity

State = Literal["idle", "busy", "stopping", "out of service"]


class Trouble(Struct, frozen=True):
    """Why a worker takes no calls for one of its providers."""

    provider: str
    cause: str
    message: str
    fix: str | None


class WorkerStatus(Struct, frozen=True, kw_only=True):
    name: str
    version: str
    providers: tuple[str, ...]
    state: State
    slots: int = 0  # calls that it may make at once; none while it is stopping
    calling: int = 0
    waiting: int = 0  # for a rate limit
    troubles: tuple[Trouble, ...] = ()


def read_workers(url: str) -> list[WorkerStatus]:
    try:
        with broker.connect(url) as redis:
            heartbeats, strangers = broker.read_heartbeats(redis)
    except RedisError as error:
        raise PanoptesError(f"cannot use the broker ({error})", where=broker.shown(url)) from None
    present = [_status(heartbeat) for heartbeat in heartbeats if not heartbeat.has_left]
    return sorted([*present, *map(_of_another_version, strangers)], key=lambda each: each.name)


def _status(heartbeat: Heartbeat) -> WorkerStatus:
    load = sum((each for run in heartbeat.activity.values() for each in run.values()), Activity())
    return WorkerStatus(
        name=heartbeat.name,
        version=heartbeat.version,
        providers=tuple(sorted(heartbeat.providers)),
        state=_state(heartbeat),
        slots=heartbeat.slots,
        calling=load.calling,
        waiting=load.waiting,
        troubles=tuple(
            Trouble(provider, problem.cause, problem.message, problem.fix)
            for provider, problem in sorted(heartbeat.troubles.items())
        ),
    )


def _state(heartbeat: Heartbeat) -> State:
    if not heartbeat.slots:
        return "stopping"
    if heartbeat.providers.issubset(heartbeat.troubles):
        return "out of service"
    return "busy" if heartbeat.held else "idle"


def _of_another_version(worker: WorkerInfo) -> WorkerStatus:
    message = f"it runs Panoptes {worker.version}, whose messages differ from {__version__}'s"
    providers, fix = tuple(sorted(worker.providers)), "Install the same version everywhere."
    return WorkerStatus(
        name=worker.name,
        version=worker.version,
        providers=providers,
        state="out of service",
        troubles=tuple(Trouble(each, "other_version", message, fix) for each in providers),
    )
