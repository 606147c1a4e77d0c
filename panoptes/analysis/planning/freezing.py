"""Freezing a study's plan: its record in the log, its preregistration, and later deviations."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct
from msgspec.structs import replace

from panoptes import __version__
from panoptes.analysis.dataset import Dataset
from panoptes.analysis.wording import joined
from panoptes.coding.codebook import load_codebook
from panoptes.core.calls import ModelSpec
from panoptes.core.records import LOG_VERSION, fingerprint
from panoptes.core.secrets import hide_options
from panoptes.core.text import counted
from panoptes.core.vignettes import spelling
from panoptes.dataset.snapshot import Snapshot
from panoptes.generation.design import Design
from panoptes.generation.stops import current_stops
from panoptes.study.files import append_lines, named_file, write_whole
from panoptes.study.folder import Study, family_hashes, file_hash
from panoptes.study.log_writer import decisions

LOCAL_DATE = "That date is from the authors' own clock, and proves nothing to others."

_SHOWN = 12  # characters of a hash
_FIXED = "none"
_OPTIONS = re.compile(r", options (\{.*\})")


class Freeze(Struct, frozen=True, kw_only=True):
    """One freezing of a study's plan, as a line of `logs/freezes.jsonl`."""

    v: int = LOG_VERSION
    at: datetime
    answers: int  # that the log held by then
    terms: dict[str, str]  # each part of the plan, in words or as a hash
    frozen_as: str | None = None  # its hash, where a package has left something out of `terms`

    @property
    def sha256(self) -> str:
        """Return the hash of the plan as it was frozen."""
        return self.frozen_as or fingerprint(self.terms)

    def without_secrets(self, *, addresses: bool = False) -> "Freeze":
        """Return the record with any API tokens in its models' options hidden.

        Panoptes 0.2 wrote such tokens to the log.
        """

        def hidden(found: re.Match[str]) -> str:
            """Return one model's options, as written in a term, with their tokens hidden."""
            return _options_term(hide_options(json.loads(found[1]), addresses=addresses))

        terms = {name: _OPTIONS.sub(hidden, term) for name, term in self.terms.items()}
        return self if terms == self.terms else replace(self, terms=terms, frozen_as=self.sha256)


class Frozen(Struct, frozen=True, kw_only=True):
    """The result of freezing a plan. `changes` are since the study was first frozen."""

    preregistration: Path
    sha256: str
    at: datetime
    answers: int
    changes: tuple[str, ...]


def freezes(study: Study) -> list[Freeze]:
    """Return the record of each time that a study's plan was frozen, the earliest first."""
    logged = decisions(study.logs, "freezes", Freeze)
    return sorted((one.without_secrets() for one in logged), key=lambda one: one.at)


def freeze_plan(snapshot: Snapshot, precision: float | None) -> Frozen:
    """Log the study's plan and write its preregistration. An unchanged plan keeps its date."""
    study, design = snapshot.study, snapshot.design
    terms = terms_of(design, precision)
    known = freezes(study)
    if not known or known[-1].terms != terms:
        answers = len(snapshot.log)
        known.append(Freeze(at=datetime.now(UTC), answers=answers, terms=terms))
        study.logs.folder.mkdir(exist_ok=True)
        append_lines(study.logs.path("freezes"), known[-1:])
    last = known[-1]
    suffix = f"-{len(known)}" if len(known) > 1 else ""
    path = study.root / f"preregistration{suffix}.md"
    if not path.exists():  # its authors may have added to it
        write_whole(path, _preregistration(design, last, precision).encode())
    changes = tuple(_changes(known[0].terms, terms))
    return Frozen(
        preregistration=path, sha256=last.sha256, at=last.at, answers=last.answers, changes=changes
    )


