"""The package's zip file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from hashlib import file_digest, sha256
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes import __version__
from panoptes.analysis.choices.shown import OptionRows, Ranks
from panoptes.analysis.dataset import Dataset, load_dataset
from panoptes.analysis.effects import ONE_PLACE, OTHERS
from panoptes.analysis.frame import Coded
from panoptes.analysis.layout import POOLED, FactorColumn, Layout
from panoptes.analysis.public_copy import PublicCopy
from panoptes.analysis.regression import RegressionPlan, regressors
from panoptes.analysis.scale_scores import outcome_frame
from panoptes.analysis.scale_tables import itemised_codes
from panoptes.analysis.wording import KINDS, scale_of
from panoptes.core.errors import InputError
from panoptes.core.vignettes import OPTION, drawn_among, spelling
from panoptes.study.audit import CHECKSUMS
from panoptes.study.files import replacing
from panoptes.study.tables import write_csv

_MIN_SECRET = 12  # a shorter one, such as "test", is also an innocent word


class Exported(Struct, frozen=True, kw_only=True):
    """The package that `export` wrote: its path, its size in files and answers, its hash."""

    path: Path
    files: int
    responses: int
    sha256: str  # of the zip file
    pseudonyms: dict[str, str] = {}  # what the package calls each person who coded


def write_package(copy: PublicCopy, effects: pd.DataFrame, scratch: Path, to: Path) -> Exported:
    """Zip a study's public copy with its report, a README, a data dictionary and an R script.

    The report must already be in `scratch/report`.
    """
    data = load_dataset(copy.snapshot)
    columns = pd.read_csv(scratch / "report/tidy.csv", nrows=0).columns
    write_csv(scratch / "dictionary.csv", HEADER, map(list, dictionary_entries(data, columns)))
    texts = {
        "README.md": ("README.md", {"version": __version__}),
        "analysis.R": _r_script(data, effects),
    }
    for name, (source, values) in texts.items():
        template = (files(__package__) / "templates/export" / source).read_text(encoding="utf-8")
        (scratch / name).write_text(Template(template).safe_substitute(values), encoding="utf-8")
    if data.study.spec.analysis.reference:
        script = scratch / "analysis.R"
        script.write_text(_people_r(data) + script.read_text(encoding="utf-8"), encoding="utf-8")
    members, secrets = _files_in(scratch) | _files_in(data.study.root), copy.secrets()
    to.parent.mkdir(parents=True, exist_ok=True)
    with replacing(to) as partial, ZipFile(partial, "w", ZIP_DEFLATED) as package:
        sums = [f"{_add(package, name, path, secrets)}  {name}\n" for name, path in members.items()]
        package.writestr(CHECKSUMS, "".join(sums))
    with to.open("rb") as file:
        digest = file_digest(file, "sha256").hexdigest()
    return Exported(
        path=to,
        files=len(members) + 1,
        responses=len(data.answers),
        sha256=digest,
        pseudonyms=copy.pseudonyms,
    )


def _files_in(folder: Path) -> dict[str, Path]:
    """Return the files under `folder` by their relative paths, except the indexes of its logs."""
    named = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    return {
        name: path
        for name, path in named.items()
        if path.is_file() and not name.startswith("derived/index/")
    }


def _add(package: ZipFile, name: str, path: Path, secrets: Mapping[str, str]) -> str:
    """Copy a file into the zip and return its SHA-256, or refuse if it holds a secret."""
    digest = sha256()
    sought = {key: value.encode() for key, value in secrets.items() if len(value) >= _MIN_SECRET}
    with path.open("rb") as source, package.open(name, "w", force_zip64=True) as target:
        while block := b"".join(source.readlines(1 << 20)):
            for key in (key for key, value in sought.items() if value in block):
                fix = "Take it out of the file, and replace that key."
                raise InputError(f"this holds the value of {key}", where=name, fix=fix)
            digest.update(block)
            target.write(block)
    return digest.hexdigest()


def _r_script(data: Dataset, effects: pd.DataFrame) -> tuple[str, dict[str, str]]:
    """Return the template and values for an R script that refits one effect, primary if any."""
    rows = effects[effects.leading & (effects.model == POOLED)].dropna(subset="estimate")
    derived = rows.outcome.str.match(r"(rank|position)\(") | (rows.baseline == OTHERS)
    rows = rows[~derived].sort_values("primary", ascending=False, kind="stable")
    frame = outcome_frame(data)
    by_item = {coded.code.name for coded in itemised_codes(data, frame)}
    in_tidy = rows.code.isin([judged.code.name for judged in data.codes])
    rows = rows[in_tidy | rows.outcome.isin(by_item)]
    names = ("outcome", "code", "factor", "level", "baseline")
    chosen = {name: rows[name].iloc[0] if len(rows) else "" for name in names}
    coded = next((one for one in frame.codes if one.code.name == chosen["code"]), None)
    if coded and coded.options and chosen["outcome"] == chosen["code"]:
        shown = OptionRows(frame.layout.take(coded.rows), coded.options)
        return "choices.R", _literals(chosen | _choice_settings(shown, coded, rows.iloc[0]))
    factors, turns = list[str](), list[int]()
    layout = frame.layout if frame.items else data.layout
    if len(rows):
        factor = layout.factor(chosen["factor"])
        factors = _adjusted_for(layout, factor)
        turns = sorted(
            set(layout.turns[slice(None) if factor.shown is None else factor.shown].tolist())
        )
    stopped = "carried" if coded and coded.carried is not None else ""
    settings = {"factors": ["model", *factors], "turns": turns, "stopped": stopped}
    if coded and coded.code.name in by_item:
        equal = (
            "answers" if layout.cluster else "respondents" if layout.weighs_answers else "vignettes"
        )
        ends = sum(coded.judged.scale.bounds) if coded.code.reverse else 0
        return "scales.R", _literals(chosen | settings | {"ends": ends, "equal": equal})
    weighing = {
        "equal": _weighed_by(layout),
        "clustered": layout.cluster.name if layout.cluster and not layout.unit_problem else "",
    }
    return "analysis.R", _literals(chosen | settings | weighing)


def _weighed_by(layout: Layout) -> str:
    """Return the unit that the R script weights equally: "answers" or "vignettes".

    The study's own weights, if it has any, apply to that unit.
    """
    return "answers" if layout.cluster or layout.weighs_answers else "vignettes"


def _people_r(data: Dataset) -> str:
    """Return the R code that recomputes each model's gap from people's published figures."""
    template = (files(__package__) / "templates/export/people.R").read_text(encoding="utf-8")
    choices = [judged.code.name for judged in data.codes if judged.code.order]
    settings = {"equal": _weighed_by(data.layout), "choices": choices}
    return Template(template).safe_substitute(_literals(settings))


def _choice_settings(
    shown: OptionRows, coded: Coded, effect: "pd.Series[Any]"
) -> dict[str, object]:
    """Return what the package's script needs to refit one effect on a choice."""
    position, names = shown.position, {factor.name for factor in shown.own} | shown.blocks()
    is_sorted = effect.note == ONE_PLACE and not shown.is_randomised
    if is_sorted or shown.is_position_idle(Ranks(coded, shown).final.chosen):
        names = {position.name} if effect.factor == position.name else names - {position.name}
    layout = replace(
        shown.layout, factors=tuple(f for f in shown.layout.factors if f.name in names)
    )
    return {
        "order": shown.options.order,
        "labels": list(shown.options.labels),
        "attributes": [factor.name for factor in shown.drawn] or [OPTION],
        "position": position.name,
        "positions": list(position.levels),
        "factors": _adjusted_for(layout, layout.factor(effect.factor)),
    }


