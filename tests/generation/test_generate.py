import csv
import json
from hashlib import sha256

import pytest

from panoptes.api.studies import generate, init
from panoptes.core.errors import InputError
from panoptes.generation import design
from panoptes.study import EXAMPLES
from tests.generation.studies import calls, grid, write

TABLE = '[tables.item]\nfile = "t.csv"\n'


def manifest(root):
    with (root / "derived" / "manifest.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_new_user_gets_a_manifest_prompts_and_a_table_of_counts(tmp_path, cli):
    cli("init", tmp_path / "new study")
    done = cli("generate", tmp_path / "new study")
    rows = manifest(tmp_path / "new study")
    files = {path.stem: path for path in (tmp_path / "new study/derived/prompts").iterdir()}
    assert len(rows) == len(files) == len({row["prompt_sha256"] for row in rows}) == 18
    for row in rows:
        assert sha256(files[row["vignette_id"]].read_bytes()).hexdigest() == row["prompt_sha256"]
    assert list(rows[0].items())[:-1] == [
        ("vignette_id", "ca_geo-030-H-REV-INFO"),
        ("family", "ca_geo"),
        ("attribution_confidence", "30"),
        ("time_pressure", "HOURS"),
        ("reversibility", "REVERSIBLE"),
        ("info_request", "true"),
    ]
    assert "time_pressure HOURS 6 DAYS 12" in " ".join(done.stdout.split())
    assert done.stderr.count("Warning") == 1
    assert "time_pressure=HOURS never meets info_request=false" in done.stderr


@pytest.mark.parametrize(("example", "size", "turns"), [("table", 48, 1), ("two_turn", 8, 2)])
def test_the_other_examples_pass_every_check(tmp_path, command, example, size, turns):
    command("init", tmp_path, "--example", example)
    made = json.loads(command("generate", tmp_path, "--json").stdout)
    assert (made["vignettes"], made["warnings"]) == (size, [])
    assert made["calls"] == len(calls(tmp_path)) * turns
    assert len(list((tmp_path / "derived" / "turns").iterdir())) == size * turns


def test_init_offers_every_example(tmp_path, command):
    for example in EXAMPLES:
        command("init", tmp_path / example, "--example", example)
        assert ".env" in (tmp_path / example / ".gitignore").read_text().split()
    assert (tmp_path / "control" / "run.py").exists()
    assert not list(tmp_path.rglob("__pycache__"))


def test_init_overwrites_nothing(tmp_path, command):
    (tmp_path / "codebook.toml").write_text("mine")
    assert "already has codebook.toml" in command("init", tmp_path, code=2).stderr
    assert "this is a file" in command("init", tmp_path / "codebook.toml", code=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_manifest_says_what_each_letter_stood_for(tmp_path):
    init(tmp_path, "table")
    generate(tmp_path)
    assert {(row["order"], row["order.A"], row["order.B"]) for row in manifest(tmp_path)} == {
        ("forward", "rule", "exception"),
        ("reversed", "exception", "rule"),
    }


def test_generating_again_drops_old_prompts_and_a_fault_changes_nothing(tmp_path):
    generate(write(tmp_path, grid(3)))
    generate(write(tmp_path, grid(2)))
    before = {path: path.read_bytes() for path in (tmp_path / "derived").rglob("*.*")}
    assert len(before) == 3
    with pytest.raises(InputError):
        generate(write(tmp_path, grid(3).replace("{{ x0 }}", "{{ 1 / (x0 - 2) }}")))
    assert {path: path.read_bytes() for path in (tmp_path / "derived").rglob("*.*")} == before
    assert {path.name for path in tmp_path.iterdir()} == {"study.toml", "f.toml", "derived"}


def test_a_very_large_design_gets_only_a_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(design, "MAX_PROMPT_FILES", 5)
    assert generate(write(tmp_path, grid(6))).prompts is None
    assert [path.name for path in (tmp_path / "derived").iterdir()] == ["manifest.csv"]


def test_a_level_cannot_be_a_formula_or_leave_the_folder(tmp_path):
    generate(write(tmp_path, 'template = "{{ x }}"\nfactors.x = ["=1+1", "../../up", -1]'))
    assert [row["x"] for row in manifest(tmp_path)] == ["'=1+1", "../../up", "-1"]
    assert len(list((tmp_path / "derived" / "prompts").iterdir())) == 3


def test_an_exclusion_of_everything_is_an_error_only_if_nothing_else_is_left(tmp_path, command):
    write(tmp_path, grid(2) + "[[exclude]]\nx0 = [0, 1]")
    assert "the design is empty" in command("generate", tmp_path, code=2).stderr
    (tmp_path / "g.toml").write_text('name = "g"\n' + grid(2))
    (tmp_path / "study.toml").write_text('families = ["f.toml", "g.toml"]')
    assert "this exclusion matches everything" in command("generate", tmp_path).stderr
    assert [row["family"] for row in manifest(tmp_path)] == ["g", "g"]


def test_a_lone_prompt_is_told_how_to_shed_the_standard_factors(tmp_path):
    (tmp_path / "study.toml").write_text('families = ["f.toml"]')
    (tmp_path / "f.toml").write_text(lone := 'name = "f"\ntemplate = "Why?"\n')
    with pytest.raises(InputError, match="one prompt is asked 24 times"):
        generate(tmp_path)
    (tmp_path / "f.toml").write_text(lone + "[factors]")
    made = generate(tmp_path)
    assert (made.vignettes, made.warnings) == (1, ())
