"""Opt-in: `ca_geo` on a real model, at any server that speaks all three APIs."""

import signal

import pytest

from panoptes.api.studies import init
from tests.support.needs import wait_for
from tests.support.studies import assert_each_once, lines, logged

APIS = ("messages", "chat", "responses")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("engine", [[], ["--workers=2"]], ids=["embedded", "fleet"])
def test_ca_geo_is_interrupted_and_resumed_on_a_real_model(real_model, rig, tmp_path, cli, engine):
    init(study := tmp_path / "study")
    (study / "study.toml").write_text(
        'families = ["ca_geo.toml"]\n[pools.server]\nconcurrency = 2\n'
        + "".join(
            f'[models.{api}]\nmodel = "{real_model}"\napi = "{api}"\n'
            'max_tokens = 16\npool = "server"\n'
            for api in APIS
        )
    )
    first = rig.panoptes("run", study, *engine)
    wait_for(lambda: logged(study) >= 6, "the first answers", timeout=900)
    first.send_signal(signal.SIGINT)
    first.exits(3)
    assert logged(study) < 54

    cli("run", study, *engine)
    assert_each_once(study, 54)
    assert {(line["api"], line["origin"]) for line in lines(study)} == {(a, "live") for a in APIS}
    assert all(line["usage"]["input_tokens"] > 100 for line in lines(study))
    assert not lines(study, "failures")
    cli("verify", study)
