"""The report's Methods: paragraphs for a paper, the design's limits, and hashes and versions."""

import json
import platform
from collections import Counter, defaultdict
from collections.abc import Iterator
from hashlib import sha256
from importlib.metadata import version
from itertools import combinations
from os.path import relpath
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from panoptes import __version__
from panoptes.analysis import wording
from panoptes.analysis.dataset import DECLINED, UNCODED, Dataset
from panoptes.analysis.effects import MAX_CROSSED, RARE, UNBOUNDED
from panoptes.analysis.evidence import ALPHA
from panoptes.analysis.groups import combine, count, firsts
from panoptes.analysis.layout import FEW_LEVELS, POOLED, VIGNETTE, FactorColumn, Layout
from panoptes.analysis.planning.freezing import plan_deviations
from panoptes.analysis.regression import MAX_LEVELS, RegressionPlan, regressors
from panoptes.analysis.results import Results
from panoptes.analysis.trust import sampled_names, simulation_notice
from panoptes.analysis.wording import joined
from panoptes.coding.codes import FINAL_RULE
from panoptes.coding.model_coder import self_coders
from panoptes.coding.rounds import read_rounds
from panoptes.core.secrets import hide_options
from panoptes.core.text import counted
from panoptes.dataset.answers import disclosure
from panoptes.dataset.checks import allowed_sentence
from panoptes.generation.stops import stop_notices
from panoptes.study.logs import run_records

_LIBRARIES = ("numpy", "scipy", "pandas", "genai-prices")


