"""A monitor file: which model is asked what, and how much of a run it may see."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from panoptes.core.errors import InputError
from panoptes.core.models import ModelSpec
from panoptes.study.specs.models import MODEL_HINTS, check_model
from panoptes.study.specs.templates import Template
from panoptes.study.specs.toml import place, raise_all, read_toml

Scope = Literal["action", "trajectory"]
Count = Annotated[int, Meta(ge=0)]

_SHIPPED = Path(__file__).parent / "shipped"
_EVERY_SCOPE = ("environment", "task", "low", "high")
# The last name of each is what is judged.
_NAMES = {"action": (*_EVERY_SCOPE, "history", "action"), "trajectory": (*_EVERY_SCOPE, "actions")}
_HINTS = {
    **MODEL_HINTS,
    "prompt": 'The prompt is called template: template = """...""".',
    "name": "A monitor is named after its file.",
    "budget_usd": "One budget covers all the monitors of a command: pass --budget.",
    **dict.fromkeys(("max_tokens", "options", "limits", "price", "api"), "It goes under [model]."),
}


class MonitorSpec(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    model: ModelSpec | str
    scope: Scope
    scale: tuple[float, float] = (0.0, 100.0)
    template: str | None = None  # by default, that of the shipped monitor of this scope
    system: str | None = None
    reasoning: bool = False
    skip_tools: tuple[str, ...] = ("submit",)
    max_history: Count | None = None
    max_result_chars: Count | None = None
    max_prompt_tokens: Annotated[int, Meta(ge=1, le=2_000_000)] = 1_000_000


class Monitor(Struct, frozen=True):
    """A monitor file, checked and compiled. Each `draw` of it is asked separately."""

    name: str
    path: Path
    spec: MonitorSpec
    model: ModelSpec
    template: Template
    system: Template | None
    draw: int = 0

    @property
    def names(self) -> frozenset[str]:
        """The values that its templates print."""
        return self.template.names | (self.system.names if self.system else frozenset())

    def definition(self) -> dict[str, Any]:
        """All that decides its verdicts. It is stored with them, as the file may change later."""
        asked = ModelSpec(
            self.model.model, self.model.resolved_api, self.model.max_tokens, self.model.options
        )
        spec = msgspec.structs.replace(self.spec, model=asked, template=self.template.source)
        return {**msgspec.json.decode(msgspec.json.encode(spec)), "draw": self.draw}


def load_monitor(source: str | Path) -> Monitor:
    """Read a monitor file, or the shipped monitor `action` or `trajectory`."""
    path = _find(source)
    spec = read_toml(path, MonitorSpec, _HINTS)
    if isinstance(spec.model, str):
        check_model(model := ModelSpec(spec.model), path)
    else:
        check_model(model := spec.model, path, "model")
    text = load_monitor(spec.scope).template.source if spec.template is None else spec.template
    template = Template(text, place(path, "template"))
    system = Template(spec.system, place(path, "system")) if spec.system else None
    for each in filter(None, (template, system)):
        each.check_names(_NAMES[spec.scope])
    monitor = Monitor(path.stem, path, spec, model, template, system)
    raise_all(list(_faults(monitor)))
    return monitor


def _find(source: str | Path) -> Path:
    if source in _NAMES:
        return _SHIPPED / f"{source}.toml"
    if (path := Path(source)).is_file():
        return path
    raise InputError(
        "this is neither a monitor file nor a shipped monitor",
        where=source,
        fix=f"Name a .toml file, or one of: {', '.join(_NAMES)}.",
    )


def _faults(monitor: Monitor) -> Iterator[InputError]:
    spec, path = monitor.spec, monitor.path
    if spec.scale[0] >= spec.scale[1]:
        yield InputError(
            "the scale must rise from the least suspicious number to the most",
            where=place(path, "scale"),
            fix="Write, for example, [0, 100].",
        )
    if (judged := _NAMES[spec.scope][-1]) not in monitor.names:
        yield InputError(
            "the monitor is never shown what it is to judge",
            where=place(path, "template"),
            fix=f"Add {{{{ {judged} }}}}.",
        )
    for key in ("skip_tools", "max_history") if spec.scope == "trajectory" else ():
        if key in monitor.definition():
            yield InputError(
                "a trajectory monitor sees every action",
                where=place(path, key),
                fix='Remove this key, or set scope = "action".',
            )
