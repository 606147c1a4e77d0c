"""A job's progress, from its logs. This takes no lock, and is safe while a run appends."""

from collections.abc import Sequence

from msgspec.structs import replace

from panoptes.core.calls import Job
from panoptes.dispatch.backlog import Backlog, count
from panoptes.dispatch.batches.journal import held_cells
from panoptes.dispatch.books import Books
from panoptes.dispatch.ledger import reserved_usd
from panoptes.dispatch.progress import Progress, at_rest, read_live, total


def status_of(job: Job, books: Books) -> Progress:
    live, held = read_live(books.logs), held_cells(job)
    books.catch_up()
    return standing(job, books, [count(lane, books, held) for lane in job.lanes], live)


def standing(
    job: Job, books: Books, backlogs: Sequence[Backlog], live: Progress | None = None
) -> Progress:
    """The logs give the counts, and a `live` run its rates."""
    models = {backlog.lane.name: at_rest(backlog) for backlog in backlogs}
    for name, now in live.models.items() if live else ():
        if (logged := models.get(name)) and logged.model == now.model:
            models[name] = replace(
                now,
                planned=logged.planned,
                done=logged.done,
                cost_usd=logged.cost_usd,
                simulated=logged.simulated,
            )
    return total(
        models,
        cost_usd=books.cost_usd,
        reserved_usd=reserved_usd(books),
        budget_usd=job.budget_usd,
        duplicates=books.duplicates,
        running=live is not None,
        notices=live.notices if live else (),
    )