def _adjusted_for(layout: Layout, factor: FactorColumn) -> list[str]:
    """Return the factors in the regression that estimates the effect of `factor`."""
    plan = regressors(layout, RegressionPlan(factor.within))
    return [one.name for one in (*plan.compared, *plan.expanded, plan.absorbed) if one]


def _literals(settings: Mapping[str, object]) -> dict[str, str]:
    """Return each setting as R spells it: a list as a vector, and anything else as JSON does."""
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in settings.items()}
    return {n: f"c({t[1:-1]})" if isinstance(settings[n], list) else t for n, t in texts.items()}


HEADER = ["column", "meaning", "values"]

_FIXED = {
    "response_id": "The answer's id in logs/responses.jsonl",
    "model": "The model's name in study.toml",
    "family": "The set of scenarios",
    "vignette_id": "One combination of the factors' levels",
    "epoch": "Which repetition of the vignette, from 0",
    "turn": "The turn of the conversation, from 0",
    "speaker": "The seat that the model played",
    "follow_up": "Which template asked: 0 for the family's own",
    "round": "How often that template had been asked, from 1",
    "tool_calls": "The tools that the model called in this turn, with their arguments",
    "images": "The SHA-256s of the images shown, which name their files in logs/images",
    "analysis_weight": "How much the answer's persona or respondent counts",
    "human_probability": "The chance that people coded this answer",
    "stop_reason": "Why the answer ended",
    "origin": "Whether it was bought live or in a batch, imported, or simulated",
    "model_id": "The provider and its name for the model",
    "model_version": "The version that the provider says it served",
    "input_tokens": "All tokens of input, the cached ones too",
    "output_tokens": "All tokens of output, the reasoning too",
    "cache_read_tokens": "Tokens of input that were read from a cache",
    "cache_write_tokens": "Tokens of input that were written to a cache",
    "reasoning_tokens": "Tokens of reasoning",
    "cost_usd": "What the answer cost, in US dollars; empty if that is unknown",
    "latency_s": "How long the call took, in seconds",
    "run_at": "When it was answered",
    "prompt_sha256": "The SHA-256 of the prompt",
    "response": "The answer's text",
}


