"""A long chaos run: `python -m benchmarks.chaos [CELLS FAULTS SEED]`, with `--harmless` for only
the faults that excuse no second payment.
"""

import os
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from panoptes.api.simulate import simulate
from tests.support.chaos import COSTLY, HARMLESS, Chaos
from tests.support.rig import Rig


def main(cells: int = 50_000, faults: int = 200, seed: int = 0) -> None:
    kinds = HARMLESS if "--harmless" in sys.argv else HARMLESS + COSTLY
    with TemporaryDirectory() as scratch, simulate(answer_chars=200) as sim:
        os.environ |= {"SIM_BASE_URL": f"{sim.url}/v1", "PANOPTES_SPOOL": f"{scratch}/spool"}
        with closing(Rig(Path(scratch))) as rig:
            rig.start_redis()
            chaos = Chaos(rig, sim, Path(scratch, "study"), cells, seed)
            for name, count in (chaos.play(kinds, faults) | chaos.struck).items():
                print(f"{name:18} {count:>7,}")


if __name__ == "__main__":
    main(*(int(arg) for arg in sys.argv[1:] if arg != "--harmless"))
