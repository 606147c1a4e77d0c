"""Reading archives for `import`: a sealed one's records, and any other one's transcripts."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeGuard

from inspect_ai.log import EvalLog, EvalSample
from inspect_ai.model import ContentReasoning, ModelOutput
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Level, Message, Params, Part, Reasoning, ToolCall, ToolResult
from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord, fingerprint, imported_id, text_sha256
from panoptes.core.secrets import hide_options
from panoptes.core.text import choose_from, clipped, counted, listed
from panoptes.dataset.imports.factors import (
    LONGEST_LEVEL,
    TAKEN,
    determines,
    named_factors,
    why_no_factor,
)
from panoptes.dataset.imports.transcripts import SampleRun, Transcript, ending
from panoptes.generation.factors import vignette_id
from panoptes.study.table_formats import json_text, json_value
from panoptes.trajectories.charges import usage_of
from panoptes.trajectories.harnesses import run_metadata
from panoptes.trajectories.sample import committed_actions
from panoptes.trajectories.seal import read_sealed
from panoptes.trajectories.store import (
    Archive,
    Unreadable,
    displayed_path,
    list_archives,
    read_archive,
    read_each,
)
from panoptes.trajectories.summary import trajectories_of
from panoptes.trajectories.timeline import encodable
from panoptes.trajectories.trajectory import Trajectory, place_of, select
from panoptes.trajectories.verdicts import number

_SETTINGS = ("temperature", "top_p", "reasoning_effort", "reasoning_tokens", "effort")
_UNSET = "(not set)"
_MANY_SAMPLES = 10  # from here on, the report takes them for a sample of tasks


class _ArchivedSample(Struct, frozen=True):
    """A sample's transcript, before its factors are chosen."""

    transcript: Transcript
    trajectory: Trajectory
    metadata: dict[str, Any]
    conditions: Params  # of its run


class Archives:
    """The records and transcripts in the archives at a file, a folder or an `s3://` address.

    `factors` are keys of the samples' metadata, with dots for nested ones. By default they are the
    short, plain values that every sample of a task has. A run's arguments are always factors.
    """

    def __init__(self, path: str | Path, factors: Sequence[str] | None = None) -> None:
        self.records: list[ResponseRecord] = []  # of sealed archives
        self.images: set[bytes] = set()
        self.transcripts: list[Transcript] = []
        self.unreadable: list[Unreadable] = []
        self.warnings: list[str] = []
        samples = {
            place_of(one.trajectory): one
            for found in read_each(list_archives(path), self._read, self.unreadable)
            for one in found
        }
        selection = select(one.trajectory for one in samples.values())
        # An earlier import may have taken these, before they were marked or replaced.
        withdrawn = (samples[place_of(each)] for each in (*selection.invalid, *selection.retried))
        self.invalid = [run.response_id for one in withdrawn if (run := one.transcript.run)]
        if selection.invalid:
            count = counted(len(selection.invalid), "sample")
            self.warnings.append(f"Left out {count} marked invalid.")
        tasks = defaultdict[str, list[_ArchivedSample]](list)
        for trajectory in selection.trajectories:
            tasks[trajectory.task].append(samples[place_of(trajectory)])
        for own in tasks.values():
            self.transcripts += self._with_factors(own, factors)
        if failed := sum(one.failure is not None for one in self.transcripts):
            self.warnings.append(
                f"Left out {counted(failed, 'sample')} that failed with no answer."
            )

    def _read(self, archive: Archive) -> list[_ArchivedSample]:
        """Keep a sealed archive's records, or return the samples of any other archive."""
        if sealed := read_sealed(archive.location):
            self.records += sealed.records
            self.images |= sealed.images
            return []
        log = read_archive(archive)
        conditions, pairs = (
            _conditions(log),
            zip(log.samples or (), trajectories_of(log), strict=True),
        )
        return [_sample(log, sample, trajectory, conditions) for sample, trajectory in pairs]

    def _with_factors(
        self, samples: list[_ArchivedSample], given: Sequence[str] | None
    ) -> Iterator[Transcript]:
        """Yield one task's transcripts, each with its factors' levels and its vignette id."""
        conditions = list(dict.fromkeys(name for one in samples for name in one.conditions))
        keys = self._metadata_keys(samples) if given is None else named_factors(given, str.strip)
        keys = {name: key for name, key in keys.items() if key not in conditions or given is None}
        levels = [{name: _level(one, key) for name, key in keys.items()} for one in samples]
        names = [one.trajectory.sample for one in samples]
        columns = ([params[name] for params in levels] for name in keys)
        is_listed = any(determines(column, names) for column in columns)
        for one, params in zip(samples, levels, strict=True):
            for name in conditions:
                level = one.conditions.get(name, _UNSET)
                is_free = name not in TAKEN and params.get(name, level) == level
                params[name if is_free else f"task_{name}"] = level
            vignette = vignette_id(
                one.transcript.family, {"sample": one.trajectory.sample} | params
            )
            if len(set(names)) >= _MANY_SAMPLES and not is_listed:
                params.setdefault("sample", one.trajectory.sample)
            yield replace(one.transcript, vignette_id=vignette, params=params)

    def _metadata_keys(self, samples: list[_ArchivedSample]) -> dict[str, str]:
        """Return the keys that describe a sample. An agent or a scorer may have added others."""
        questions = [
            (one.transcript.run and one.transcript.run.id, one.trajectory.sample) for one in samples
        ]
        keys, outcomes = {}, []
        for key in samples[0].metadata:
            values = [one.metadata.get(key) for one in samples]
            if not all(_is_level(value) and len(str(value)) <= LONGEST_LEVEL for value in values):
                continue
            if _is_redundant(key, samples):
                continue
            if reason := why_no_factor(key, list(map(str, values)), questions):
                outcomes.append(f'"{key}" {reason}')
            else:
                keys[key] = key
        if outcomes:
            self.warnings.append(f"No factor, unless --factors names it: {listed(outcomes, 5)}.")
        return keys