def dictionary_entries(data: Dataset, columns: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each column of `tidy.csv` with its meaning and its values, for the dictionary."""
    known = {name: (meaning, "") for name, meaning in _FIXED.items()}
    levels = {name: tuple(map(spelling, f.levels)) for name, f in data.design.factors.items()}
    imported = (name for answer in data.answers for name in answer.record.params)
    levels = dict.fromkeys(imported, ()) | levels | {f.name: f.levels for f in data.layout.factors}
    for name, own in levels.items():
        shown = "; ".join(own) if len(own) <= 100 else "See levels.csv"
        known.setdefault(name, ("A factor. Its first level is the baseline", shown))
        known[f"factor.{name}"] = known[name]
    for name, parts in drawn_among(levels, data.design.drawn_names).items():
        known[name] = f"The {parts.factor} of the option that was shown as {parts.label}", ""
    for code in (judged.code for judged in data.codes):
        meanings = dict(zip(code.values, code.definitions, strict=False))
        values = "; ".join(
            f"{v}: {meanings[v]}" if meanings.get(v) else str(v) for v in code.values
        )
        entry = f"The final code for: {code.question} {KINDS[code.kind]}", values or scale_of(code)
        known[f"code.{code.name}" if code.name in known else code.name] = entry
    for column in columns:
        yield column, *(known.get(column) or (_derived(column, levels), ""))


def _derived(column: str, factors: Iterable[str]) -> str:
    """Return the data dictionary's description of a derived column, such as `state.NAME`."""
    match column.split("."):
        case ["state", name]:
            return f"The conversation's {name}, after this turn"
        case ["player", name]:
            return f"What {name} said in this turn"
        case [code, "source"]:
            return f"Who decided {code}: an adjudicator, a person, a rule or a model"
        case [*code, "uncodable"]:
            return f"Whether {'.'.join(code)} could not be coded"
        case [order, label] if order in factors:
            return f"The option that {order} showed as {label}"
        case [name, kind, *coder] if coder and "=" not in name:
            return f"The {name} that the {kind} {'.'.join(coder)} gave"
    code, _, value = column.partition("=")
    return f"1 if the final {code} includes {value}, and else 0" if value else "Of a reacting turn"
