"""The one check of a study, which every command calls before it acts.

An error stops only a command that would spend money or add data. Any other command goes on, since
the answers that are logged are what they are, and it hears of the error as a warning.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal
from zipfile import BadZipFile, ZipFile

from msgspec.structs import replace

from panoptes.coding.codebook import turn_problems, unused_value_labels
from panoptes.core.codebook import UNCODABLE
from panoptes.core.errors import ALLOWABLE, InputError, Problem, RefusedError
from panoptes.core.records import ResponseRecord
from panoptes.core.specs import Primary
from panoptes.core.text import choose_from, counted
from panoptes.core.vignettes import OPTION, Condition, drawn_parts, position_name
from panoptes.dataset.reference import read_reference, unplanned_levels
from panoptes.dataset.snapshot import Snapshot
from panoptes.dataset.weights import is_in_a_table, read_weights, weight_factor, weights_problem
from panoptes.generation.balance import factor_problems
from panoptes.generation.lint import prompt_problems
from panoptes.study.folder import Study
from panoptes.study.toml import lost_backslashes, place

log = logging.getLogger("panoptes")

Action = Literal["generate", "run", "freeze", "code", "report", "status"]
_Check = Callable[[Snapshot], Iterator[Problem]]

UNKNOWN_UNIT = "unknown-unit"

_READING: tuple[Action, ...] = ("report", "status")
_SEALED_NAME = "*_" + "[0-9a-f]" * 8 + "_[0-9][0-9][0-9][0-9]*.eval"
_SEED_OPTIONS = ("seed", "random_seed")
_LOGPROB_OPTIONS = {
    "chat": "Give it options = { logprobs = true, top_logprobs = 20 }.",
    "responses": "Give it options = { top_logprobs = 20 }.",
    "messages": "Its API has none: use a rule that reads the text.",
}


def check(snapshot: Snapshot, action: Action) -> list[Problem]:
    """Return the problems that bear on `action`, without those that study.toml allows."""
    found: list[Problem] = []
    for find, actions in _CHECKS.items():
        try:
            found += find(snapshot) if action in actions else ()
        except InputError as error:  # a spec that this check needs cannot be read or rendered
            if action not in _READING:
                raise
            found.append(Problem("bad-spec", str(snapshot.study.root), str(error)))
    allowed = ALLOWABLE.keys() & snapshot.study.spec.allow
    found = [problem for problem in dict.fromkeys(found) if problem.code not in allowed]
    if action == "generate":
        return found
    # Other commands do not repeat, each time, what is merely unusual about a design.
    errors = [problem for problem in found if problem.severity == "error"]
    return [replace(one, severity="warning") for one in errors] if action in _READING else errors


def require(
    snapshot: Snapshot, action: Action, *, unless: Callable[[], bool] = lambda: False
) -> list[Problem]:
    """Raise `RefusedError` if the study has errors, or else return its warnings.

    `unless` is asked only if there are errors, and says that there is nothing for them to spoil.
    """
    found = check(snapshot, action)
    errors = [problem for problem in found if problem.severity == "error"]
    if errors and not unless():
        raise RefusedError(errors)
    return [replace(problem, severity="warning") for problem in found]


def log_warnings(problems: Collection[Problem]) -> None:
    """Send problems to the logger `panoptes`, which the command line prints."""
    for problem in problems:
        log.warning("%s", problem)


def allowed_sentence(snapshot: Snapshot) -> str | None:
    """Return the report's sentence on the checks that `allow` switches off, or `None`."""
    kinds = [ALLOWABLE[code] for code in snapshot.study.spec.allow if code in ALLOWABLE]
    return f"The study deliberately allowed {'; '.join(dict.fromkeys(kinds))}." if kinds else None


