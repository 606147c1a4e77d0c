"""The monitors and ensembles of one command, each under the name that its verdicts will have."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, median

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError
from panoptes.core.identity import fingerprint
from panoptes.core.models import ModelSpec, Price
from panoptes.core.spelling import choose_from
from panoptes.study.specs.models import check_model
from panoptes.trajectories.monitors.spec import Monitor, load_monitor

RULES: dict[str, Callable[[list[float]], float]] = {
    "mean": fmean,
    "median": median,
    "max": max,
    "min": min,
}
MAX_DRAWS = 100


class Panel(Struct, frozen=True):
    """Every ensemble combines all the `monitors`."""

    monitors: tuple[Monitor, ...]
    ensembles: dict[str, str] = {}  # the rule of each, by name

    @property
    def prices(self) -> dict[str, Price]:
        return {m.model.model: m.model.price for m in self.monitors if m.model.price}


def load_panel(
    sources: Sequence[str | Path],
    models: Sequence[str] = (),
    draws: int = 1,
    rules: Sequence[str] = (),
    ensemble_name: str | None = None,
) -> Panel:
    """Each monitor, on each of `models` in place of its own, drawn `draws` times."""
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
    """Options, limits and a price belong to the model that the file names, so they stay behind."""
    own = monitor.model
    model = own if name == own.model else ModelSpec(name, max_tokens=own.max_tokens)
    check_model(model, "--model")
    label = re.sub(r"[^\w.]+", "-", model.model_id)
    return replace(monitor, name=f"{monitor.name}-{label}", model=model)


def _drawn(monitor: Monitor, draw: int) -> Monitor:
    """The first draw keeps the plain name, so that asking for more draws later reuses it."""
    return replace(monitor, name=f"{monitor.name}.{draw + 1}", draw=draw) if draw else monitor


def _ensembles(monitors: Sequence[Monitor], rules: list[str], name: str | None) -> dict[str, str]:
    for rule in rules:
        if rule not in RULES:
            raise InputError(
                f'"{rule}" is not a rule', where="--ensemble", fix=choose_from(rule, RULES)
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
