"""Seeded studies with a known truth, written to a folder as a run or an import would leave them."""

import csv
import json
import math
from datetime import UTC, datetime
from itertools import product

import numpy as np
import pandas as pd
from msgspec import Struct
from scipy.special import expit, logit

import panoptes
from panoptes.core.records import ResponseRecord
from panoptes.dataset.snapshot import load_snapshot
from panoptes.generation.plan import plan
from panoptes.study.files import append_lines

NUISANCES = (
    *("unread", "refused", "coder", "copies", "repeats", "when"),
    *("hard items", "nested runs", "version", "split levels", "absurd"),
)
# Pairs that one study cannot have, or whose joint truth this module does not work out.
_APART = [
    *({"when", other} for other in ("unread", "refused", "coder", "repeats", "absurd")),
    *({"nested runs", one} for one in ("hard items", "copies", "version", "when", "refused")),
    *({"nested runs", one} for one in ("split levels", "repeats")),
    {"coder", "absurd"},
    {"unread", "refused"},
]
NOISE = 20  # the standard deviation of a number, whose mean is 100 times the rate
_SPREAD = 2  # of the items, in logits
_NOW = datetime(2026, 3, 1, tzinfo=UTC)


class Design(Struct, frozen=True, kw_only=True):
    seed: int
    levels: dict[str, int]  # of each factor
    models: int
    items: int
    epochs: int
    families: int
    turns: int
    numeric: bool
    effects: dict[str, float]  # from the first level of each factor to its last, and of "model"
    nuisances: tuple[str, ...]
    rate: float = 0.5  # of the middle item, halfway between the levels
    lost: float  # the most that is unread or refused, of one value at one level
    checks: int
    pilot: bool  # whether people check the first third of the answers alone

    @property
    def answers(self):
        sizes = self.models, self.items or 1, self.epochs, self.families, self.turns
        return math.prod([*sizes, *self.levels.values()])

    @property
    def target(self):
        """The factor at whose last level a nuisance strikes."""
        return next(iter(self.levels), "model")


def draw(seed, nuisances=None, most=4000, **fixed):
    """Return a design of at most `most` answers, with 0 to 2 nuisances unless they are given."""
    rng = np.random.default_rng(seed)
    while nuisances is None or any(pair <= set(nuisances) for pair in _APART):
        nuisances = rng.choice(NUISANCES, rng.integers(3), replace=False).tolist()

    def pick(*options):
        return options[rng.integers(len(options))]

    while True:
        levels = {name: pick(2, 3, 4) for name in ("tone", "form", "role")[: pick(0, 1, 2, 3)]}
        drawn = {
            "levels": levels,
            "models": pick(1, 2, 6, 20),
            "items": pick(0, 12, 40, 100),
            "epochs": pick(1, 3, 10),
            "families": pick(1, 2),
            "turns": pick(1, 4),
            "numeric": pick(False, True),
            "effects": {name: pick(0, 0, 0.2, 0.4) for name in ("tone", "form", "role", "model")},
            "lost": rng.uniform(0.05, 0.4),
            "checks": pick(20, 60, 200),
            "pilot": pick(False, False, True),
        }
        design = Design(seed=seed, nuisances=tuple(nuisances), **drawn | fixed)
        if design.answers <= most and (design.levels or design.models > 1) and _suits(design):
            return design


def _suits(design):
    needs = {
        "coder": not design.numeric
        and design.answers >= 2 * design.checks * (1 + 2 * design.pilot),
        "copies": design.epochs > 1,
        "repeats": design.turns > 1,
        "when": design.turns > 1 and not design.numeric,
        "hard items": design.items and design.models > 1,
        "nested runs": design.items and design.models > 1 and design.families == design.turns == 1,
        "split levels": design.families > 1 and design.levels.get("tone", 0) > 2,
        "absurd": design.numeric,
    }
    return all(needs.get(name, True) for name in design.nuisances)