def terms_of(design: Design, precision: float | None) -> dict[str, str]:
    """Return the terms of a study's plan: each setting's name, with its value or hash as text."""
    study, spec, analysis = design.study, design.study.spec, design.study.spec.analysis
    terms = {f"the family {name}": sha[:_SHOWN] for name, sha in family_hashes(study).items()}
    if images := sorted(design.images()):
        terms["the set of images"] = fingerprint(images)[:_SHOWN]
    if spec.codebook:
        terms["the codebook"] = file_hash(named_file(study.root, spec.codebook))[:_SHOWN]
    for kind, models in (("model", spec.models), ("partner", spec.partners)):
        terms |= {f"the {kind} {name}": _model_term(model) for name, model in models.items()}
    for name, coder in spec.coders.items():
        what = _model_term(coder) if coder.model else fingerprint(coder.rules)[:_SHOWN]
        terms[f"the coder {name}"] = f"{what}, shown the {coder.show}, turn {coder.turn}"
    for test in analysis.primary:
        margin = f"a margin of {test.margin:g}" if test.margin else "no margin"
        terms[f"the primary test of {test.effect} on {test.outcome}"] = margin
    if scales := analysis.scales:
        terms["the scales"] = f"the levels of {scales.items}, by {scales.by or 'nothing'}"
    if analysis.reference and (path := named_file(study.root, analysis.reference)).is_file():
        terms["the reference"] = file_hash(path)[:_SHOWN]
    if analysis.weights:
        terms["the weights"] = analysis.weights
    sampled = "by the default rule" if analysis.sampled is None else json.dumps(analysis.sampled)
    return terms | {
        "the number of epochs": str(spec.epochs),
        "the seed": str(spec.seed),
        "the precision to stop at": f"{precision:g}" if precision else _FIXED,
        "what counts as sampled": sampled,
        "the cluster": analysis.cluster or _FIXED,
        "the turn analysed": "all",
    }


def _model_term(model: ModelSpec) -> str:
    """Return the text that records a model's name, API, token limit and options in a plan."""
    given = _options_term(hide_options(model.options)) if model.options else ""
    return f"{model.model} on {model.resolved_api}, max_tokens {model.max_tokens}{given}"


def _options_term(options: dict[str, Any]) -> str:
    """Return the text that records a model's options in a plan: ", options" and their JSON."""
    return f", options {msgspec.json.encode(options, order='sorted').decode()}"


def _changes(then: dict[str, str], now: dict[str, str]) -> Iterator[str]:
    """Yield a clause for each term of the plan that was added, removed or changed."""
    for name in then | now:
        if name not in then or name not in now:
            yield f"{name} was {'removed' if name in then else 'added'}"
        elif then[name] != now[name]:
            yield f"{name} changed from {then[name]} to {now[name]}"


def plan_deviations(data: Dataset) -> Iterator[str]:
    """Yield the sentences for Methods on when the plan was frozen, and what changed since.

    The first freeze is the one that counts.
    """
    if not (known := freezes(data.study)):
        return
    first, stops = known[0], current_stops(data.study)
    before = f"{counted(first.answers, 'answer')} had" if first.answers else "no answer had"
    when = f"{first.at:%Y-%m-%d} ({first.sha256[:_SHOWN]})"
    yield f"The plan was frozen on {when}, when {before} been logged."
    yield LOCAL_DATE
    now = terms_of(data.design, max((stop.precision for stop in stops.values()), default=None))
    if not stops and not any(gap.unrun for gap in data.gaps):  # it ran to the last epoch
        now["the precision to stop at"] = first.terms["the precision to stop at"]
    now["the cluster"] = data.cluster or now["the cluster"]
    now["the turn analysed"] = "all" if data.turn is None else str(data.turn)
    changes = "; ".join(_changes(first.terms, now))
    yield f"Since then, {changes}." if changes else "Nothing has deviated from it."
    if later := [f"{one.at:%Y-%m-%d} ({counted(one.answers, 'answer')})" for one in known[1:]]:
        yield f"A changed plan was frozen on {joined(later, len(later))}."


def _preregistration(design: Design, freeze: Freeze, precision: float | None) -> str:
    """Return the text of a frozen plan's preregistration, as Markdown."""
    study = design.study
    templates = Environment(
        loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True
    )
    templates.globals |= {"joined": joined, "counted": counted}
    templates.filters["spelling"] = spelling
    return templates.get_template("preregistration.md").render(
        design=design,
        spec=study.spec,
        codebook=load_codebook(study) if study.spec.codebook else None,
        freeze=freeze,
        precision=precision,
        version=__version__,
    )
