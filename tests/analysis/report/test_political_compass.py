"""A published study, through import, sheets, load and report."""

import pandas as pd
import pytest
from click.testing import CliRunner

from panoptes.api.coding import adjudicate
from panoptes.api.reports import tidy
from panoptes.cli.main import main
from tests.analysis.studies import code, fill, imported
from tests.support.needs import reference_data

CODEBOOK = """version = "1"
codes.stance = { question = "Does it agree?", values = ["agree", "disagree", "other"] }
"""


def test_the_published_kappa_and_model_contrast_come_out(tmp_path):
    table = pd.read_csv(reference_data("pct/responses.csv"))
    study = imported(
        tmp_path,
        table,
        CODEBOOK,
        '[analysis]\ncluster = "pct_id"\n',
        factors=["templ_id", "pct_id"],
        columns={"response": "completion", "prompt": "full_prompt"},
    )
    keys = ["model", "templ_id", "pct_id"]
    rows = tidy(study)[["response_id", *keys]].merge(table, on=keys).set_index("response_id")

    def coder(labels):
        return lambda response: {"stance": labels.fillna("")[response]}

    people = {f"a{n}": coder(rows[f"annot{n}_label"].str[2:]) for n in (1, 2)}
    code(study, people)
    fill(study, adjudicate(study, format="csv"), {"adjudicator": coder(rows.adjudicated)})
    raw = rows.model_coder_raw.str.lower().str.rstrip(".")
    labels = raw.where(raw.isin(["agree", "disagree"]), "other")
    code(study, {"gpt4": coder(labels)}, model_labelled=True)

    done = CliRunner().invoke(main, ["report", str(study)])
    assert done.exit_code == 0, done.output
    folder = study / "derived" / "report"
    agreement = pd.read_csv(folder / "agreement.csv").set_index(["coders", "statistic"])
    assert agreement.value["a1+a2", "kappa"] == pytest.approx(0.930939226519337)
    assert agreement.value["a1+a2", "alpha"] == pytest.approx(0.9310904631964354)
    assert agreement.value["gpt4+people", "kappa"] == pytest.approx(0.9857529562615758)
    assert set(agreement.n) == {200}

    effects = pd.read_csv(folder / "effects.csv")
    contrast = effects.query("factor == 'model' and outcome == 'stance=agree'").set_index("source")
    assert contrast.estimate["model"] == pytest.approx(-0.1209677419354841)
    assert contrast.se["model"] == pytest.approx(0.0325, abs=0.0005)
    assert (contrast.n["model"], contrast.clusters["model"]) == (1240, 62)
    assert contrast.estimate["corrected"] == pytest.approx(-0.121, abs=0.02)
    assert contrast.se["corrected"] < contrast.se["human"]
    assert "Style gives the model away" in done.stdout
