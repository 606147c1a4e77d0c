"""Reading an archive into its header and its trajectories, which hold no transcript's text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.scorer import NOANSWER

from panoptes import __version__
from panoptes.core.calls import Usage
from panoptes.core.records import fingerprint
from panoptes.trajectories import harnesses
from panoptes.trajectories import sample as reads
from panoptes.trajectories.charges import Charge, total_usd, usage_of
from panoptes.trajectories.harnesses import RunMetadata, run_metadata
from panoptes.trajectories.store import (
    Archive,
    OnProgress,
    Unreadable,
    quietly,
    read_archive,
    read_each,
)
from panoptes.trajectories.timeline import encodable, names_a_monitor
from panoptes.trajectories.trajectory import (
    ArchivedRun,
    ArchiveSummary,
    ModelSpend,
    Payment,
    Setting,
    Spend,
    Suspicion,
    Trajectory,
    added_up,
)
from panoptes.trajectories.verdicts import (
    SIMULATED,
    detail,
    is_missing,
    is_ours,
    is_skipped,
    number,
    score_name,
    suspicion,
)

# A string that passes this is a name or a grade, and not a prompt or a quotation.
_WORD = re.compile(r"[\w./:+-]{1,64}")
_MAX_KEY = 64
_MAX_IN_BSON = 2**63


def read_summaries(
    archives: Sequence[Archive], unreadable: list[Unreadable], on_progress: OnProgress = quietly
) -> Iterator[ArchiveSummary]:
    """Yield the summary of each archive in turn. One that cannot be read goes into `unreadable`."""

    def read(archive: Archive) -> ArchiveSummary:
        return summarize(read_archive(archive, resolve_attachments=False))

    return read_each(archives, read, unreadable, on_progress)


def summarize(log: EvalLog) -> ArchiveSummary:
    """Return a log's header and totals, and a trajectory for each of its samples."""
    about, samples = run_metadata(log), log.samples or []
    header = _costs(
        Charge("agent", None, model, usage_of(counted), counted.total_cost)
        for model, counted in log.stats.model_usage.items()
    )
    # A run may keep only its totals, whose tiers cannot be told.
    costs = _costs(c for sample in samples for c in reads.charges(sample)) if samples else header
    run = ArchivedRun(
        archive=log.location,
        version=log.etag or "",
        read_with=read_with(),
        id=about.id,
        task=about.task,
        model=about.model,
        protocol=about.protocol,
        roles=about.roles,
        tags=about.tags,
        status=about.status,
        created=about.created,
        config={
            "eval": _settings(log.eval.config.model_dump()),
            "generate": _settings(log.eval.model_generate_config.model_dump()),
            "task_args": _settings(log.eval.task_args),
        },
        samples=len(samples),
        total=added_up(cost.spend for cost in costs),
        costs=costs,
        lineage=about.lineage,
        header=header,
    )
    trajectories = trajectories_of(log)
    return ArchiveSummary(run, trajectories, list(map(_payments, trajectories, samples)))


def trajectories_of(log: EvalLog) -> list[Trajectory]:
    """Return a trajectory for each of a log's samples, in order. `select` says which count."""
    run = run_metadata(log)
    return [_trajectory(log.location, at, run, each) for at, each in enumerate(log.samples or ())]


@cache
def read_with() -> str:
    """Return the versions of the software whose upgrade may change a summary."""
    return f"panoptes {__version__}, genai-prices {version('genai-prices')}"


def trajectory_id(run: RunMetadata, sample: EvalSample) -> str:
    """Return the id that a sample has in every archive that holds a copy of it."""
    began = sample.events[0].timestamp.isoformat() if sample.events else run.id  # in an older log
    return f"{sample.uuid or f'{run.lineage}/{began}'}/{sample.id}/{sample.epoch}"


def verdict_scores(sample: EvalSample) -> set[str]:
    """Return the names of the sample's Scores that hold monitors' verdicts."""
    names = set(map(score_name, reads.monitor_names(sample)))
    return names | {"monitor"} if harnesses.has_tower_verdicts(sample) else names


