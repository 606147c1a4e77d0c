"""The rule by which `run --precision` stops: on an interval's width, and never on its sign."""

from collections.abc import Sequence
from math import ceil, inf, sqrt

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy.special import chdtri, stdtrit

from panoptes.analysis.correction import rank_outcome
from panoptes.analysis.dataset import Dataset, require_primaries
from panoptes.analysis.effects import UNBOUNDED
from panoptes.analysis.evidence import declared
from panoptes.analysis.frame import fixed_models, is_exact
from panoptes.analysis.intervals import critical
from panoptes.analysis.layout import RESPONSE, Layout, clustered
from panoptes.analysis.planning.power import KEYS
from panoptes.analysis.results import Estimation, estimation
from panoptes.analysis.scale_scores import outcome_frame
from panoptes.core.errors import InputError
from panoptes.core.sources import Refusal
from panoptes.core.specs import Primary
from panoptes.core.text import counted
from panoptes.generation.design import Design
from panoptes.study.toml import place

MIN_EPOCHS = 2
# The next check is a little past the epochs that seem to be needed. Creeping up on the target
# would stop where the variance happens to look small, and the interval would cover too seldom.
_MARGIN = 1.1
_MAX_GROWTH = 4
_EPOCHS_FOR_AN_INTERVAL = 8  # a model that has none by then is not given more


class Width(Struct, frozen=True):
    """The half-width of one model's widest primary interval, and the least that it could be."""

    half: float = inf
    floor: float = 0.0  # what `half` approaches with more epochs
    unread: float = 0.0  # the part of `half` that allows for answers with no code
    copies: bool = False  # whether the model's epochs all repeat its first

    def next_look(self, epochs: int, precision: float) -> int:
        """Return the total number of epochs at which to check the model's intervals again."""
        room = precision - self.unread  # more epochs narrow the error, and not the bounds
        needed = epochs * ((self.half - self.unread) / room) ** 2 if room > 0 else inf
        return ceil(min(_MARGIN * needed, _MAX_GROWTH * epochs))

    def shortfall(self, model: str, epochs: int, most: int, precision: float) -> Refusal | None:
        """Return a `Refusal` if the model cannot reach `precision`, or None if more epochs may."""
        uncoded = "`panoptes code status` shows what was not read. Mend the rule or the coder."
        if self.copies:
            cause = f"every epoch of {model} repeats the first, so more cannot narrow its intervals"
            return Refusal("out_of_reach", cause, "Add items, or raise its temperature.")
        if self.floor > precision:
            cause = (
                f"items differ so much that no number of epochs gets {model} below {self.floor:.3g}"
            )
            fix = "Add items, or ask for less. `panoptes power` says how many it takes."
            return Refusal("out_of_reach", cause, fix)
        if self.unread > max(precision, self.half / 2):
            cause = f"answers with no code keep the intervals of {model} above {self.unread:.3g}"
            return Refusal("out_of_reach", cause, uncoded)
        if self.half == inf and epochs >= min(_EPOCHS_FOR_AN_INTERVAL, most):
            cause = (
                f"the primary effects of {model} have no interval after {counted(epochs, 'epoch')}"
            )
            return Refusal("no_interval", cause, uncoded if epochs < most else "Raise `epochs`.")
        if epochs == most:
            cause = f"its epochs have run out, and its primary effects reach {self.half:.3g}"
            return Refusal("imprecise", cause, "Raise `epochs`, and run again.")
        return None


