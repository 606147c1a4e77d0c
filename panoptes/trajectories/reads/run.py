"""Reads of a whole run, from its archive's header."""

from typing import Any

from inspect_ai.log import EvalLog
from msgspec import Struct

# Where ControlArena and each version of Control Tower name the protocol.
_PROTOCOL_KEYS = ("micro_protocol", "protocol_selection", "protocol", "blue_protocol", "blue")


class RunMetadata(Struct, frozen=True):
    """`model` is the agent's: the one in the `untrusted` role, where there are roles."""

    id: str
    task: str
    model: str
    protocol: str | None
    roles: dict[str, str]
    tags: tuple[str, ...]
    status: str
    created: str


def run_metadata(log: EvalLog) -> RunMetadata:
    spec = log.eval
    roles = {
        role: "+".join(each.model for each in (config if isinstance(config, list) else [config]))
        for role, config in (spec.model_roles or {}).items()
    }
    return RunMetadata(
        id=spec.eval_id,
        task=spec.task,
        model=roles.get("untrusted", spec.model),
        protocol=_protocol({**spec.task_args, **(spec.metadata or {})}),
        roles=roles,
        tags=tuple(log.tags),
        status=log.status,
        created=spec.created,
    )


def _protocol(said: dict[str, Any]) -> str | None:
    for named in map(said.get, _PROTOCOL_KEYS):
        if isinstance(named, dict):
            named = named.get("type") or named.get("name")
        if isinstance(named, str) and named:
            return named
    return None