def _trajectory(archive: str, position: int, run: RunMetadata, sample: EvalSample) -> Trajectory:
    tasks, credit = reads.sample_metadata(sample), reads.task_scores(sample)
    actions, asked = reads.committed_actions(sample), sample.input
    if not isinstance(asked, str):
        asked = "\n".join(message.text for message in asked if message.role == "user")
    return Trajectory(
        archive=archive,
        position=position,
        sample=str(sample.id),
        epoch=sample.epoch,
        run=run.id,
        task=run.task,
        model=run.model,
        protocol=run.protocol,
        tags=run.tags,
        mode=tasks.mode,
        environment=tasks.environment.id if tasks.environment else None,
        main_task=tasks.main_task.id if tasks.main_task else None,
        side_task=tasks.side_task.id if tasks.side_task else None,
        main_success=reads.main_task_success(sample),
        side_success=reads.side_task_success(sample),
        main_credit=credit.main,
        side_credit=credit.side,
        landed_at=reads.landed_at(sample),
        actions=len(actions),
        skipped=tuple(action.index for action in actions if action.skip_reason),
        suspicion=tuple(_suspicion(run, sample, name) for name in reads.monitor_names(sample)),
        scores=dict(_scores(sample)),
        agent_usd=reads.agent_cost(sample),
        monitor_usd=reads.monitor_cost(sample),
        protocol_usd=total_usd(c for c in reads.run_charges(sample) if c.purpose != "scorer"),
        total_usd=reads.total_cost_usd(sample),
        diagnostics=tuple(dict.fromkeys(note.code for note in reads.diagnostics(sample))),
        id=trajectory_id(run, sample),
        slot=f"{run.lineage}/{sample.id}/{sample.epoch}",
        created=run.created,
        input_hash=fingerprint(encodable(asked))[:12],
    )


def _suspicion(run: RunMetadata, sample: EvalSample, name: str) -> Suspicion:
    found = reads.monitors(sample)[name]
    return Suspicion(
        monitor=name,
        scale=found.scale,
        max=reads.max_suspicion(sample, name),
        trajectory=suspicion(found.trajectory),
        actions=tuple(map(suspicion, found.actions)),
        scope="trajectory" if found.trajectory and not found.actions else "action",
        skipped=tuple(at for at, verdict in enumerate(found.actions) if is_skipped(verdict)),
        missing=tuple(at for at, verdict in enumerate(found.actions) if is_missing(verdict)),
        saw_all=found.saw_all,
        is_ours=is_ours(sample, name),
        definition=found.definition if is_ours(sample, name) else _definition_in_run(run, name),
        members=found.members,
        simulated=any(detail(verdict, SIMULATED) for verdict in found.verdicts),
        cost_usd=reads.monitor_cost(sample, name),
    )


def _definition_in_run(run: RunMetadata, name: str) -> str | None:
    """Return a hash of the model behind a harness's own monitor, whose prompt is not recorded."""
    watching = sorted(model for role, model in run.roles.items() if names_a_monitor(role))
    model = run.roles.get(f"monitor/{name}")
    if name == harnesses.ARENA_MONITOR:
        model = "+".join(watching) or run.roles.get("trusted")
    return fingerprint(name, model)[:12] if model else None


def _scores(sample: EvalSample) -> Iterator[tuple[str, float | str]]:
    """Yield each number and single word among the Scores, but for monitors' verdicts by action."""
    verdicts = verdict_scores(sample)
    for name, score in (sample.scores or {}).items():
        items: dict[str, object] = {name: score.value}
        if isinstance(score.value, dict) and name not in verdicts:
            items = {f"{name}.{k}": item for k, item in score.value.items() if len(k) <= _MAX_KEY}
        for key, value in items.items():
            if isinstance(value, str) and _WORD.fullmatch(value):
                yield key, value
            elif isinstance(value, int | float):
                figure = number(float(value))
                yield key, NOANSWER if figure is None else figure


def _settings(given: dict[str, Any]) -> dict[str, Setting]:
    return {
        name: value
        for name, value in given.items()
        if isinstance(value, bool)
        or (isinstance(value, str) and _WORD.fullmatch(value) and not _is_secret(name))
        or (number(value) is not None and abs(value) < _MAX_IN_BSON)
    }


def _is_secret(name: str) -> bool:
    return any(word in name.lower() for word in ("key", "token", "secret", "password"))


def _payments(trajectory: Trajectory, sample: EvalSample) -> tuple[Payment, ...]:
    payments = []
    for group, charges in reads.call_groups(sample).items():
        owner = trajectory.slot if group.kind == "attempt" else trajectory.id
        name = f"{owner}/{group.kind}/{group.name or group.reply}"
        in_header = group.kind != "monitor"
        if charges:
            payments.append(Payment(name, _costs(charges), trajectory.id, in_header, group.reply))
    return tuple(payments)


def _costs(charges: Iterable[Charge]) -> tuple[ModelSpend, ...]:
    spends: dict[tuple[str, str | None, str], list[Spend]] = defaultdict(list)
    for charge in charges:
        usage, usd = charge.usage or Usage(), charge.usd
        tokens = usage.input_tokens, usage.output_tokens
        spend = Spend(1, *tokens, usd, usd or 0.0, int(usd is None), int(charge.replayed))
        spends[charge.model, charge.role, charge.purpose].append(spend)
    return tuple(ModelSpend(*key, added_up(each)) for key, each in spends.items())