def _unknown_allowances(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield a problem for each name under `allow` that is no check which can be switched off."""
    study = snapshot.study
    for number, code in enumerate(study.spec.allow):
        if code not in ALLOWABLE:
            where, cause = place(study.path, "allow", number), f'"{code}" cannot be allowed'
            yield Problem("unknown-code", where, cause, choose_from(code, ALLOWABLE))


def _design_problems(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield what is wrong with each family's prompts, factors and workbook numbers."""
    design = snapshot.design
    for family in design.families:
        if family.name in snapshot.sent_as_stored:
            yield Problem(
                "cell-form",
                str(family.path),
                "answers are logged to prompts that have its workbook's numbers as they are "
                "stored (0.15), and not as they are shown (15%)",
                'Under its table, write numbers = "stored" to go on with those, '
                'or numbers = "shown" to ask anew.',
            )
        yield from prompt_problems(design, family)
        yield from factor_problems(design, family)


def _ambiguous_turns(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield each code for which it is unclear which turn of a conversation it reads."""
    if snapshot.study.spec.codebook is not None and snapshot.design.reacting:
        yield from turn_problems(snapshot.design, snapshot.codebook)


def _idle_value_labels(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield a warning for each of the codebook's `value_labels` whose value its code lacks."""
    return unused_value_labels(snapshot.study)


def _lost_backslashes(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield each text in study.toml in which TOML has swallowed a backslash."""
    return lost_backslashes(snapshot.study.path, snapshot.study.spec)


def _fixed_seeds(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield a problem for each model whose fixed seed would make every epoch the same answer.

    A model at temperature 0 is exempt.
    """
    study = snapshot.study
    if study.spec.epochs == 1:
        return
    for name, model in study.spec.models.items():
        seeds = [keys for keys, value in _options(model.options) if _is_seed(keys, value)]
        if seeds and model.options.get("temperature") != 0:
            yield Problem(
                "fixed-seed",
                place(study.path, "models", name, "options", *seeds[0]),
                f"with one seed, all {study.spec.epochs:,} epochs would repeat one answer",
                'Write seed = "epoch" for a seed that differs by epoch, or remove it.',
            )


def _options(options: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield (path of keys, value) for each of a model's API options, nested ones included."""
    for key, value in options.items():
        yield (key,), value
        if key in ("extra_body", "options") and isinstance(value, dict):
            yield from (((key, *keys), inner) for keys, inner in _options(value))


def _is_seed(keys: tuple[str, ...], value: object) -> bool:
    """Return whether an option fixes the model's random seed."""
    # To llama.cpp and its like, a seed of -1 asks for a random one.
    return keys[-1] in _SEED_OPTIONS and isinstance(value, int | float) and value >= 0


def _missing_logprobs(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield each model whose answers no rule could read, for want of log-probabilities."""
    study = snapshot.study
    rules = [(code, rule) for one in study.spec.coders.values() for code, rule in one.rules.items()]
    by_text = {code for code, rule in rules if not rule.logprob}
    if any(rule.logprob and code not in by_text for code, rule in rules):
        for name, model in study.spec.models.items():
            if not model.options.get("top_logprobs"):
                cause = f"a rule reads log-probabilities, and {name} does not ask for them"
                where, fix = place(study.path, "models", name), _LOGPROB_OPTIONS[model.resolved_api]
                yield Problem("no-logprobs", where, cause, fix)


def _unknown_units(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield a problem for each name in `sampled` or `cluster` that is no factor of the study.

    Imported factors count too.
    """
    study, design = snapshot.study, snapshot.design
    if any(unknown_unit_problems(study, design.factors)):
        logged = {name: None for answer in snapshot.stream() for name in answer.record.params}
        weight = weight_factor(design, logged)
        others = (name for name in logged if name != weight and not drawn_parts(name))
        yield from unknown_unit_problems(study, [*design.factors, *others])


def unknown_unit_problems(study: Study, factors: Iterable[str]) -> Iterator[Problem]:
    """Yield a problem for each name in `sampled` or `cluster` that is not among `factors`.

    Built-in names, such as `family` and `vignette`, are accepted too.
    """
    analysis = study.spec.analysis
    known = dict.fromkeys([*factors, "family", "vignette"])
    key, names = "sampled", analysis.sampled or ()
    if analysis.cluster:
        key, names = "cluster", (analysis.cluster,)
        known |= dict.fromkeys(["response", "set", "turn", "speaker"])
    for name in names:
        if name not in known:
            cause, fix = f'"{name}" is not a factor of this study', choose_from(name, known)
            yield Problem(UNKNOWN_UNIT, place(study.path, "analysis", key), cause, fix)


def _unknown_tests(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield each primary test that names no outcome or no factor of the study."""
    for primary in snapshot.study.spec.analysis.primary:
        if problem := primary_problem(snapshot, primary):
            yield problem


def primary_problem(snapshot: Snapshot, primary: Primary) -> Problem | None:
    """Return why a primary test cannot be made in this study, or `None` if it can."""
    study = snapshot.study
    if study.spec.analysis.is_comparison(primary):
        fault = _comparison_fault(snapshot, primary)
    else:
        fault = _outcome_fault(snapshot, primary) or _effect_fault(snapshot, primary)
    if fault:
        key, cause, fix = fault
        number = study.spec.analysis.primary.index(primary)
        where = place(study.path, "analysis", "primary", number, key)
        return Problem("unknown-test", where, cause, fix)
    return None


def _comparison_fault(snapshot: Snapshot, primary: Primary) -> tuple[str, str, str] | None:
    """Return (TOML key, cause, fix) if a primary test against people's figures is invalid.

    It is if the reference lacks its code, or if its margin is in the wrong units.
    """
    try:
        published = {one.code: one for one in read_reference(snapshot)}
    except InputError:
        return None  # that is a problem of its own
    if (code := primary.outcome.partition("=")[0]) not in published:
        return "outcome", f'the reference has nothing on "{code}"', choose_from(code, published)
    return None if published[code].numeric else _margin_fault(primary)


def _margin_fault(primary: Primary) -> tuple[str, str, str] | None:
    """Return (TOML key, cause, fix) if a rate's margin is written as 5 and not as 0.05."""
    if primary.margin and primary.margin >= 1:
        fix = f"For {primary.margin:g} percentage points, write {primary.margin / 100:g}."
        return "margin", "the margin of a rate is a share, under 1", fix
    return None


def _outcome_fault(snapshot: Snapshot, primary: Primary) -> tuple[str, str, str] | None:
    """Return the key, cause and fix if a primary test's outcome is not one of the study's."""
    is_share: dict[str, bool] = {}
    codes = snapshot.codebook.codes if snapshot.study.spec.codebook else ()
    for code in snapshot.questionnaire.outcomes(codes):
        if code.kind in ("ordinal", "number"):
            is_share[code.name] = False
        elif code.order:
            is_share[code.name] = True
        elif code.kind != "text":
            is_share |= {f"{code.name}={value}": True for value in code.values}
        if code.kind != "text":
            is_share[f"{code.name}={UNCODABLE}"] = True
    if primary.outcome not in is_share:
        cause = f'"{primary.outcome}" is not an outcome: a number, a choice, or CODE=VALUE'
        if scores := [
            one for one in is_share if one.startswith(f"{primary.code}:") and "=" not in one
        ]:
            cause = f'"{primary.outcome}" is not an outcome, since each scale is one of its own'
            return "outcome", cause, choose_from(primary.outcome, scores)
        return "outcome", cause, choose_from(primary.outcome, is_share)
    return _margin_fault(primary) if is_share[primary.outcome] else None


def _effect_fault(snapshot: Snapshot, primary: Primary) -> tuple[str, str, str] | None:
    """Return the key, cause and fix if a primary test's factors cannot move its outcome."""
    first, second = primary.factors
    if first == second or ":" in second:
        return "effect", "an interaction is of two different factors", 'Write it as "tone:model".'
    design, named = snapshot.design, {first, second} - {""}
    is_score = ":" in primary.outcome.partition("=")[0]
    if is_score and (names := sorted(named & snapshot.questionnaire.describing)):
        cause = f"{names[0]} describes the items, and a score is the mean over its items"
        return "effect", cause, "Name a factor in which respondents differ."
    known = dict.fromkeys([*design.factors, "model", "family", "turn", "speaker"])
    drawn = dict.fromkeys(design.drawn_factors)
    if not {*known, *drawn, *([position_name(known)] if drawn else [])} >= named:
        # An import brings factors of its own.
        for name in {name: None for answer in snapshot.stream() for name in answer.record.params}:
            parts = drawn_parts(name)
            (drawn if parts else known)[parts.factor if parts else name] = None
    codes = snapshot.codebook.codes
    if any(code.order and code.name == primary.outcome for code in codes):
        own = [*(drawn or [OPTION]), position_name({*known, *drawn})]
        known |= dict.fromkeys(own)
        if named <= known.keys() and named.isdisjoint(own):
            cause = f"{first} is the same for every option, so alone it cannot move which is chosen"
            return (
                "effect",
                cause,
                f'Ask whether it changes a preference, as in "{own[0]}:{first}".',
            )
    for name in sorted(named - known.keys()):
        if name in drawn:
            cause = f"each option has its own {name}, and {primary.outcome} is of the whole answer"
            return "effect", cause, "Name a code that has an `order` as the outcome."
        return "effect", f'"{name}" is not a factor of this study', choose_from(name, known)
    return None


def _bad_scales(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield whatever keeps a questionnaire's scales from being scored."""
    return iter(snapshot.questionnaire.problems)


def _bad_reference(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield why the reference cannot be read, or the levels in it that the design lacks."""
    try:
        published = read_reference(snapshot)
    except InputError as error:
        fix = f"{error.fix} Until then, a report compares nothing with people.".strip()
        yield Problem("bad-reference", error.where, error.cause, fix)
        return
    yield from unplanned_levels(snapshot, published)


def _bad_weights(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield why the weights cannot be read, if they cannot."""
    if not snapshot.study.spec.analysis.weights:
        return
    design = snapshot.design
    vignettes: list[Condition | ResponseRecord] = list(design.conditions())
    if not is_in_a_table(design) or not vignettes:
        imported = (one.record for one in snapshot.stream() if one.record.origin == "imported")
        vignettes += {record.vignette_id: record for record in imported}.values()
    try:
        read_weights(design, vignettes)
    except InputError as error:
        yield weights_problem(error)


def _lost_log(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield a problem if the study's sealed copy has more answers than its log."""
    folder, sealed = snapshot.study.derived / "evals", 0
    archives = list(folder.glob(_SEALED_NAME))
    if archives and (not snapshot.log or any(one.missing for one in snapshot.cells.values())):
        for path in archives:
            try:
                with ZipFile(path) as archive:
                    sealed += len({n for n in archive.namelist() if n.startswith("samples/")})
            except (BadZipFile, OSError):
                continue  # `verify` names it
    if sealed and sealed > len(snapshot.log):
        yield Problem(
            "lost-log",
            str(snapshot.study.logs.path("responses")),
            f"the sealed copy has {counted(sealed, 'answer')}, and the log {len(snapshot.log):,}",
            f"Restore them with: panoptes import {snapshot.study.root} {folder}",
        )


_PLANNING: tuple[Action, ...] = ("generate", "run", "freeze")
_CHECKS: dict[_Check, tuple[Action, ...]] = {
    _ambiguous_turns: ("generate", "run", "freeze", "code", *_READING),
    _unknown_allowances: (*_PLANNING, "code"),
    _idle_value_labels: ("generate",),
    _lost_backslashes: (*_PLANNING, "code"),
    _design_problems: (*_PLANNING, "report"),
    _fixed_seeds: _PLANNING,
    _missing_logprobs: _PLANNING,
    _unknown_tests: _PLANNING,  # a report names each test that it leaves out
    _unknown_units: (*_PLANNING, "code"),  # a report gives it as the cause of "cannot tell"
    _bad_scales: (*_PLANNING, "report"),
    _bad_reference: (*_PLANNING, "report"),
    _bad_weights: (*_PLANNING, "report"),
    _lost_log: ("run", "report", "status"),
}
