"""Reading an archive into its header and its trajectories, which hold no transcript's text."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import msgspec
from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.model import ModelUsage
from inspect_ai.scorer import NOANSWER, Score
from msgspec import Raw, Struct, field

from panoptes import __version__
from panoptes.core.calls import Usage
from panoptes.core.records import fingerprint
from panoptes.trajectories import harnesses
from panoptes.trajectories import sample as reads
from panoptes.trajectories.charges import Charge, PricingNotes, call_usd, total_usd, usage_of
from panoptes.trajectories.harnesses import RunMetadata, run_metadata
from panoptes.trajectories.store import (
    Archive,
    OnProgress,
    Unreadable,
    format_of,
    local_copy,
    quietly,
    read_archive,
    read_each,
    sample_members,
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
    CODE_KEY,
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
        with local_copy(archive.location) as (path, version):
            answers = _plain_answers(path)
            log = read_archive(path, header_only=bool(answers), resolve_attachments=False)
        log.location, log.etag = archive.location, version
        return _summarize_answers(log, answers) if answers else summarize(log)

    return read_each(archives, read, unreadable, on_progress)


def summarize(log: EvalLog) -> ArchiveSummary:
    """Return a log's header and totals, and a trajectory for each of its samples."""
    samples, trajectories = log.samples or [], trajectories_of(log)
    run = _archived_run(log, list(map(reads.charges, samples)))
    return ArchiveSummary(run, trajectories, list(map(_payments, trajectories, samples)))


def _archived_run(log: EvalLog, by_sample: Sequence[Sequence[Charge]]) -> ArchivedRun:
    """Return a log's header, with the totals of its samples' charges."""
    about = run_metadata(log)
    header = _costs(
        Charge("agent", None, model, usage_of(counted), counted.total_cost)
        for model, counted in log.stats.model_usage.items()
    )
    # A run may keep only its totals, whose tiers cannot be told.
    costs = _costs(chain.from_iterable(by_sample)) if by_sample else header
    return ArchivedRun(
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
        samples=len(by_sample),
        total=added_up(cost.spend for cost in costs),
        costs=costs,
        lineage=about.lineage,
        header=header,
    )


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
    """Return all that is known of a sample but its text."""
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
        scores=dict(_scores(sample.scores or {}, verdict_scores(sample))),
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
    """Return one monitor's numbers for a sample, with its scale, definition and cost."""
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


def _scores(
    scores: Mapping[str, "Score | _SealedCode"], verdicts: Container[str] = ()
) -> Iterator[tuple[str, float | str]]:
    """Yield each number and single word among the Scores, but for monitors' verdicts by action."""
    for name, score in scores.items():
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
    """Return the settings that are safe to index: numbers, booleans and words but no keys."""
    return {
        name: value
        for name, value in given.items()
        if isinstance(value, bool)
        or (isinstance(value, str) and _WORD.fullmatch(value) and not _is_secret(name))
        or (number(value) is not None and abs(value) < _MAX_IN_BSON)
    }


def _is_secret(name: str) -> bool:
    """Return whether a setting's name suggests a key or a password."""
    return any(word in name.lower() for word in ("key", "token", "secret", "password"))


def _payments(trajectory: Trajectory, sample: EvalSample) -> tuple[Payment, ...]:
    """Return a `Payment` for each group of a sample's calls, with an id that copies share."""
    payments = []
    for group, charges in reads.call_groups(sample).items():
        owner = trajectory.slot if group.kind == "attempt" else trajectory.id
        name = f"{owner}/{group.kind}/{group.name or group.reply}"
        in_header = group.kind != "monitor"
        if charges:
            payments.append(Payment(name, _costs(charges), trajectory.id, in_header, group.reply))
    return tuple(payments)


def _costs(charges: Iterable[Charge]) -> tuple[ModelSpend, ...]:
    """Return charges added up by model, role and purpose."""
    spends: dict[tuple[str, str | None, str], list[Spend]] = defaultdict(list)
    for charge in charges:
        usage, usd = charge.usage or Usage(), charge.usd
        tokens = usage.input_tokens, usage.output_tokens
        spend = Spend(1, *tokens, usd, usd or 0.0, int(usd is None), int(charge.replayed))
        spends[charge.model, charge.role, charge.purpose].append(spend)
    return tuple(ModelSpend(*key, added_up(each)) for key, each in spends.items())


# A sealed study has tens of thousands of samples, nearly all of them one call with no tools and no
# monitor. The structs below decode just such a sample, several times faster than Inspect does, and
# fail on any other, whose archive then takes the general path. `Raw` fields are allowed and unread.


