"""Runs a sweep that gives each model more epochs only until its effects are precise enough."""

import time
from collections.abc import Collection, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from math import inf

from msgspec.structs import replace

from panoptes.analysis.dataset import load_dataset
from panoptes.analysis.planning.precision import MIN_EPOCHS, Width, coders_needed, widths
from panoptes.coding.model_coder import declared_coder
from panoptes.core.errors import InputError
from panoptes.core.records import Answer
from panoptes.core.sources import End, Job, Log, Refusal, Source
from panoptes.dataset.snapshot import Snapshot
from panoptes.dispatch.backlog import without_rehearsals
from panoptes.dispatch.batch.journal import Journal
from panoptes.dispatch.engine import Engine
from panoptes.dispatch.progress import Summary
from panoptes.generation.design import Design
from panoptes.generation.plan import Plan
from panoptes.generation.stops import Stops, stop_notices

_NextStep = Sequence[Source] | End  # more calls to buy, or why there are none


def run_to_precision(design: Design, job: Job, engine: Engine, precision: float) -> Summary:
    """Run a sweep's `job`, buying for each model only the epochs that it needs.

    Raises `InputError` if the rule cannot be used, or if the log shows that the precision is out of
    reach.
    """
    study, coders = design.study, coders_needed(design, precision)
    if engine.limit:
        raise InputError("--precision stops only after whole epochs", fix="Leave out --limit.")
    snapshot = Snapshot(study, dict.fromkeys(study.spec.models, study.spec.epochs))
    readers = tuple(_coder_source(snapshot, coder, []) for coder in coders)
    planned = job.sources
    job = without_rehearsals(replace(job, sources=(*planned, *readers)), snapshot.index)
    plan, stops = Plan(design), Stops(study, job.rehearsals)
    names = [source.name for source in planned if source.size]
    undecided = [name for name in names if (stops.precision_of(name) or inf) > precision]
    others = [source for source in planned if source.name not in undecided]

    at_most = (plan.source(name, study.spec.epochs) for name in undecided)
    engine = engine.agreed_to(replace(job, sources=(*at_most, *others)))

    def planned_cells() -> dict[str, int]:
        """Count as `status` does, to which a model with no stop has every epoch ahead."""
        return {name: len(design) * stops.epochs_of(name) for name in names}

    with closing(
        _StoppingRule(snapshot.without(job.rehearsals), plan, stops, coders, precision)
    ) as rule:
        sources = (*rule.sources(undecided), *others, *readers)
        summary = engine.run(replace(job, sources=sources, planned=planned_cells))
    for problem in summary.problems:
        if problem.cause == "out_of_reach" and summary.ended == "imprecise" and not summary.bought:
            raise InputError(problem.message, fix=problem.fix)
    return replace(summary, notices=(*summary.notices, *stop_notices(study)))


class _StoppingRule:
    """Decides, each time that a model finishes its epochs, whether it needs more.

    Reading the answers and fitting them can take a minute. So that is done on a thread, with a
    snapshot of its own, while the run goes on with the other models.
    """

    def __init__(
        self, snapshot: Snapshot, plan: Plan, stops: Stops, coders: Sequence[str], precision: float
    ) -> None:
        self._snapshot, self._study = snapshot, snapshot.study
        self._plan, self._stops, self._coders, self._precision = plan, stops, coders, precision
        # Read now, since an edit to the specs takes effect with the next run.
        self._codebook, _ = snapshot.codebook, snapshot.plan
        self._read_at = -inf
        self._widths: dict[str, Width] | None = None
        self._asked_at: dict[str, float] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="precision")
        self._pending: dict[str, Future[_NextStep]] = {}

    def sources(self, names: Collection[str]) -> list[Source]:
        """Return each model's first epochs, as a source that asks this rule what comes next."""
        sources = []
        for name, epochs in self._first_epochs(names).items():
            more = partial(self._poll_next_step, name, self._next_steps(name, epochs))
            sources.append(replace(self._plan.source(name, epochs), more=more))
        return sources

    def close(self) -> None:
        """Stop the thread that checks the intervals, and drop the checks that still wait."""
        self._thread.shutdown(cancel_futures=True)

    def _first_epochs(self, names: Collection[str]) -> dict[str, int]:
        """Return how many epochs each model must finish before its intervals are first checked.

        That is every epoch which was begun, also if its calls still wait in a batch.
        """
        if not names:
            return {}
        journal, most = Journal(self._study.logs), self._study.spec.epochs
        due = dict.fromkeys(names, MIN_EPOCHS)
        for batch in journal.open:
            if (name := batch.intent.name) in due and batch.intent.log == "responses":
                epochs = (order.call.labels.epoch + 1 for order in journal.orders(batch))
                due[name] = max(due[name], *epochs)
        for answer in self._snapshot.stream():
            if answer.name in due and answer.record.origin != "imported":
                due[answer.name] = max(due[answer.name], answer.record.epoch + 1)
        return {name: min(epochs, most) for name, epochs in due.items()}

    def _poll_next_step(self, name: str, steps: Generator[_NextStep], log: Log) -> _NextStep:
        """Return a model's next sources of calls, or its `End`, without waiting.

        The result is `()` while the thread is still deciding.
        """
        if name not in self._pending:
            self._asked_at[name] = time.monotonic()
            self._pending[name] = self._thread.submit(next, steps)
        return self._pending.pop(name).result() if self._pending[name].done() else ()

    def _next_steps(self, name: str, epochs: int) -> Generator[_NextStep]:
        """Yield what a model needs each time its calls finish: coding, more epochs or an `End`."""
        precision, most = self._precision, self._study.spec.epochs
        while answers := [each for each in self._fresh_snapshot(name).answers if each.name == name]:
            if self._coders:
                yield [_coder_source(self._snapshot, coder, answers) for coder in self._coders]
            width = self._interval_width(name)
            if width.half <= precision and epochs >= MIN_EPOCHS:
                self._stops.record(name, epochs, precision, reached=True)
                yield End()
            if shortfall := width.shortfall(name, epochs, most, precision):
                yield End(shortfall)
            first, epochs = epochs, min(width.next_look(epochs, precision), most)
            if name in self._stops.by_model:
                self._stops.record(name, epochs, precision, reached=False)
            yield [self._plan.source(name, epochs, first=first)]
        yield End(Refusal("no_answers", "it has no answers that count, so no intervals"))

    def _fresh_snapshot(self, name: str) -> Snapshot:
        """Return a snapshot that has all of a model's answers. One may serve several models."""
        if self._read_at <= self._asked_at[name]:
            self._read_at, self._widths = time.monotonic(), None
            self._snapshot = self._snapshot.refreshed(self._snapshot.epochs)
            self._snapshot.codebook = self._codebook
        return self._snapshot

    def _interval_width(self, name: str) -> Width:
        """Return the `Width` of a model's primary effects' intervals, on its answers so far."""
        snapshot = self._fresh_snapshot(name)
        if self._widths is None:
            self._widths = widths(load_dataset(snapshot))
        return self._widths.get(name, Width())


def _coder_source(snapshot: Snapshot, coder: str, answers: Sequence[Answer]) -> Source:
    """Return a `Source` of a model coder's calls, renamed if a studied model has its name."""
    study = snapshot.study
    source = snapshot.code_table.model_coder(declared_coder(study, coder)).source(answers)
    return replace(source, name=f"{coder} (coder)") if coder in study.spec.models else source
