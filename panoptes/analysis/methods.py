"""The methods, as paragraphs for a paper, and the hashes and versions behind them."""

import json
import platform
from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from importlib.metadata import version
from os.path import relpath
from pathlib import Path

from panoptes import __version__
from panoptes.analysis.dataset import Dataset
from panoptes.analysis.missing import served_versions
from panoptes.analysis.results import DISCOVERY_RATE, Results
from panoptes.analysis.wording import joined
from panoptes.coding.codings import FINAL_RULE
from panoptes.coding.rounds.store import read_rounds
from panoptes.core.spelling import counted
from panoptes.study.logs.runs import run_records

_LIBRARIES = ("numpy", "scipy", "pandas", "statsmodels", "scikit-learn", "genai-prices")
_BY = {"human": "on people's codes", "model": "on automatic codes", "corrected": "corrected"}
_VERBS = {
    "person": "coded by",
    "adjudicator": "adjudicated by",
    "model": "model-labelled by",
    "rule": "read by the rules of",
}


def methods(results: Results) -> list[str]:
    parts = _collection(results.data), _coding(results.data), _statistics(results)
    return [paragraph for sentences in parts if (paragraph := " ".join(sentences))]


def _collection(data: Dataset) -> Iterator[str]:
    records = [answer.record for answer in data.answers]
    factors = [f"{f.name} ({len(f.levels):,} levels)" for f in data.layout.factors]
    yield (
        f"We analysed {counted(len(records), 'response')} to "
        f"{counted(int(data.vignettes.max()) + 1, 'vignette')}"
        f"{f', which varied {joined(factors, 20)}' if factors else ''}."
    )
    if data.turn is not None:
        yield f"Only turn {data.turn} of each conversation (counting from 0) was analysed."
    yield f"They came from {joined(list(_models(data)), 20)}."
    if bought := [record for record in records if record.origin != "imported"]:
        first, last = (f"{end(r.run_at for r in bought):%Y-%m-%d}" for end in (min, max))
        epochs = counted(max(record.epoch for record in bought) + 1, "time")
        dates = f"on {first}" if first == last else f"between {first} and {last}"
        yield f"Each vignette was put to each model up to {epochs}, {dates} (UTC)."
    if imported := len(records) - len(bought):
        yield f"{counted(imported, 'response')} had been collected elsewhere."


def _models(data: Dataset) -> Iterator[str]:
    served = served_versions(data.answers)
    for name in data.layout.model.levels:
        spec = data.study.spec.models.get(name)
        facts = [spec.model, f"max_tokens {spec.max_tokens}"] if spec else []
        if spec:
            facts += [f"{key} {json.dumps(value)}" for key, value in spec.options.items()]
        if others := [one for one in served.get(name, ()) if not spec or one != spec.model_id]:
            facts.append(f"served as {joined(others)}")
        yield f"{name} ({', '.join(facts)})" if facts else name


def _coding(data: Dataset) -> Iterator[str]:
    if not data.codebook or not data.codings:
        return
    names: dict[str, dict[str, None]] = defaultdict(dict)
    responses: dict[str, set[str]] = defaultdict(set)
    for coding in data.codings:
        spec = data.study.spec.coders.get(coding.coder) if coding.kind == "model" else None
        facts = [*([spec.model] if spec else []), *(["simulated"] if coding.simulated else [])]
        names[coding.kind][f"{coding.coder} ({', '.join(facts)})" if facts else coding.coder] = None
        responses[coding.kind].add(coding.response_id)
    yield f"Responses were coded against codebook {data.codebook.version}."
    for kind, verb in _VERBS.items():
        if size := len(responses.get(kind, ())):
            were = f"{counted(size, 'response')} {'was' if size == 1 else 'were'}"
            yield f"{were} {verb} {joined(sorted(names[kind]))}."
    yield from _blinding(data)
    yield FINAL_RULE


def _blinding(data: Dataset) -> Iterator[str]:
    used = {coding.round for coding in data.codings}
    rounds = [one for one in read_rounds(data.study) if one.name in used]
    if any(one.sample for one in rounds):
        yield "People coded a seeded random sample, stratified by model."
    specs, coders = data.study.spec.coders, {coding.coder for coding in data.codings}
    machines = {name: spec for name, spec in specs.items() if spec.model and name in coders}
    if rounds or machines:
        yield "Coders were not told the model, and names of models and vendors were masked."
        saw = [one.name for one in rounds if one.show == "prompt"]
        saw += [name for name, spec in machines.items() if spec.show == "prompt"]
        if saw:
            yield f"The prompt, and so the condition, was shown to coders for {joined(saw)}."
        else:
            yield "They saw each response without its prompt."


def _statistics(results: Results) -> Iterator[str]:
    data = results.data
    if len(results.effects):
        clusters = counted(int(data.layout.clusters.max()) + 1, "cluster")
        yield (
            "Effects are coefficients of linear regressions on all the factors, for each model and "
            f"pooled with a term for the model. Errors are clustered by {data.cluster} "
            f"({clusters}), with the CR2 correction and Satterthwaite's degrees of freedom, "
            "and are widened where a level has about three events or fewer."
        )
        yield comparisons_made(results)
    if len(results.rates):
        yield "Rates have Wilson intervals at the effective sample size. All intervals are 95%."
    if any("corrected" in found for found in results.sources.values()):
        yield (
            "Corrected estimates replace the automatic code m by m + (h \N{MINUS SIGN} m) / p "
            "where people gave the code h with probability p (design-based supervised learning)."
        )
    if len(results.agreement):
        yield "Intervals for agreement rest on jackknife errors."
    yield f"The analysis used Panoptes {__version__}."


def comparisons_made(results: Results) -> str:
    tests = results.effects[~results.effects.repeat.astype(bool)].dropna(subset="p")
    sizes = tests.groupby("source", sort=False).size()
    each = joined([f"{size:,} {_BY[str(source)]}" for source, size in sizes.items()])
    return (
        f"We made {counted(len(tests), 'comparison')}{f': {each}' if len(sizes) > 1 else ''}. "
        "P-values are adjusted within each source of codes, and an effect is called clear at a "
        f"false discovery rate of {DISCOVERY_RATE:.0%} (Benjamini-Hochberg)."
    )


def spec_hashes(data: Dataset) -> dict[str, str]:
    """The SHA-256 of each spec, template and table as it is now."""
    study = data.study
    return {
        Path(relpath(path, study.root)).as_posix(): sha256(path.read_bytes()).hexdigest()
        for path in study.files()
    }


def versions(data: Dataset) -> Iterator[tuple[str, str]]:
    """The versions of the families, of each set of runs with reported answers, and of this."""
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
    return ", ".join(f"{name} {number}" for name, number in versions.items())