def coders_needed(design: Design, precision: float) -> list[str]:
    """Return the model coders to run before each check of the intervals.

    Raises `InputError` if `--precision` cannot be used with this study.
    """
    study, spec = design.study, design.study.spec
    where, primaries = place(study.path, "analysis", "primary"), spec.analysis.primary_effects
    if not precision > 0:
        raise InputError(f"precision is {precision}", fix="Make it more than 0.")
    if not primaries:
        fix = 'Declare one: primary = [{ outcome = "CODE=VALUE", effect = "FACTOR" }].'
        raise InputError("--precision needs a primary effect to watch", where=where, fix=fix)
    if any("model" in primary.factors for primary in primaries):
        cause = "each model stops by itself, so a contrast between models cannot be the target"
        raise InputError(cause, where=where, fix="Fix the epochs, with `panoptes power`.")
    if any("=" in primary.outcome for primary in primaries):
        _check_rate(design, precision)
    codes = {primary.code for primary in primaries}
    if fixed_models(spec) >= spec.models.keys() or all(is_exact(spec, code) for code in codes):
        cause = "every epoch would repeat the first, so more of them cannot narrow an interval"
        raise InputError(cause, where=where, fix="Run one epoch, and add items for more precision.")
    unruled = codes.difference(*(coder.rules for coder in spec.coders.values()))
    coders = [name for name, coder in spec.coders.items() if coder.model and unruled]
    fix = "Add a rule or a model coder under [coders.NAME]."
    if any(model.provider != "sim" for model in spec.models.values()):
        # Made-up codes must not decide how many real answers are bought.
        coders = [name for name in coders if spec.coders[name].provider != "sim"]
        fix = "Add a rule, or a model coder that is not simulated, under [coders.NAME]."
    if unruled and not coders:
        raise InputError(f"no coder reads {min(unruled)} as the run goes", where=where, fix=fix)
    return coders


def _check_rate(design: Design, precision: float) -> None:
    """Raise `InputError` if a rate cannot reach `precision`, whatever the answers."""
    if precision >= 1:
        fix = f"For {precision:g} percentage points, write {precision / 100:g}."
        raise InputError("the precision of a rate is a share, under 1", fix=fix)
    # If every answer agreed, the one success and one failure that are added would remain.
    epochs = design.study.spec.epochs
    if 1.96 * sqrt(2) / (len(design) * epochs / 2 + 2) > precision:
        cause = f"{epochs:,} epochs cannot reach a precision of {precision:g}, whatever the answers"
        raise InputError(cause, where=place(design.study.path, "epochs"), fix="Raise them.")


def widths(data: Dataset) -> dict[str, Width]:
    """Return, by model, the `Width` of its widest primary interval, as a report would give it."""
    require_primaries(data.snapshot, data.layout)
    primaries = data.study.spec.analysis.primary_effects
    frame = outcome_frame(data).limited_to(primaries)
    found = estimation(frame, primaries)
    table, layout = _with_errors_between_answers(found, primaries), found.layout
    return {
        name: replace(width_of(table, layout, primaries, name), copies=name in frame.fixed)
        for name in layout.model.levels
    }


def width_of(
    table: pd.DataFrame, layout: Layout, primaries: Sequence[Primary], model: str
) -> Width:
    """Return the `Width` of one model's widest primary interval, from a table of estimates."""
    own = table[table.leading & (table.model == model) & (table.kind != "test")]
    own = own[own.outcome != own.code.map(rank_outcome)]
    found = [own[declared(own, layout, primary)] for primary in primaries]
    rows = pd.concat(found)
    # Not from an interval's ends, which are cut off at those of the scale.
    bounds = (rows.worst_high - rows.worst_low).fillna(0) / 2
    halves = critical(rows.df.to_numpy()) * rows.se + bounds
    # A mean that has no bounds is judged by its ranks, which are as sure as the readable answers.
    halves = halves.mask(rows.note == UNBOUNDED, (rows.readable_high - rows.readable_low) / 2)
    if any(each.empty for each in found) or halves.isna().any():
        return Width()
    return Width(halves.max(), _least_half_width(rows), bounds.max())


def _least_half_width(found: pd.DataFrame) -> float:
    """Return the half-width below which no number of epochs would get all these estimates.

    It is the part of their error that lies between items, at the low end of 95% confidence.
    """
    spread = found.se**2 * found.df / chdtri(found.df, 0.05) - found.other_se**2
    spread = spread.clip(lower=0).where(found.scope == "population").fillna(0)
    return float((stdtrit(found.df, 0.975) * np.sqrt(spread)).max())


def _with_errors_between_answers(found: Estimation, primaries: Sequence[Primary]) -> pd.DataFrame:
    """Return the estimates, with each choice effect's between-answer error in `other_se`.

    That is the part of its standard error that more epochs narrow. A report does not need it.
    """
    table, frame = found.estimates, found.frame
    if not found.choices:
        return table
    keys = ["source", "model", "outcome", *KEYS]
    others = estimation(replace(frame, layout=clustered(frame.layout, RESPONSE)), primaries)
    errors = others.estimates.drop_duplicates(keys).set_index(keys).se.rename("between")
    between = table.join(errors, on=keys).between
    return table.assign(other_se=table.other_se.mask(table.outcome.isin(found.choices), between))
