"""A name under `[analysis] sampled` or `cluster` that the study lacks."""

import numpy as np
import pandas as pd
import pytest

import panoptes
from panoptes.dataset.checks import check
from panoptes.dataset.snapshot import load_snapshot
from tests.analysis.studies import crossed, imported, table_of

pytestmark = pytest.mark.slow

MISSPELT = ['sampled = ["itme"]', 'cluster = "itme"']


def declare(root, setting):
    """Add a setting to the study's `[analysis]`."""
    path = root / "study.toml"
    text = path.read_text(encoding="utf-8")
    if "[analysis]\n" not in text:
        text += "\n[analysis]\n"
    path.write_text(text.replace("[analysis]\n", f"[analysis]\n{setting}\n"), encoding="utf-8")


@pytest.fixture
def clear_study(tmp_path):
    """`tone` clearly moves the choice, `form` clearly does not, and people clearly differ."""
    table = crossed(model="m", item=range(40), tone="xy", form="pq", place="z", epoch=range(2))
    table["value"] = np.where(table.tone == "x", "YES", "NO")
    people = {"tone": ["x", "y"], "outcome": "choice=YES", "estimate": [0.2, 0.8], "n": 500}
    pd.DataFrame(people).to_csv(tmp_path / "people.csv", index=False)
    options = {"factors": ["item", "tone", "form", "place"], "codes": {"choice": "value"}}
    settings = '[analysis]\nreference = "people.csv"\n'
    return imported(tmp_path, table, settings=settings, coder="ann", **options)


@pytest.mark.parametrize("setting", [*MISSPELT, 'cluster = "place"'])
def test_the_report_is_written_and_cannot_tell(clear_study, setting):
    before = table_of(panoptes.report(clear_study), "findings")
    assert {"moved", "no_clear_effect"} <= set(before.verdict)
    assert "reference" in set(before.factor[before.verdict == "moved"])

    declare(clear_study, setting)
    made = panoptes.report(clear_study)
    findings = table_of(made, "findings")
    assert set(findings.factor) == set(before.factor)
    assert set(findings.verdict) == {"cannot_tell"}
    assert set(findings.cause) == {"unknown units"}
    fix = 'Did you mean "item"' if setting in MISSPELT else 'cannot cluster by "place"'
    assert all(fix in text and "study.toml" in text for text in findings.text)
    assert any(fix in warning for warning in made.warnings)
    for name in ("effects", "rates"):
        table = table_of(made, name)
        assert table.estimate.notna().any()
        assert table.low.isna().all()
    assert len(panoptes.tidy(clear_study)) == 320
    panoptes.export(clear_study, clear_study / "package.zip")


def test_a_cluster_given_to_the_command_takes_the_place_of_a_misspelt_one(clear_study):
    declare(clear_study, MISSPELT[0])
    assert "moved" in set(
        table_of(panoptes.report(clear_study, cluster="item"), "findings").verdict
    )


@pytest.mark.parametrize("setting", MISSPELT)
def test_the_commands_that_buy_refuse(tmp_path, setting):
    root = tmp_path / "study"
    panoptes.init(root)
    declare(root, setting)
    for command in (panoptes.run, panoptes.freeze, lambda root: panoptes.power(root, 0.2)):
        with pytest.raises(panoptes.InputError, match=r'"itme" is not a factor.*unknown-unit'):
            command(root)
    assert not (root / "logs" / "responses.jsonl").exists()


def test_a_factor_that_an_import_brought_is_no_problem(clear_study):
    declare(clear_study, 'sampled = ["item"]')
    assert check(load_snapshot(clear_study), "code") == []


def test_a_misspelt_name_stops_coding_too(clear_study):
    declare(clear_study, MISSPELT[1])
    assert [one.code for one in check(load_snapshot(clear_study), "code")] == ["unknown-unit"]