def cells_of(design):
    """Return a row for each planned cell, with the true mean of each outcome by each source.

    Those are the columns `people OUTCOME` and `coder OUTCOME`. Answers are drawn at `rate`.
    """
    rng, has = np.random.default_rng([design.seed, 1]), design.nuisances.__contains__
    sizes = {"model": design.models, "family": design.families, "item": design.items or 1}
    sizes |= design.levels | {"turn": design.turns}
    cells = pd.DataFrame(product(*map(range, sizes.values())), columns=list(sizes))
    ease = np.sort(rng.normal(0, _SPREAD, sizes["item"]))[::-1] * bool(design.items)
    # Spread between items flattens an effect in logits, so it is stretched to keep its points.
    stretch = math.hypot(1, _SPREAD / 1.7) if design.items else 1
    odds = logit(design.rate) + sum(
        2 * stretch * logit(0.5 + design.effects[name] / 2) * (cells[name] / (size - 1) - 0.5)
        for name, size in sizes.items()
        if name in design.effects and size > 1
    )
    if has("nested runs"):
        runs = rng.normal(0, _SPREAD, (design.models, design.items))
        nodes, weights = np.polynomial.hermite_e.hermegauss(40)
        cells["rate"] = expit(odds + runs[cells.model, cells["item"]])
        truth = expit(odds.to_numpy()[:, None] + _SPREAD * nodes) @ weights / weights.sum()
    else:
        truth = cells["rate"] = expit(odds + ease[cells["item"]])
    if has("version"):
        cells["new rate"] = expit(logit(cells.rate) + 1.5)
        truth = (truth + cells["new rate"]) / 2
    if has("when"):
        truth = 1 - (1 - truth) ** (cells.turn + 1)

    cells["struck"] = cells[design.target] == sizes[design.target] - 1
    lose_yes, lose_no = design.lost * cells.struck, design.lost * ~cells.struck
    refused = (truth * lose_yes, (1 - truth) * lose_no) if has("refused") else (0, 0)
    unread = (truth * lose_yes, (1 - truth) * lose_no) if has("unread") else (0, 0)
    yes, no = truth - refused[0], 1 - truth - refused[1]
    flipped = 0.2 * cells.struck * has("coder") * ((no - unread[1]) - (yes - unread[0]))
    for source, moved in (("people", 0), ("coder", flipped)):
        cells[f"{source} y"] = 100 * truth
        cells[f"{source} y=YES"], cells[f"{source} y=NO"] = yes + moved, no - moved
        cells[f"{source} y=(cannot be coded)"] = refused[0] + refused[1]
    is_planned = np.ones(len(cells), dtype=bool)
    if has("hard items"):
        is_planned &= (cells.model < design.models - 1) | (cells["item"] < design.items // 2)
    if has("split levels"):
        is_planned &= (cells.tone >= design.levels["tone"] // 2) == cells.family
    return cells[is_planned].reset_index(drop=True)


def answers_of(design, cells):
    """Return a row for each answer: its cell, epoch, true value, text, stop and version."""
    rng, has = np.random.default_rng([design.seed, 2]), design.nuisances.__contains__
    rows = cells.loc[cells.index.repeat(design.epochs)].reset_index(drop=True)
    rows["epoch"] = np.tile(np.arange(design.epochs), len(cells))
    vignette = ["model", "family", "item", *design.levels]
    conversation = vignette + ["epoch"] * (not has("copies"))
    draws = rows.groupby(conversation + ["turn"] * (not has("repeats"))).ngroup().to_numpy()
    luck, loss, flip, absurd = rng.random((4, draws.max() + 1))[:, draws]

    rows["version"], rate = "old", rows.rate
    if has("version"):
        sways = rng.choice([0.8, 1])
        own = rng.random(len(rows))[rows.groupby(conversation).ngroup()]
        is_new = own < np.where(rows.struck, sways, 1 - sways) if design.levels else own < 0.5
        rows["version"], rate = np.where(is_new, "new", "old"), rate.mask(is_new, rows["new rate"])
    is_high = luck < rate
    if design.numeric:
        noise = rng.normal(0, NOISE, draws.max() + 1)[draws]
        rows["value"], is_high = (100 * rate + noise).round(1), noise > 0
        is_absurd = has("absurd") & (absurd < 0.005)
        rows["text"] = [f"Offer: {value}" for value in rows.value.mask(is_absurd, 1e6)]
    else:
        rows["value"] = is_high * 1.0
        is_wrong = has("coder") & rows.struck & (flip < 0.2)
        rows["text"] = np.where(is_high != is_wrong, "Answer: YES", "Answer: NO")
    is_lost = (loss < design.lost) & (is_high == rows.struck)
    rows["text"] = rows.text.mask(is_lost & (has("unread") or has("refused")), "Let me think.")
    rows["stop"] = np.where(is_lost & has("refused"), "refusal", "end")
    return rows


def write_study(design, answers, root, *, checked=False):
    """Write the specs and the answers to the folder `root`, and any checks by people."""
    root.mkdir(parents=True)
    is_imported = "nested runs" in design.nuisances
    kind = "number = true" if design.numeric else 'values = ["YES", "NO"]'
    (root / "codebook.toml").write_text(f'version = "1"\ncodes.y = {{ question = "?", {kind} }}\n')
    pattern = "Offer: (\\S+)" if design.numeric else "Answer: (YES|NO)"
    lines = ['codebook = "codebook.toml"', f"coders.read.rules.y = {{ pattern = '{pattern}' }}"]
    if not is_imported:
        options = ", options = { temperature = 0 }" * ("copies" in design.nuisances)
        lines += [f"epochs = {design.epochs}", f"families = {_write_families(design, root)}"]
        lines += [f'models.m{n} = {{ model = "sim/m{n}"{options} }}' for n in range(design.models)]
    (root / "study.toml").write_text("\n".join(lines))

    # Each text ends with its row, by which a simulated person finds the true code.
    answers = answers.assign(text=answers.text + "\n\nref " + answers.index.astype(str))
    parts = [answers]
    if "coder" in design.nuisances and design.pilot:
        conversations = answers.groupby(["model", "family", "item", *design.levels, "epoch"])
        is_early = conversations.ngroup() * 7919 % 101 < 34
        parts = [answers[is_early], answers[~is_early]]
    for number, part in enumerate(parts):
        (_import if is_imported else _log)(design, part, root)
        if (checked or "coder" in design.nuisances) and number == 0:
            _check(design, answers, root)
    return root


def _write_families(design, root):
    (root / "items.csv").write_text("id\n" + "".join(f"item{n}\n" for n in range(design.items)))
    for family in range(design.families):
        levels = {name: range(size) for name, size in design.levels.items()}
        if "split levels" in design.nuisances:
            half = design.levels["tone"] // 2
            levels["tone"] = [n for n in levels["tone"] if (n >= half) == family]
        named = " ".join(f"{{{{ {name} }}}}" for name in [*levels, *["item"] * bool(design.items)])
        lines = [f'name = "family{family}"', f'template = "Case {family}: {named}"']
        factors = (f"{k} = {json.dumps([f'{k}{n}' for n in v])}" for k, v in levels.items())
        lines += [f"factors = {{ {', '.join(factors)} }}"]
        lines += ['tables.item = { file = "items.csv" }'] * bool(design.items)
        when = ", when = \"answers[-1].codes.y == 'NO'\"" * ("when" in design.nuisances)
        follow_ups = (f'{{ template = "Again, {n}."{when} }}' for n in range(1, design.turns))
        lines += [f"follow_ups = [{', '.join(follow_ups)}]"]
        (root / f"family{family}.toml").write_text("\n".join(lines))
    return json.dumps([f"family{family}.toml" for family in range(design.families)])


def _log(design, answers, root):
    snapshot, log = load_snapshot(root), {}
    study = snapshot.study
    keys = ["model", "family", "item", *design.levels, "epoch", "turn"]
    given = dict(
        zip(
            map(tuple, answers[keys].to_numpy().tolist()),
            answers[["text", "stop", "version"]].to_numpy().tolist(),
            strict=True,
        )
    )
    for source in plan(study, snapshot.design):  # whose `when` can read the rule's codes
        for cell in source.cells():
            while call := cell.remaining(log).call:
                labels = call.labels
                names = labels.family, labels.params.get("item", "item0")
                names += tuple(labels.params[name] for name in design.levels)
                levels = (int(name.lstrip("abcdefghijklmnopqrstuvwxyz")) for name in names)
                key = int(source.name[1:]), *levels, labels.epoch, labels.turn
                if key not in given:
                    break
                text, stop, version = given[key]
                log[call.id] = ResponseRecord(
                    response_id=call.id, vignette_id=labels.vignette_id, family=labels.family,
                    model=call.model.model, epoch=labels.epoch, turn=labels.turn,
                    parent_id=labels.parent_id, params=labels.params, prompt=call.prompt,
                    prompt_sha256="", response=text, stop_reason=stop, model_version=version,
                    origin="simulated", run_id="run", run_at=_NOW,
                )  # fmt: skip
    study.logs.folder.mkdir(exist_ok=True)
    append_lines(study.logs.path("responses"), list(log.values()))


def _import(design, answers, root):
    table = pd.DataFrame({name: name + answers[name].astype(str) for name in design.levels})
    table["model"] = "m" + answers.model.astype(str)
    table["game"] = table.model + "-" + answers["item"].astype(str)
    table = table.assign(epoch=answers.epoch, response=answers.text)
    path = root / f"rows-{answers.index[0]}.csv"
    table.to_csv(path, index=False)
    panoptes.import_responses(root, path, factors=[*design.levels, "game"], family="family0")


def _check(design, answers, root):
    sheet = panoptes.make_sheets(root, ["ann"], sample=design.checks, format="csv").sheets["ann"]
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = pd.DataFrame(csv.DictReader(file))
    own = answers.loc[rows.response.str.rpartition(" ")[2].astype(int)]
    codes = np.where(own.stop == "refusal", "(cannot be coded)", np.where(own.value, "YES", "NO"))
    rows.assign(y=codes).to_csv(root / "checked.csv", index=False)
    panoptes.load_sheet(root, root / "checked.csv", "ann")
