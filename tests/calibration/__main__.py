"""Run the statistical calibration at full size. It exits with 1 if a target is missed."""

import os

# Idle BLAS threads spin, and this must be set before numpy is imported.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import sys

from tests.calibration.atlas import check_intervals
from tests.calibration.measures import SWITCHES, check_findings
from tests.calibration.planning import check_power, check_precision
from tests.calibration.sabotage import check_sabotage

parser = argparse.ArgumentParser(prog="python -m tests.calibration", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all of them")
parser.add_argument("--studies", type=int, help="by default 1,000, and 2,000 for findings")
parser.add_argument("--design", action="append", default=[], help="intervals: a word of its name")
parser.add_argument("--without", choices=SWITCHES, help="findings: switch this rule off")
parser.add_argument("--whole", action="store_true", help="findings: also write each report")
PARTS = {
    "intervals": lambda: check_intervals(options.studies or 1000, options.design),
    "findings": lambda: check_findings(options.studies or 2000, options.without, options.whole),
    "power": lambda: check_power(options.studies or 1000),
    "precision": lambda: check_precision(options.studies or 1000),
    "sabotage": lambda: check_sabotage(options.studies or 1000),
}
parser.epilog = f"The parts are: {', '.join(PARTS)}."
options = parser.parse_args()
if unknown := [name for name in options.parts if name not in PARTS]:
    parser.error(f"there is no part {unknown[0]}. {parser.epilog}")

passed = True
for name in options.parts or PARTS:
    print(f"\n## {name}\n", flush=True)
    passed &= PARTS[name]()
sys.exit(not passed)
