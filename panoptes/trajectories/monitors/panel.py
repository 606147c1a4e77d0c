"""Monitor files, and the panel: the monitors and ensembles that one command runs."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from panoptes.core.calls import ModelSpec, Price
from panoptes.core.errors import InputError
from panoptes.core.records import fingerprint
from panoptes.core.secrets import hide_model
from panoptes.core.text import choose_from
from panoptes.study.folder import MODEL_HINTS, check_model
from panoptes.study.templates import Template
from panoptes.study.toml import place, raise_all, read_toml
from panoptes.trajectories.trajectory import ENSEMBLE_RULES, Scope

Count = Annotated[int, Meta(ge=0)]

MAX_DRAWS = 100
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
    """The keys of a monitor's TOML file."""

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
        """The names that its templates read."""
        return self.template.names | (self.system.names if self.system else frozenset())

    def definition(self) -> dict[str, Any]:
        """Return the settings and template that decide its verdicts, as a dict for JSON.

        It is stored with the verdicts, since the monitor's file may change.
        """
        asked = ModelSpec(
            self.model.model, self.model.resolved_api, self.model.max_tokens, self.model.options
        )
        spec = msgspec.structs.replace(
            self.spec, model=hide_model(asked), template=self.template.source
        )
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
    """Return the path of a monitor's file, or of the shipped monitor with that name."""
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
    """Yield an error for each setting that would make a monitor's verdicts meaningless."""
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
    for key in ("skip_tools", "max_history"):
        if spec.scope == "trajectory" and key in monitor.definition():
            yield InputError(
                "a trajectory monitor sees every action",
                where=place(path, key),
                fix='Remove this key, or set scope = "action".',
            )


class Panel(Struct, frozen=True):
    """The monitors of one command, and its ensembles, each of which combines them all."""

    monitors: tuple[Monitor, ...]
    ensembles: dict[str, str] = {}  # the rule of each, by name
    logged: Container[str] = ()  # the ids of the replies in the command's work folder

    @property
    def prices(self) -> dict[str, Price]:
        """The prices that the monitors' files state, by model."""
        return {m.model.model: m.model.price for m in self.monitors if m.model.price}


def load_panel(
    sources: Sequence[str | Path],
    models: Sequence[str] = (),
    draws: int = 1,
    rules: Sequence[str] = (),
    ensemble_name: str | None = None,
) -> Panel:
    """Return each monitor, on each of `models` in place of its own, drawn `draws` times."""
    if not sources:
        raise InputError("no monitor is named", fix="Name a monitor file, action or trajectory.")
    if not 1 <= draws <= MAX_DRAWS:
        raise InputError(f"this must be from 1 to {MAX_DRAWS}, not {draws}", where="--draws")
    monitors = [load_monitor(source) for source in sources]
    if models:
        monitors = [_on_model(monitor, model) for monitor in monitors for model in models]
    drawn = tuple(_drawn(monitor, draw) for monitor in monitors for draw in range(draws))
    if draws > 1 and len(monitors) == 1 and not rules:
        rules, ensemble_name = ["mean"], ensemble_name or f"{monitors[0].name}-mean"
    panel = Panel(drawn, _ensembles(drawn, list(dict.fromkeys(rules)), ensemble_name))
    _check_distinct(panel)
    return panel


def _on_model(monitor: Monitor, name: str) -> Monitor:
    """Return a monitor on another model, without its own model's options, limits and price."""
    own = monitor.model
    model = own if name == own.model else ModelSpec(name, max_tokens=own.max_tokens)
    check_model(model, "--model")
    label = re.sub(r"[^\w.]+", "-", model.model_id)
    return replace(monitor, name=f"{monitor.name}-{label}", model=model)


def _drawn(monitor: Monitor, draw: int) -> Monitor:
    """Return a copy of a monitor for repetition number `draw`, named `name.2` and so on.

    The first keeps the plain name, so that verdicts stored under that are reused.
    """
    return replace(monitor, name=f"{monitor.name}.{draw + 1}", draw=draw) if draw else monitor


def _ensembles(monitors: Sequence[Monitor], rules: list[str], name: str | None) -> dict[str, str]:
    """Return each ensemble's rule by its name, and refuse one that cannot be formed."""
    for rule in rules:
        if rule not in ENSEMBLE_RULES:
            raise InputError(
                f'"{rule}" is not a rule', where="--ensemble", fix=choose_from(rule, ENSEMBLE_RULES)
            )
    if name and len(rules) != 1:
        raise InputError("this names one ensemble", where="--name", fix="Give --ensemble once.")
    if rules and len(monitors) < 2:
        raise InputError(
            "an ensemble needs at least two members",
            where="--ensemble",
            fix="Give --monitor or --model twice, or add --draws 2.",
        )
    if rules and len({monitor.spec.scope for monitor in monitors}) > 1:
        raise InputError(
            "verdicts on actions and on whole trajectories cannot be combined",
            where="--ensemble",
            fix="Run the monitors of each scope in a command of their own.",
        )
    return {name or f"ensemble-{rule}": rule for rule in rules}


def _check_distinct(panel: Panel) -> None:
    """Refuse two monitors with one name, with one question, or with two prices for a model."""
    names = Counter([*(monitor.name for monitor in panel.monitors), *panel.ensembles])
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(
            f'two monitors would both be called "{twice[0]}"',
            fix="Give each a file with a name of its own; to ask one twice, use --draws 2.",
        )
    seen: dict[str, Monitor] = {}
    for monitor in panel.monitors:
        first = seen.setdefault(fingerprint(monitor.definition()), monitor)
        if first is not monitor:
            raise InputError(
                f"{first.name} and {monitor.name} put the same question to the same model",
                fix="Keep one of them; to ask it twice, use --draws 2.",
            )
        if monitor.model.price not in (None, panel.prices.get(monitor.model.model)):
            raise InputError(
                f"another monitor gives {monitor.model.model} a different price",
                where=monitor.path,
                fix="State the same price in both.",
            )
