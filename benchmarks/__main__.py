import argparse
import sys

from benchmarks.ceilings import ceilings
from benchmarks.cpu import cpu
from benchmarks.gateway import gateway
from benchmarks.limits import adapting, limits
from benchmarks.rig import open_rig
from benchmarks.rows import Row, markdown
from benchmarks.scaling import in_flight, scaling
from benchmarks.size import ends, growth, million, resume

PARTS = {
    part.__name__: part
    for part in (
        limits,
        adapting,
        cpu,
        scaling,
        in_flight,
        ceilings,
        growth,
        resume,
        ends,
        million,
        gateway,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Print the manual's performance table. Exits 1 if a target is missed.",
        epilog="\n".join(f"  {name:11}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all of these:")
    names = parser.parse_args().parts or PARTS
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}")
    rows: list[Row] = []
    with open_rig() as rig:
        for name in names:
            print(f"{name}: {PARTS[name].__doc__}", file=sys.stderr)
            for row in PARTS[name](rig):
                print(f"  {row.name}: {row.measured} {row.verdict}", file=sys.stderr)
                rows.append(row)
    print(markdown(rows))
    sys.exit(not all(row.met for row in rows))


main()
