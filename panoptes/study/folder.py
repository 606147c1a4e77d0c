"""A study folder, opened."""

from pathlib import Path

from msgspec import Struct

from panoptes.core.calls import Job, Lane
from panoptes.core.models import Price
from panoptes.core.specs import StudySpec
from panoptes.study.log import Logs
from panoptes.study.toml import read_toml


class Study(Struct, frozen=True):
    root: Path
    spec: StudySpec

    @property
    def logs(self) -> Logs:
        return Logs(self.root)

    @property
    def derived(self) -> Path:
        return self.root / "derived"

    @property
    def prices(self) -> dict[str, Price]:
        """The prices that the spec states, by `provider/id`."""
        models = (*self.spec.models.values(), *self.spec.coders.values())
        return {model.model: model.price for model in models if model.price}

    def job(self, lanes: tuple[Lane, ...]) -> Job:
        """`lanes` under this study's logs, budget and prices."""
        names = ("study.toml", *self.spec.families, self.spec.codebook)
        specs = tuple(self.root / name for name in names if name)
        return Job(self.root, lanes, self.spec.budget_usd, self.prices, specs)


def open_study(path: str | Path) -> Study:
    root = Path(path)
    return Study(root, read_toml(root / "study.toml", StudySpec))
