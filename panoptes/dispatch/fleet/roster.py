"""What the workers' beats say about one run: who can work for it, and who is missing."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection

from panoptes import __version__
from panoptes.dispatch.fleet.messages import Beat, Hello
from panoptes.dispatch.tickets import Activity, Team

_STARTING_S = 15.0  # a process that this run has started is not missing for so long
_MISSING_S = 2.0


class Roster:
    """`where` is the broker's address without its password."""

    def __init__(
        self, study: str, run_id: str, providers: Collection[str], where: str, *, private: bool
    ) -> None:
        self.study = study
        self.run_id = run_id
        self._providers = providers
        self._where = where
        self._private = private
        self._counts: dict[tuple[str, str], Activity] = {}  # by worker and lane, dead ones too
        self._missing_since: dict[str, float] = {}

    def teams(self, beats: list[Beat]) -> list[Team]:
        """A worker that serves several studies gives each an equal share, or what is unused."""
        slots: Counter[frozenset[str]] = Counter()
        for beat in beats:
            others = Counter(held.partition(".")[0] for held in beat.held)
            del others[self.study]
            fair = -(-beat.slots // (len(others) + 1))
            slots[beat.providers] += max(fair, beat.slots - others.total())
        return [Team(providers, count) for providers, count in slots.items() if count]

    def activity(self, beats: list[Beat]) -> dict[str, Activity]:
        for gone in self._counts.values():
            gone.waiting, gone.calling, gone.binds = 0, 0, None
        for beat in beats:
            for lane, activity in beat.activity.get(self.run_id, {}).items():
                self._counts[beat.name, lane] = activity
        lanes: defaultdict[str, Activity] = defaultdict(Activity)
        for (_, lane), part in self._counts.items():
            lanes[lane] += part
        return lanes

    def notices(
        self, beats: list[Beat], strangers: list[Hello], *, has_writer: bool
    ) -> tuple[str, ...]:
        served = {provider for beat in beats if beat.slots for provider in beat.providers}
        missing = {
            self._no_worker(provider): _STARTING_S if self._private else _MISSING_S
            for provider in self._providers
            if provider not in served
        }
        if not has_writer:
            missing[f"waiting for this study's writer to join {self._where}"] = _STARTING_S
        return self._lasting(missing) + tuple(
            f"worker {hello.name} runs Panoptes {hello.version}, whose messages differ from "
            f"those of {__version__}. It gets no cells: install the same version there"
            for hello in strangers
        )

    def no_broker(self, error: Exception) -> tuple[str, ...]:
        cause = "is out of memory" if "maxmemory" in str(error) else "does not answer"
        return self._lasting(
            {f"waiting for the broker at {self._where}, which {cause}": _MISSING_S}
        )

    def _no_worker(self, provider: str) -> str:
        if self._private:
            return "waiting for the workers to start"
        command = f"panoptes worker --broker {self._where} --provider {provider}"
        return f"no worker serves {provider}. Start one with: {command}"

    def _lasting(self, patience: dict[str, float]) -> tuple[str, ...]:
        now = time.monotonic()
        since = self._missing_since = {
            text: self._missing_since.get(text, now) for text in patience
        }
        return tuple(text for text, seconds in patience.items() if now - since[text] > seconds)