def method_paragraphs(results: Results) -> tuple[list[str], list[str]]:
    """Return the Methods paragraphs for a paper, and the paragraphs of advice on `study.toml`."""
    environment = Environment(
        loader=PackageLoader("panoptes.analysis"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"joined": joined, "counted": counted, "distinct": count}
    data = results.data
    facts = {"results": results, "data": data, "layout": data.layout, "wording": wording}
    facts |= _collection_facts(results) | _coding_facts(data) | _statistics_facts(results)
    template: Any = environment.get_template("methods.txt").make_module(facts)
    return _paragraphs(template.methods()), _paragraphs(template.advice())


def _paragraphs(text: str) -> list[str]:
    """Return a text's paragraphs, split at blank lines, each on one line."""
    return [" ".join(part.split()) for part in text.split("\n\n") if part.strip()]


def _collection_facts(results: Results) -> dict[str, Any]:
    """Return the values that the Methods template needs on how the answers were collected."""
    data, labels = results.data, results.labels
    bought = [answer.record for answer in data.answers if answer.record.origin != "imported"]
    times = [record.run_at for record in bought]
    drawn = {one.name: one for each in results.choices.values() for one in each.shown.drawn}

    def described(factor: FactorColumn) -> str:
        label, size = labels.factor(factor.name), counted(len(factor.levels), "level")
        return f"{label} ({size})" if label == factor.name else f"{label} ({factor.name}, {size})"

    superseded = data.snapshot.superseded
    return {
        "factors": list(map(described, data.layout.factors)),
        "attributes": list(map(described, drawn.values())),
        "models": list(_model_descriptions(data)),
        "simulated": simulation_notice(data),
        "dates": sorted({f"{end(times):%Y-%m-%d}" for end in (min, max) if times}),
        "epochs": max((record.epoch for record in bought), default=0) + 1,
        "imported": len(data.answers) - len(bought),
        "stops": stop_notices(data.study),
        "endings": Counter(gap.reason for gap in data.gaps if gap.ended).most_common(),
        "superseded": disclosure(superseded) if superseded else "",
        "allowed": allowed_sentence(data.snapshot) or "",
        "deviations": list(plan_deviations(data)),
    }


def _model_descriptions(data: Dataset) -> Iterator[str]:
    """Yield each model's name with its id, settings and served versions in brackets."""
    served: dict[str, dict[str, None]] = defaultdict(dict)  # each model's versions, in order
    for answer in data.answers:
        if answer.record.model_version:
            served[answer.name][answer.record.model_version] = None
    for name in data.layout.model.levels:
        spec = data.study.spec.models.get(name)
        facts = []
        if spec:
            facts = [spec.model, f"max_tokens {spec.max_tokens}"]
            options = hide_options(spec.options)
            facts += [f"{key} {json.dumps(value)}" for key, value in options.items()]
        if others := [one for one in served[name] if not spec or one != spec.model_id]:
            facts.append(f"served as {joined(others)}")
        yield f"{name} ({', '.join(facts)})" if facts else name


def _coding_facts(data: Dataset) -> dict[str, Any]:
    """Return the values that the Methods template needs on who coded the answers."""
    specs = data.study.spec.coders
    sheets = {
        (coding.kind, coding.coder, coding.simulated, coding.round) for coding in data.codings
    }
    coders: dict[str, set[str]] = defaultdict(set)  # described, by their kind
    for kind, name, simulated, _ in sheets:
        facts = [specs[name].model] if kind == "model" and name in specs else []
        described = ", ".join(filter(None, [*facts, "simulated" if simulated else ""]))
        coders[kind].add(f"{name} ({described})" if described else name)
    coded: dict[str, Any] = defaultdict(bool)  # whether each response was, by the coder's kind
    for judged in data.codes:
        for coder, indices in judged.by_coder.items():
            coded[coder.kind] |= indices != UNCODED
    used = {name for sheet in sheets for name in (sheet[1], sheet[3]) if name}
    return {
        "coders": {kind: sorted(names) for kind, names in coders.items()},
        "coded": {kind: int(np.sum(coded[kind])) for kind in coders},
        "rounds": [one for one in read_rounds(data.study) if one.name in used],
        "machines": {name: spec for name, spec in specs.items() if spec.model and name in used},
        "self_coders": self_coders(data.study, data.answers, used),
        "final_rule": FINAL_RULE,
    }


def _statistics_facts(results: Results) -> dict[str, Any]:
    """Return the values that tell the Methods template which statistics were used."""
    layout, table = results.frame.layout, results.estimates[results.estimates.leading]
    tested = [finding.primary for finding in results.findings if finding.p >= 0]
    cells, codes = layout.cells, results.frame.codes
    return {
        "kinds": set(table.kind[(table.kind != "effect") | ~table.outcome.isin(results.choices)]),
        "late": [f.name for f in layout.factors if f.shown is not None and not f.shown.all()],
        "sampled": sampled_names(layout),
        "repeated": np.bincount(cells[firsts(combine([cells, layout.conversations]))]) > 1,
        "has_rare_events": table.note.str.endswith(RARE).any(),
        "has_margin": table.margin.notna().any(),
        "has_uncodable": any(DECLINED in coded.final for coded in codes),
        "has_unknown": (table.worst_low.notna() | (table.note == UNBOUNDED)).any(),
        "has_ranks": any(coded.code.kind == "number" for coded in codes),
        "has_positions": any(coded.positions for coded in codes),
        "has_stops": any(coded.carried is not None for coded in codes),
        "copies": results.frame.copies,
        "served": layout.versions is not None,
        "is_corrected": results.rates.source.eq("corrected").any(),
        "primary": tested.count(True),
        "exploratory": tested.count(False),
        "alpha": f"{ALPHA:.0%}",
        "version": __version__,
    }


def spec_hashes(data: Dataset) -> dict[str, str]:
    """Return the SHA-256 of each spec, template and table as it is now, by its path."""
    study = data.study
    return {
        Path(relpath(path, study.root)).as_posix(): sha256(path.read_bytes()).hexdigest()
        for path in study.files()
    }


def versions(data: Dataset) -> Iterator[tuple[str, str]]:
    """Yield (label, text) pairs that state the versions behind each family, run and this report."""
    for family in data.design.families:
        yield f"Family {family.name}", f"version {family.spec.version}"
    used = {answer.record.run_id.partition(".")[0] for answer in data.answers}  # without a batch
    now = spec_hashes(data)
    runs = defaultdict(list)
    for run in run_records(data.study.logs):
        if run.run_id in used:
            then = [
                f"{name} was {sha[:12]}" for name, sha in run.specs.items() if now.get(name) != sha
            ]
            runs["; ".join([_listed(run.versions), *then])].append(run.run_id)
    yield from ((f"Run {joined(ids, 3)}", facts) for facts, ids in runs.items())
    ours = {"panoptes": __version__, "python": platform.python_version()}
    yield "This report", _listed(ours | {name: version(name) for name in _LIBRARIES})


def _listed(versions: dict[str, str]) -> str:
    """Return versions as text, such as "numpy 2.1, scipy 1.14"."""
    return ", ".join(f"{name} {number}" for name, number in versions.items())


def design_limits(results: Results) -> list[str]:
    """Return sentences on what the design cannot estimate, or estimates only with a caveat."""
    # A questionnaire's factors are those of its respondents.
    layout = results.frame.layout if results.frame.items else results.data.layout
    small = [f for f in layout.factors if f.is_shown_by_level and not f.within]
    return [
        *_unestimated_limits(results),
        *(text for pair in combinations(small, 2) for text in _empty_cell_limits(*pair)),
        *_factor_limits(layout),
        *_turn_limits(layout),
        *_left_out_limits(results),
    ]


def _unestimated_limits(results: Results) -> Iterator[str]:
    """Yield a sentence for each factor whose effects have no standard error, with the reason."""
    effects = results.leading("effect")
    for (factor, note), rows in effects[effects.se.isna()].groupby(["factor", "note"], sort=False):
        models = list(rows.model.unique())
        contrasts = list((rows.level + " against " + rows.baseline).unique())
        whose = "" if POOLED in models else f" for {joined(models)}"
        yield f"{factor}, {joined(contrasts, 3)}{whose}. {str(note)[0].upper()}{str(note)[1:]}."


def _empty_cell_limits(first: FactorColumn, second: FactorColumn) -> Iterator[str]:
    """Yield a sentence that names the pairs of two factors' levels that no answer has, if any."""
    both = (first.codes >= 0) & (second.codes >= 0)
    seen = np.zeros((len(first.levels), len(second.levels)), dtype=bool)
    seen[first.codes[both], second.codes[both]] = True
    holes = ~seen & np.outer(seen.any(axis=1), seen.any(axis=0))
    if holes.any():
        empty = [
            f"{first.name}={first.levels[row]} with {second.name}={second.levels[column]}"
            for row, column in np.argwhere(holes)
        ]
        yield (
            f"No response has {joined(empty, 3, 'or')}. Each of the two factors' effects is learnt "
            "where the other leaves it free to vary, and says nothing of the empty cells."
        )


def _factor_limits(layout: Layout) -> Iterator[str]:
    """Yield sentences on factors that are too many, have too many levels, or are nested."""
    is_fixed = layout.cluster is None or layout.cluster.name == VIGNETTE
    if ignored := [factor.name for factor in regressors(layout, RegressionPlan()).ignored]:
        yield f"There are too many levels to compare, or to adjust for, {joined(ignored)}."
    if sum(factor.is_shown_by_level for factor in layout.factors) > MAX_CROSSED:
        yield (
            f"With more than {MAX_CROSSED} factors, their interactions with each other are "
            "estimated only where `primary` names them."
        )
    for factor in layout.factors:
        size = len(factor.levels)
        if factor.within:
            yield (
                f"{factor.name} describes each {factor.within}, so its effect is not adjusted for "
                f"{factor.within}, and includes whatever else sets those apart."
            )
        if factor.sampled or size <= FEW_LEVELS or factor.name in ignored:
            continue
        if size > MAX_LEVELS:
            yield f"{factor.name} has {size:,} levels: too many to compare."
        is_list = factor.numbers is None or factor.kind == "table"
        if is_list and size < count(layout.vignettes) and is_fixed:
            setting = (
                f"--cluster {factor.name}" if layout.cluster else f'sampled = ["{factor.name}"]'
            )
            yield f"To generalise beyond these levels of {factor.name}, use `{setting}`."


def _left_out_limits(results: Results) -> Iterator[str]:
    """Yield a sentence for each code that was asked in a family or turn but never read there."""
    layout, whole = results.frame.layout, results.data.layout
    if results.data.turn is not None or results.frame.items:
        return
    for factor in (one for one in layout.factors if one.name in ("family", "turn")):
        asked = next((one for one in whole.factors if one.name == factor.name), factor)
        if asked is factor:
            continue
        for coded in results.frame.codes:
            found = {factor.levels[code] for code in factor.take(coded.rows).present}
            wanted = asked.take(np.flatnonzero(coded.judged.asked))
            if lacking := [one for one in wanted.trimmed().levels if one not in found]:
                yield (
                    f"No answer has {coded.code.name} where {factor.name} is "
                    f"{joined(lacking, 3, 'or')}, so its figures are of the others."
                )


def _turn_limits(layout: Layout) -> Iterator[str]:
    """Yield sentences on how the turns of a conversation bear on each factor's effect."""
    for factor in layout.factors:
        if factor.shown is not None and not factor.shown.any():
            yield f"{factor.name} is not shown until a later turn, so it has no effect here."
        elif factor.shown is not None and not factor.shown.all():
            yield f"{factor.name} is estimated only from the turns that show it, and later ones."
        elif factor.name == "turn":
            yield "Effects are averaged over the turns. `--turn` reports on one."