class _CodeMark(Struct, gc=False):
    """The metadata that marks a Score as a sealed code."""

    codebook: str = field(name=CODE_KEY)


class _SealedCode(Struct, gc=False):
    """A sealed code's Score, with only the fields that a summary needs."""

    value: bool | int | float | str | list[Any]
    metadata: _CodeMark


class _PlainPart(Struct, gc=False):
    """A part of a message, which must be text, reasoning or an image."""

    type: Literal["text", "reasoning", "image"]


class _PlainMessage(Struct, forbid_unknown_fields=True, gc=False):
    """A message with no tool call."""

    role: Literal["system", "user", "assistant"]
    content: str | list[_PlainPart]
    id: Raw
    source: Raw = Raw()
    model: Raw = Raw()


class _PlainChoice(Struct, gc=False):
    """A model's one reply, which has no tool call."""

    message: _PlainMessage


class _PlainOutput(Struct, gc=False):
    """A model's output: one reply, and its tokens."""

    choices: tuple[_PlainChoice]
    usage: dict[str, int] | None = None


class _PlainConfig(Struct, gc=False):
    """A call's settings, which must have no header of a gateway's."""

    extra_headers: None = None


class _PlainCall(Struct, forbid_unknown_fields=True, gc=False):
    """The one model event of a sealed answer."""

    event: Literal["model"]
    model: str
    timestamp: datetime
    metadata: PricingNotes
    config: _PlainConfig
    output: _PlainOutput
    uuid: Raw
    input: Raw
    tools: Raw
    tool_choice: Raw
    retries: Raw
    completed: Raw
    working_start: Raw
    working_time: Raw = Raw()


class _PlainAnswer(Struct, forbid_unknown_fields=True, gc=False):
    """A sealed answer of one call, to which nothing has been added."""

    id: str
    epoch: int
    uuid: str
    input: str
    messages: list[_PlainMessage]
    output: _PlainOutput
    events: tuple[_PlainCall]
    metadata: dict[str, Raw]
    model_usage: dict[str, dict[str, int]]
    target: Raw
    store: Raw
    role_usage: Raw
    attachments: Raw
    started_at: Raw
    completed_at: Raw
    total_time: Raw = Raw()
    working_time: Raw = Raw()
    scores: dict[str, _SealedCode] = {}

    @property
    def needs_general_path(self) -> bool:
        """Whether the sample needs the full summariser, and not the shortcut for plain answers.

        It does if it could be taken for a control harness's run, or counts tokens beyond its one
        call.
        """
        (call,) = self.events
        own_usage = {call.model: call.output.usage} if call.output.usage else {}
        names = *self.metadata, *self.scores
        return self.model_usage != own_usage or not harnesses.HARNESS_NAMES.isdisjoint(names)


_decode_answer = msgspec.json.Decoder(_PlainAnswer).decode


def _plain_answers(path: Path) -> list[_PlainAnswer]:
    """Return an archive's samples in Inspect's order if all are plain sealed answers, else none."""
    if format_of(path) != "eval":
        return []
    try:
        answers = list(map(_decode_answer, sample_members(path)))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    if any(answer.needs_general_path for answer in answers):
        return []
    return sorted(answers, key=lambda answer: (answer.epoch, answer.id))


def _summarize_answers(header: EvalLog, answers: Sequence[_PlainAnswer]) -> ArchiveSummary:
    """Return what `summarize` would for the archive that has this header and these samples."""
    run, trajectories, payments, charges = run_metadata(header), [], [], []
    for position, answer in enumerate(answers):
        (call,), place = answer.events, f"{answer.id}/{answer.epoch}"
        counted = ModelUsage.model_validate(call.output.usage) if call.output.usage else None
        usd = call_usd(call.model, counted, call.timestamp, call.metadata)
        row = Trajectory(
            archive=header.location,
            position=position,
            sample=answer.id,
            epoch=answer.epoch,
            run=run.id,
            task=run.task,
            model=run.model,
            protocol=run.protocol,
            tags=run.tags,
            scores=dict(_scores(answer.scores)),
            agent_usd=usd,
            monitor_usd=0.0,
            protocol_usd=usd,
            total_usd=usd,
            diagnostics=("cost_unknown",) if usd is None else (),
            id=f"{answer.uuid}/{place}",
            slot=f"{run.lineage}/{place}",
            created=run.created,
            input_hash=fingerprint(answer.input)[:12],
        )
        trajectories.append(row)
        charges.append([Charge("agent", None, call.model, usage_of(counted), usd)])
        payments.append((Payment(f"{row.id}/run/", _costs(charges[-1]), row.id),))
    return ArchiveSummary(_archived_run(header, charges), trajectories, list(payments))
