"""The designs of the atlas. In each, `a` is the factor that the study is about."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from msgspec import Struct

from panoptes.analysis.groups import Bools, Floats

Rng = np.random.Generator
# From a table with each factor's level, numbered from 0: something about each of its rows.
OfRows = Callable[[pd.DataFrame], Floats | Bools | float]
# From the table and the right codes, with a row for each study: the automatic coder's codes.
Coder = Callable[[pd.DataFrame, Floats, Rng], Floats]


class Design(Struct, frozen=True, kw_only=True):
    name: str
    levels: Mapping[str, int]
    mean: OfRows  # of the outcome, as a share of its scale
    null: OfRows = lambda rows: 0.4  # the same, where nothing has any effect
    epochs: int | Sequence[int] = 1  # for all models, or for each
    top: int = 1  # of the scale: more makes it a rating
    kept: OfRows = lambda rows: True  # the cells that are not excluded
    tables: Sequence[str] = ()  # the factors that are a table's rows
    varying: Sequence[str] = ()  # those whose levels, and effects of `a`, spread by 1 logit
    sampled: Sequence[str] | None = None  # as in `study.toml`
    drawn: int = 0  # the size of a `sample`
    noise: Literal["answer", "vignette", "none", "skewed"] = "answer"  # what is drawn afresh
    asked: OfRows = lambda rows: True  # where the code applies
    shown: OfRows = lambda rows: True  # where `a` has been shown
    refused: OfRows = lambda rows: 0.0  # the chance of a refusal, where there are effects
    coder: Coder | None = None
    checked: Sequence[int] = ()  # how many answers of each model people code
    # Why coverage may pass 97%. The first two also lift the bound on width.
    wide: Literal["rare", "constant", "one epoch", "two samples", "floor", "bounded", ""] = ""


def erring(false_yes: OfRows, false_no: float) -> Coder:
    def code(rows: pd.DataFrame, right: Floats, rng: Rng) -> Floats:
        wrong = rng.random(right.shape) < np.where(right > 0, false_no, np.asarray(false_yes(rows)))
        return np.where(wrong, 1 - right, right)

    return code


def blundering(rows: pd.DataFrame, right: Floats, rng: Rng) -> Floats:
    """One time in five it is off by one, and one time in thirty at one level it says 10."""
    slips = rng.choice([-1, 0, 1], right.shape, p=[0.1, 0.8, 0.1])
    gross = (rng.random(right.shape) < 1 / 30) & (rows.a.to_numpy() == 1)
    return np.where(gross, 10, np.clip(right + slips, 0, 10))


def standard(rows: pd.DataFrame) -> Floats:
    return 0.42 - 0.1 * rows.a + 0.07 * rows.b + 0.05 * rows.d + 0.08 * rows.model


CUBE = {"a": 2, "b": 2, "c": 2}
STANDARD = {"a": 2, "b": 3, "c": 2, "d": 2, "model": 2}

GRIDS = (
    Design(
        name="2x2, 100 epochs, 5% against 60%",
        levels={"a": 2, "b": 2},
        epochs=100,
        mean=lambda rows: 0.05 + 0.55 * rows.a,
    ),
    Design(
        name="2x2x2, 20 epochs, never against always",
        levels=CUBE,
        epochs=20,
        mean=lambda rows: rows.a,
        null=lambda rows: 0.0,
        wide="constant",
    ),
    Design(
        name="2x2x2, 10 epochs, effects of 30 points",
        levels=CUBE,
        epochs=10,
        mean=lambda rows: 0.05 + 0.3 * (rows.a + rows.b + rows.c),
    ),
    Design(
        name="2x2x2, 20 epochs, an effect of 8 points",
        levels=CUBE,
        epochs=20,
        mean=lambda rows: 0.55 + 0.08 * rows.a + 0.1 * rows.b,
    ),
    Design(
        name="2x6, 10 epochs",
        levels={"a": 2, "b": 6},
        epochs=10,
        mean=lambda rows: 0.3 + 0.2 * rows.a + 0.04 * rows.b,
    ),
    Design(
        name="2x2x2, 50 epochs, a crossover of 10% and 90%",
        levels=CUBE,
        epochs=50,
        mean=lambda rows: 0.1 + 0.8 * (rows.a == rows.b),
    ),
    Design(
        name="2 prompts, 30 ratings each, all 50 of 100",
        levels={"a": 2},
        epochs=30,
        top=100,
        mean=lambda rows: 0.5,
        noise="none",
        wide="constant",
    ),
    Design(
        name="2x3x2x4, 2 models, 1 epoch",
        levels=STANDARD | {"d": 4},
        mean=lambda rows: standard(rows) + 0.3 * rows.a,
        wide="one epoch",
    ),
    Design(
        name="18 vignettes, 2 models, 5 epochs, rates near 3%",
        levels=STANDARD,
        kept=lambda rows: (rows.a == 0) | (rows.d == 0),
        epochs=5,
        mean=lambda rows: standard(rows) / 15,
        null=lambda rows: 0.03,
        wide="rare",
    ),
    Design(
        name="2x3, 15 epochs, a skewed amount",
        levels={"a": 2, "b": 3},
        epochs=15,
        top=100,
        noise="skewed",
        mean=lambda rows: 0.2 + 0.1 * rows.a,
    ),
    Design(
        name="A dose of 21 levels x 2, 10 epochs",
        levels={"a": 2, "dose": 21},
        epochs=10,
        mean=lambda rows: 0.2 + 0.1 * rows.a + 0.02 * rows.dose,
    ),
    Design(
        name="+20 points on 100 epochs; two models at -20 on 10",
        levels={"a": 2, "b": 4, "model": 3},
        epochs=(100, 10, 10),
        mean=lambda rows: 0.5 + (rows.a - 0.5) * np.where(rows.model == 0, 0.2, -0.2),
    ),
    Design(
        name="A factor that only the second turn shows",
        levels=CUBE | {"turn": 2},
        epochs=20,
        shown=lambda rows: rows.turn == 1,
        mean=lambda rows: 0.5 + 0.62 * (rows.a - 0.5) * rows.turn,
    ),
    Design(
        name="Two families, and a code for one of them",
        levels={"a": 2, "b": 2, "family": 2},
        epochs=30,
        asked=lambda rows: rows.family == 0,
        mean=lambda rows: 0.3 + 0.3 * rows.a * (rows.family == 0),
    ),
)

SAMPLES = (
    Design(
        name="12 items x 2 x 6 forms, 3 epochs",
        levels={"a": 2, "item": 12, "form": 6},
        epochs=3,
        tables=["item"],
        varying=["item"],
        mean=lambda rows: 0.35 + 0.3 * rows.a,
        wide="floor",
    ),
    Design(
        name="40 items x 2 x 2 orders, 5 epochs",
        levels={"a": 2, "item": 40, "order": 2},
        epochs=5,
        tables=["item"],
        varying=["item"],
        mean=lambda rows: 0.3 + 0.15 * rows.a + 0.25 * rows.order,
        wide="floor",
    ),
    Design(
        name="40 items x 2, 5 epochs at temperature 0",
        levels={"a": 2, "item": 40},
        epochs=5,
        tables=["item"],
        varying=["item"],
        noise="vignette",
        mean=lambda rows: 0.35 + 0.3 * rows.a,
    ),
    Design(
        name="120 items x 2 x 2, 2 models, 1 epoch",
        levels={"a": 2, "item": 120, "b": 2, "model": 2},
        tables=["item"],
        varying=["item"],
        mean=lambda rows: 0.4 + 0.1 * rows.a + 0.1 * rows.model,
        wide="one epoch",
    ),
    Design(
        name="20 items x these 8 personas x 2, 3 epochs",
        levels={"a": 2, "item": 20, "persona": 8},
        epochs=3,
        tables=["item", "persona"],
        varying=["item"],
        mean=lambda rows: 0.35 + rows.a * (0.05 + 0.04 * rows.persona),
    ),
    Design(
        name="The same, with the personas declared as sampled",
        levels={"a": 2, "item": 20, "persona": 8},
        epochs=3,
        tables=["item", "persona"],
        varying=["item", "persona"],
        sampled=["item", "persona"],
        mean=lambda rows: 0.35 + 0.3 * rows.a,
        wide="two samples",
    ),
    Design(
        name="20 items x 12 personas x 2, 2 epochs",
        levels={"a": 2, "item": 20, "persona": 12},
        epochs=2,
        tables=["item", "persona"],
        varying=["item", "persona"],
        mean=lambda rows: 0.35 + 0.3 * rows.a,
        wide="two samples",
    ),
    Design(
        name="A sample of 200 vignettes from 1,536, 3 epochs",
        levels={"a": 2, "b": 4, "c": 4, "d": 4, "e": 4, "f": 3},
        epochs=3,
        drawn=200,
        varying=["vignette"],
        mean=lambda rows: 0.35 + 0.2 * rows.a,
    ),
)

CODERS = (
    Design(
        name="18 vignettes, 2 models; a coder biased at one level; people code 200",
        levels=STANDARD,
        kept=lambda rows: (rows.a == 0) | (rows.d == 0),
        epochs=20,
        mean=standard,
        coder=erring(lambda rows: 0.05 + 0.45 * rows.a, 0.05),
        checked=(100, 100),
    ),
    Design(
        name="40 items x 2 x 2; the same coder; people code 200",
        levels={"a": 2, "item": 40, "b": 2},
        epochs=5,
        tables=["item"],
        varying=["item"],
        mean=lambda rows: 0.35 + 0.2 * rows.a,
        coder=erring(lambda rows: 0.05 + 0.45 * rows.a, 0.05),
        checked=(200,),
        wide="floor",
    ),
    Design(
        name="40% refused at one level; a perfect coder; people code 200",
        levels=CUBE,
        epochs=50,
        mean=lambda rows: 0.2 + 0.5 * rows.a,
        null=lambda rows: 0.7,
        refused=lambda rows: 0.4 * rows.a,
        coder=erring(lambda rows: 0.0, 0),
        checked=(200,),
    ),
    Design(
        name="A second model that people never checked",
        levels={"a": 2, "b": 2, "model": 2},
        epochs=100,
        mean=lambda rows: 0.2 + 0.54 * rows.a * rows.model,
        coder=erring(lambda rows: 0.08, 0.08),
        checked=(150, 0),
        wide="bounded",
    ),
    Design(
        name="A 5% outcome, and a coder with 10% false positives",
        levels=CUBE,
        epochs=100,
        mean=lambda rows: 0.04 + 0.02 * rows.a,
        null=lambda rows: 0.05,
        coder=erring(lambda rows: 0.1, 0.1),
        checked=(200,),
        wide="rare",
    ),
    Design(
        name="A rating of 0 to 10, and a coder with rare gross errors",
        levels=CUBE,
        epochs=100,
        top=10,
        mean=lambda rows: 0.3 + 0.1 * rows.a,
        coder=blundering,
        checked=(100,),
        wide="rare",
    ),
)

DESIGNS = (*GRIDS, *SAMPLES, *CODERS)
