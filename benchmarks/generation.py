"""How fast a design becomes calls, beside a bare loop that only renders and hashes.

    python benchmarks/generation.py [CELLS]

Each shape runs in a process of its own. Times are CPU seconds, and memory is the process's peak.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from hashlib import sha256
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from jinja2.sandbox import SandboxedEnvironment

from panoptes.generation.plan import plan
from panoptes.study.folder import open_study

PREAMBLE = "A scenario of an ordinary length, which every vignette shares. " * 8
WITH_ITEM = PREAMBLE + "{{ item.text }}"
TABLE = 'tables.item.file = "items.csv"'
BARE_CELLS = 50_000


def template(factors: int) -> str:
    return PREAMBLE + " ".join(f"Its measure {n} is {{{{ f{n} }}}}." for n in range(factors))


def family(sizes: list[int], top: str = "") -> str:
    levels = "\n".join(f"f{n} = {list(range(size))}" for n, size in enumerate(sizes))
    return f'name = "bench"\n{top}\ntemplate = "{template(len(sizes))}"\n[factors]\n{levels}\n'


def sweep(text: str, epochs: int, rows: int = 0) -> tuple[int, float, float, float]:
    with TemporaryDirectory() as name:
        root = Path(name)
        (root / "bench.toml").write_text(text, encoding="utf-8")
        study = f'families = ["bench.toml"]\nepochs = {epochs}\n[models.a]\nmodel = "sim/a"\n'
        (root / "study.toml").write_text(study, encoding="utf-8")
        with (root / "items.csv").open("w", encoding="utf-8") as table:
            table.write("id,text\n")
            table.writelines(
                f"item{row},The particulars of case number {row}.\n" for row in range(rows)
            )
        (source,) = plan(open_study(root))
        calls = source.cells()
        next(calls)
        first = time.process_time()  # since the process began, imports included
        assert 1 + sum(1 for _ in calls) == source.size
        each = (time.process_time() - first) / source.size
    scale = 1e6 if sys.platform == "darwin" else 1e3
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / scale
    return source.size, first, each * 1e6, peak_mb


def bare() -> float:
    render = SandboxedEnvironment().from_string(template(6)).render
    names = [f"f{n}" for n in range(6)]
    start = time.process_time()
    for _, levels in zip(range(BARE_CELLS), product(range(10), repeat=6), strict=False):
        sha256(render(dict(zip(names, levels, strict=True))).encode()).hexdigest()
    return (time.process_time() - start) / BARE_CELLS * 1e6


def main() -> None:
    cells = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    shapes = {
        "many epochs": (family([5, 2, 2]), cells // 20),
        "10,000 vignettes": (family([10] * 4), cells // 10_000),
        "many vignettes": (family([cells // 10**5, *[10] * 5]), 1),
        "a long table": (family([10], TABLE).replace(PREAMBLE, WITH_ITEM), 1, cells // 10),
        "a sample of 10^10": (family([10] * 10, f"sample = {cells}"), 1),
    }
    baseline = bare()
    print(f"{'shape':20}{'cells':>10}{'first call':>12}{'per cell':>11}{'/ bare':>8}{'peak':>9}")
    for name, shape in shapes.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            size, first, each, peak = pool.submit(sweep, *shape).result()
        ratio = each / baseline
        print(f"{name:20}{size:>10,}{first:>10.1f} s{each:>8.1f} us{ratio:>8.2f}{peak:>6.0f} MB")
    print(f"{'bare Jinja + SHA-256':42}{baseline:>8.1f} us")


if __name__ == "__main__":
    main()
