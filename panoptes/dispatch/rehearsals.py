"""Ending a rehearsal: answers that the simulator gave in the name of a real provider's model.

They have the ids of the real calls. So they count only while the provider's address is still the
simulator, and are set aside as soon as it is not, or the model has real answers.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from functools import cache, partial
from http.client import HTTPException
from math import isnan
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
from msgspec.structs import replace

from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError
from panoptes.core.records import Receipt, Rehearsal
from panoptes.core.sources import Job
from panoptes.core.text import counted
from panoptes.dispatch.tasks import Problem
from panoptes.providers.endpoints import endpoint_for
from panoptes.providers.wire import is_simulated
from panoptes.study.files import append_lines
from panoptes.study.log_index import ORIGINS, AnswerIndex, LogIndex
from panoptes.study.logs import Logs

log = logging.getLogger("panoptes")

_PROBE_S = 10.0


def without_rehearsals(job: Job, index: LogIndex) -> Job:
    """Return the job with the `rehearsals` that must not count in its run. This changes nothing."""
    is_simulator = cache(partial(_is_simulator, env=job.env))
    called = {(source.log, source.model.model) for source in job.sources}

    def has_ended(answers: AnswerIndex, model: str) -> bool:
        provider = ModelSpec(model).provider
        if (answers.log, model) not in called and provider not in job.providers:
            return False
        return _has_real_answers(answers, model) or not is_simulator(provider)

    return replace(job, rehearsals=(*job.rehearsals, *_rehearsals(index, has_ended)))


def mixed_rehearsals(index: LogIndex) -> list[Rehearsal]:
    """Return the simulated answers of the models that also have real ones."""
    return _rehearsals(index, _has_real_answers)


def set_aside(logs: Logs, rehearsals: Collection[Rehearsal]) -> None:
    """Have every reader pass over these answers from now on. Their lines stay in the log."""
    if rehearsals:
        append_lines(logs.path("rehearsals"), list(rehearsals))
    for model in sorted({each.model for each in rehearsals}):
        answers = counted(sum(each.answers for each in rehearsals if each.model == model), "answer")
        log.info("%s: set aside %s from a rehearsal on the simulator", model, answers)


def mixing_problem(name: str, model: ModelSpec, answers: AnswerIndex) -> Problem | None:
    """Return why to stop a model, if both its provider and the simulator have answered for it."""
    origins = answers.origins_of.get(model.model, ())
    if "simulated" not in origins or not _has_real_answers(answers, model.model):
        return None
    message = f"the simulator answered for {model.model}, which has real answers here"
    fix = "Point its address back at the provider. To rehearse, use a copy of the specs."
    return Problem(name, "rehearsal", 0, message, fix)


def _rehearsals(index: LogIndex, is_over: Callable[[AnswerIndex, str], bool]) -> list[Rehearsal]:
    found: list[Rehearsal] = []
    for answers in index.answers.values():
        simulated = (model for model, each in answers.origins_of.items() if "simulated" in each)
        rehearsed = (model for model in simulated if ModelSpec(model).provider != "sim")
        if models := {model for model in rehearsed if is_over(answers, model)}:
            found += _by_run(answers, models)
    return found


def _has_real_answers(answers: AnswerIndex, model: str) -> bool:
    return not answers.origins_of[model].isdisjoint(("live", "batch"))


def _is_simulator(provider: str, env: Mapping[str, str]) -> bool:
    """Ask a provider's address, with no key. The simulator has no TLS, so HTTPS needs no asking."""
    try:
        origin = endpoint_for(provider, env).origin
        if not origin.startswith("http://"):
            return False
        with build_opener(ProxyHandler({})).open(origin, timeout=_PROBE_S) as reply:
            return is_simulated(reply.headers)
    except HTTPError as error:
        return is_simulated(dict(error.headers))
    except (InputError, OSError, HTTPException):
        return False


def _by_run(answers: AnswerIndex, models: Collection[str]) -> list[Rehearsal]:
    rows = np.flatnonzero(np.array(answers.origins) == ORIGINS["simulated"]).tolist()
    costs: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    receipts = answers.read((answers.starts[row] for row in rows), Receipt)
    for row, receipt in zip(rows, receipts, strict=True):
        if receipt.model in models:
            costs[receipt.run_id, receipt.model].append(answers.costs[row])
    return [
        Rehearsal(
            at=datetime.now(UTC),
            log=answers.log,
            run_id=run_id,
            model=model,
            answers=len(each),
            cost_usd=sum(cost for cost in each if not isnan(cost)),
            was_all=not _has_real_answers(answers, model),
        )
        for (run_id, model), each in costs.items()
    ]
