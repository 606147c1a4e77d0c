"""Small studies whose prompts all differ, so the simulator can tell what was paid twice."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

UNLIMITED = "limits = { requests_per_minute = 6_000_000 }"
PRICED = "price = { input = 2, output = 10 }"  # the simulator's own


def make_study(folder, cells=20, models=None, *, top="", family="", template="Question {{ n }}."):
    """`models` maps `provider/id` to the rest of its table. The id is also its name."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tables = "".join(
        f'\n[models.{model.partition("/")[2]}]\nmodel = "{model}"\n{rest}\n'
        for model, rest in (models or {"sim/a": UNLIMITED}).items()
    )
    (folder / "study.toml").write_text(f'families = ["family.toml"]\n{top}\n{tables}')
    (folder / "family.toml").write_text(
        f'name = "f"\nversion = 1\ntitle = "F"\ntemplate = {json.dumps(template)}\n{family}\n'
        f"[factors]\nn = {list(range(cells))}\n"
    )
    return folder


@pytest.fixture
def study(tmp_path):
    """A study of twenty cells for one simulated model, which has not been run."""
    return make_study(tmp_path / "study")


def stored_study(name, folder):
    """Copy a study that an earlier release wrote, from tests/release, into `folder`."""
    return shutil.copytree(Path(__file__).parents[1] / "release" / name, Path(folder, "study"))


def copy_of(study, to):
    """Copy a study that may be running, and so may rename its scratch file in mid-copy."""
    return shutil.copytree(study, to, ignore=shutil.ignore_patterns("live.new"))


def move_to_another_disk(study, to):
    """Copy a study and delete it, by another name so that a run adds no file meanwhile."""
    copy_of(study, to)
    shutil.rmtree(study.rename(study.with_name(f"deleted-{study.name}")))
    return to


def lines(study, log="responses"):
    """The whole lines of a log, as plain JSON."""
    path = Path(study) / "logs" / f"{log}.jsonl"
    content = path.read_bytes() if path.is_file() else b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]


def logged(study):
    path = Path(study) / "logs" / "responses.jsonl"
    return path.read_bytes().count(b"\n") if path.is_file() else 0


def assert_each_once(study, count):
    ids = Counter(line["response_id"] for line in lines(study))
    assert len(ids) == count
    assert set(ids.values()) == {1}