def _is_redundant(key: str, samples: Sequence[_ArchivedSample]) -> bool:
    """Return whether a metadata key only repeats a task's argument or another key.

    As a second factor it would leave the report unable to tell the two apart.
    """
    if (
        key.endswith("_description")
        and f"{key.removesuffix('_description')}_name" in samples[0].metadata
    ):
        return True
    return any(
        all(
            isinstance(said := one.metadata[key], str) and said == one.conditions.get(name)
            for one in samples
        )
        for name in samples[0].conditions
    )


def _conditions(log: EvalLog) -> Params:
    """Return a run's settings, solver, protocol and arguments, as levels by factor name."""
    spec, config = log.eval, log.eval.model_generate_config.merge(log.plan.config)
    given = {name: value for name in _SETTINGS if (value := getattr(config, name)) is not None}
    given |= {"solver": spec.solver} if spec.solver else {}
    given |= {"protocol": protocol} if (protocol := run_metadata(log).protocol) else {}
    conditions: Params = {}
    for name, value in hide_options(given | (spec.solver_args or {}) | spec.task_args).items():
        text = encodable(value) if isinstance(value, str) else json_text(value)
        if len(text) > LONGEST_LEVEL:
            text = f"{clipped(text, 40)} {text_sha256(text)[:8]}"
        is_text = isinstance(value, str) or not _is_level(value)
        conditions[name] = _UNSET if value is None else text if is_text else value
    return conditions


def _sample(
    log: EvalLog, sample: EvalSample, trajectory: Trajectory, conditions: Params
) -> _ArchivedSample:
    """Return a sample as a transcript of one prompt and one answer, with no factors yet."""
    run, output = run_metadata(log), sample.output
    system, prompt = (
        encodable("\n\n".join(message.text for message in sample.messages if message.role == role))
        for role in ("system", "user")
    )
    prompt = prompt or encodable(sample.input if isinstance(sample.input, str) else "")
    failure = sample.error.message if sample.error else output.error
    failure = failure or (None if output.choices and not sample.error else "it has no output")
    response, epoch = encodable(_answer(output)), max(sample.epoch - 1, 0)
    messages = [Message("user", (prompt,))]
    if not failure:
        messages.append(Message("assistant", (*_steps(sample), response)))
    # Two runs may give the same answer to the same sample, and both are data.
    draw = f"{run.task}:{sample.id}:{sample.uuid or run.id}"
    slot = fingerprint(trajectory.slot)[:32]
    transcript = Transcript(
        where=f"{displayed_path(log.location)}, sample {sample.id}",
        source={"inspect": {"sample": sample.id, "epoch": sample.epoch}, "slot": slot},
        family=run.task,
        model=run.model,
        vignette_id="",
        params={},
        epoch=epoch,
        system=system or None,
        messages=tuple(messages),
        ending=replace(
            ending(output.stop_reason if output.choices else ""),
            usage=usage_of(output.usage),
            model_version=output.model or None,
        ),
        failure=failure and encodable(failure),
        run=SampleRun(
            id=run.id,
            at=datetime.fromisoformat(sample.completed_at or run.created),
            response_id=imported_id(run.model, draw, prompt, response, epoch),
            slot=slot,
        ),
    )
    return _ArchivedSample(transcript, trajectory, sample.metadata, conditions)


def _steps(sample: EvalSample) -> Iterator[Part]:
    """Yield every call of the agent and its sub-agents with its result, and its last reasoning."""
    for action in committed_actions(sample):
        arguments = json_value(json_text(action.arguments))
        yield ToolCall(action.call.id, encodable(action.function), arguments)
        if result := action.result:
            text = result.error.message if result.error else result.text
            yield ToolResult(action.call.id, encodable(text))
    for part in sample.output.message.content_list:
        if isinstance(part, ContentReasoning) and not part.redacted:
            yield Reasoning("chat", {"reasoning_content": encodable(part.reasoning)})


def _answer(output: ModelOutput) -> str:
    """Return the last turn's text and calls: an agent's answer is often an argument of `submit`."""
    calls = (
        f"{call.function}({json.dumps(call.arguments, ensure_ascii=False)})"
        for call in (output.message.tool_calls if output.choices else None) or ()
    )
    return "\n\n".join(filter(None, (output.completion, *calls)))


def _level(sample: _ArchivedSample, name: str) -> Level:
    """Return the level at a dotted key of a sample's metadata, and refuse a missing one."""
    found: Any = sample.metadata
    where = sample.transcript.where
    for key in [name] if name in sample.metadata else name.split("."):
        if not isinstance(found, dict) or key not in found:
            keys = [*found, *sample.conditions] if isinstance(found, dict) else []
            cause = f'its metadata has no "{name}"'
            raise InputError(cause, where=where, fix=choose_from(key, keys))
        found = found[key]
    if not _is_level(found):
        fix = f"Name a key inside it, as {name}.KEY." if isinstance(found, dict) else None
        raise InputError(f'"{name}" is not text, a number, true or false', where=where, fix=fix)
    return encodable(found) if isinstance(found, str) else found


def _is_level(value: object) -> TypeGuard[Level]:
    """Return whether a value can be a factor's level: text, a boolean or a finite number."""
    return isinstance(value, bool | str) or number(value) is not None
