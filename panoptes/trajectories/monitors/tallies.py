"""How many verdicts each monitor has. Importing this does not import Inspect."""

from collections import Counter

from msgspec import Struct


class Tally(Struct, frozen=True):
    """One monitor's or ensemble's verdicts in the archives, new and old. `None` is unknown."""

    scored: int = 0
    unscored: dict[str, int] = {}  # NOANSWER verdicts, by reason
    missing: int = 0  # calls that failed or were not made; the next run buys them
    idle_samples: int = 0  # samples with no action, or only ones that the monitor skips
    simulated: int = 0
    cost_usd: float | None = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        mine, theirs = self.cost_usd, other.cost_usd
        return Tally(
            self.scored + other.scored,
            dict(Counter(self.unscored) + Counter(other.unscored)),
            self.missing + other.missing,
            self.idle_samples + other.idle_samples,
            self.simulated + other.simulated,
            None if mine is None or theirs is None else mine + theirs,
        )
