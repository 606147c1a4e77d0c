"""The batches of a study, or of a monitor's work folder: listing, collecting and cancelling."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError
from panoptes.core.text import choose_from
from panoptes.dispatch.backends.batch.journal import Batch, Journal
from panoptes.dispatch.backends.batch.poller import Poller, pauses
from panoptes.providers.client import Providers
from panoptes.providers.errors import CallError
from panoptes.study.env import environment
from panoptes.study.folder import logs_of
from panoptes.study.log_writer import open_writer
from panoptes.study.logs import Logs, hold, owner

PATIENCE_S = 1800.0  # with a provider that is down, for one who waits to collect
_CANCELLING_S = 10.0  # a provider may take minutes, which is left to `collect`

State = Literal[
    "unconfirmed", "running", "ended", "collected", "cancelled", "refused", "unsent", "abandoned"
]


class BatchStatus(Struct, frozen=True, kw_only=True):
    """`id` is the provider's or, while that is not known, our own token."""

    id: str
    name: str
    model: str
    submitted_at: datetime
    state: State
    requests: int
    answered: int = 0
    reserved_usd: float = 0.0
    trouble: str | None = None  # why the provider could not be asked about it

    @property
    def open(self) -> bool:
        return self.state in ("unconfirmed", "running", "ended")


def list_batches(folder: str | Path) -> list[BatchStatus]:
    """Every batch, oldest first. Providers are asked about the open ones; nothing is changed."""
    providers = _providers(logs := logs_of(folder))
    return [_asked(providers, batch) for batch in Journal(logs).batches.values()]


def collect_batches(folder: str | Path, *, wait: bool = False) -> list[BatchStatus]:
    """Log the results of the open batches that have ended, or with `wait` of all. Buys nothing.

    Returns the batches that were open, as they are now.
    """
    with _polling(logs_of(folder)) as poller:
        return _follow(poller, poller.open, lambda: wait, PATIENCE_S if wait else 0.0)


def cancel_batches(
    folder: str | Path, ids: Collection[str] = (), *, abandon: bool = False
) -> list[BatchStatus]:
    """Cancel the open batches, or those in `ids`, and log what they had answered by then.

    `abandon` gives up the named batches if their provider cannot account for them: their cells
    can be bought again, and their worst case stays reserved.
    """
    logs, ids = logs_of(folder), [ids] if isinstance(ids, str) else ids
    if abandon and not ids:
        fix = "Name each batch to abandon: its cells may then be paid for twice."
        raise InputError("no batch is named", where=folder, fix=fix)
    if owner(logs, "run") and not abandon:  # that run collects them, or the next one
        return [_cancelled(_providers(logs), batch) for batch in _chosen(Journal(logs), ids)]
    with _polling(logs) as poller:
        batches = _chosen(poller.journal, ids)
        _follow(poller, batches, lambda: False)  # finds lost ids, and spares what has ended
        troubles = [_cancelled(poller.providers, batch).trouble for batch in batches]
        deadline = time.monotonic() + _CANCELLING_S
        cancelled = [batch for batch, trouble in zip(batches, troubles, strict=True) if not trouble]
        _follow(poller, cancelled, lambda: time.monotonic() < deadline)
        for batch in batches:
            if abandon and not batch.closed and (batch.id is None or _trouble(poller, batch)):
                poller.journal.close(batch, "abandoned", spent_usd=batch.intent.worst_usd)
        return [
            _status(batch, _trouble(poller, batch) or trouble)
            for batch, trouble in zip(batches, troubles, strict=True)
        ]


def _providers(logs: Logs) -> Providers:
    return Providers(environment(logs.root))


@contextmanager
def _polling(logs: Logs) -> Iterator[Poller]:
    with hold(logs, "run"), open_writer(logs) as writer:
        yield Poller(_providers(logs), Journal(logs), writer)


def _follow(
    poller: Poller, batches: Sequence[Batch], patient: Callable[[], bool], patience_s: float = 0.0
) -> list[BatchStatus]:
    def left() -> list[Batch]:
        return [batch for batch in batches if not (batch.closed or _trouble(poller, batch))]

    for seconds in pauses():
        for batch in left():
            poller.poll(batch, patience_s)
        if not any(patient() or poller.in_doubt(batch) for batch in left()):
            break
        time.sleep(seconds)
    return [_status(batch, _trouble(poller, batch)) for batch in batches]


def _chosen(journal: Journal, ids: Collection[str]) -> list[Batch]:
    known = {name: b for b in journal.batches.values() for name in (b.label, b.intent.token)}
    for name in ids:
        if name not in known:
            labels = [batch.label for batch in journal.open]
            fix = choose_from(name, labels) if labels else "None is open."
            raise InputError(f'there is no batch "{name}"', where=journal.logs.root, fix=fix)
    return [known[name] for name in dict.fromkeys(ids)] or journal.open


def _cancelled(providers: Providers, batch: Batch) -> BatchStatus:
    if batch.closed:
        return _status(batch)
    if batch.id is None:
        return _status(batch, "it cannot be told from the account's other batches until it ends")
    try:
        client = providers.batch_client(batch.intent.model)
        if client.poll(batch.id).ended:
            return replace(_status(batch), state="ended")
        client.cancel(batch.id)
    except (CallError, InputError) as error:
        return _status(batch, _said(error))
    return _status(batch)


def _asked(providers: Providers, batch: Batch) -> BatchStatus:
    if batch.closed or batch.id is None:
        return _status(batch)
    try:
        now = providers.batch_client(batch.intent.model).poll(batch.id)
    except (CallError, InputError) as error:
        return _status(batch, _said(error))
    return replace(_status(batch), state="ended" if now.ended else "running", answered=now.answered)


def _status(batch: Batch, trouble: str | None = None) -> BatchStatus:
    intent, closed = batch.intent, batch.closed
    is_reserved = not closed or closed.outcome == "abandoned"
    return BatchStatus(
        id=batch.label,
        name=intent.name,
        model=intent.model.model,
        submitted_at=intent.at,
        state=closed.outcome if closed else "running" if batch.id else "unconfirmed",
        requests=intent.requests,
        answered=closed.answered if closed else 0,
        reserved_usd=intent.worst_usd if is_reserved else 0.0,
        trouble=None if closed else trouble,
    )


def _trouble(poller: Poller, batch: Batch) -> str | None:
    error = poller.stuck.get(batch.intent.token)
    return _said(error) if error else None


def _said(error: CallError | InputError) -> str:
    fix = getattr(error, "fix", None)
    return f"{str(error).rstrip('.')}. {fix}" if fix else str(error)
