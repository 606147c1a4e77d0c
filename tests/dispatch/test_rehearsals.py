"""The simulator's answers never stand in for a real provider's."""

import os
import sys

import pytest

import panoptes
from panoptes import Engine, InputError
from panoptes.study.log_writer import LogWriter
from panoptes.study.logs import Logs
from tests.providers.canned import good, serving
from tests.support.studies import PRICED, UNLIMITED, lines, make_study

MODEL = f"max_tokens = 100\n{UNLIMITED}\n{PRICED}"
CODEBOOK = 'version = "1"\ncodes.choice = { question = "Which?", values = ["Yes", "No"] }\n'


@pytest.fixture
def real():
    """A server that is not the simulator. `use()` points `lab` at it."""
    with serving() as server:
        server.use = lambda: os.environ.update(LAB_BASE_URL=server.url)
        server.calls = lambda: sum(bool(seen.body) for seen in server.seen)
        yield server


def origins(study):
    return panoptes.tidy(study).origin.tolist()


@pytest.mark.parametrize("rehearsed", [4, 10])
def test_a_real_run_buys_every_answer_and_has_the_whole_cap(sim, real, tmp_path, rehearsed):
    study = make_study(tmp_path, 10, {"lab/a": MODEL}, top="budget_usd = 1")
    sim.env("lab")
    panoptes.run(study, engine=Engine(limit=2))
    assert panoptes.run(study, engine=Engine(limit=rehearsed - 2)).done == rehearsed
    real.use()
    assert (panoptes.estimate(study).to_do, panoptes.estimate(study).spent_usd) == (10, 0)
    assert panoptes.run(study, engine=Engine(confirm=lambda _: False)).bought == 0
    assert panoptes.status(study).done == rehearsed

    summary = panoptes.run(study)
    assert (summary.bought, summary.duplicates, summary.reserved_usd) == (10, 0, 0)
    assert summary.cost_usd == pytest.approx(10 * 40e-6)
    assert (origins(study), len(lines(study))) == (["live"] * 10, 10 + rehearsed)
    assert (panoptes.status(study).notices, panoptes.verify(study).problems) == ((), ())
    del os.environ["LAB_BASE_URL"]  # nothing to buy, so nothing is needed
    assert (panoptes.run(study).bought, real.calls()) == (0, 10)


def test_a_run_that_is_refused_leaves_the_rehearsal_as_it_was(sim, tmp_path):
    study = make_study(tmp_path, 3, {"openai/a": MODEL})
    sim.env("openai")
    panoptes.run(study)
    del os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        panoptes.run(study)
    assert panoptes.status(study).done == 3


def test_the_simulator_adds_nothing_to_a_model_that_has_real_answers(sim, real, tmp_path):
    study = make_study(tmp_path, 10, {"lab/a": MODEL})
    real.use()
    panoptes.run(study, engine=Engine(limit=4))
    sim.env("lab")
    summary = panoptes.run(study)
    assert (summary.ended, summary.problems[0].cause) == ("failed", "rehearsal")
    assert (summary.done, panoptes.status(study).done, origins(study)) == (4, 4, ["live"] * 4)
    real.use()
    assert panoptes.run(study).bought == 6


def test_a_standing_writer_takes_the_real_answers(sim, real, tmp_path):
    study = make_study(tmp_path / "study", 3, {"lab/a": MODEL})
    sim.env("lab")
    panoptes.run(study)
    writer = LogWriter(Logs(study))
    assert len(writer.logged("responses")) == 3
    real.use()
    panoptes.run(study, engine=Engine(limit=1))
    assert len(writer.logged("responses")) == 1


def test_a_rehearsed_coder_and_a_rehearsed_stop_do_not_stand_in_either(sim, real, tmp_path):
    judge = f'[coders.judge]\nmodel = "lab/judge"\n{MODEL}\n'
    primary = '[analysis]\nprimary = [{ outcome = "choice=Yes", effect = "n" }]\n'
    top = f'epochs = 30\ncodebook = "codebook.toml"\n{judge}{primary}'
    study = make_study(tmp_path, 2, {"lab/a": MODEL}, top=top)
    (study / "codebook.toml").write_text(CODEBOOK)
    sim.env("lab")
    sim.configure(answer_chars=None)
    assert panoptes.run(study, precision=0.5).planned < 60
    real.use()
    real.reply(good("chat", '{"choice": "Yes"}'))
    assert panoptes.estimate(study).to_do == panoptes.run(study).bought == 60
    assert panoptes.status(study).notices == ()

    sim.env("lab")
    panoptes.code_auto(study)
    real.use()
    assert panoptes.estimate_coding(study).to_do == panoptes.code_auto(study).runs[0].bought == 60


def test_a_gateway_replays_a_rehearsal_to_a_rehearsal_alone(sim, real, tmp_path):
    ask = (
        "import os, urllib.request as web\n"
        "url, key = os.environ['LAB_BASE_URL'] + '/chat/completions', os.environ['LAB_API_KEY']\n"
        """body = b'{"model": "m", "messages": [{"role": "user", "content": "Hi"}]}'\n"""
        "web.urlopen(web.Request(url, body, {'x-api-key': key}))"
    )

    def replayed():
        served = panoptes.serve_gateway(tmp_path / "calls", [sys.executable, "-c", ask])
        assert served.exit_code == 0
        return served.replayed

    (tmp_path / "calls").mkdir()
    (tmp_path / "calls/study.toml").write_text('[models.m]\nmodel = "lab/m"\n')
    sim.env("lab")
    assert [replayed(), replayed()] == [0, 1]
    real.use()
    assert ([replayed(), replayed()], real.calls()) == ([0, 1], 1)


def test_a_simulated_model_beside_a_real_one_is_not_pooled_with_it(sim, real, tmp_path):
    study = make_study(tmp_path, 3, {"sim/toy": MODEL, "lab/a": MODEL})
    real.use()
    panoptes.run(study, models=["toy"])
    assert origins(study) == ["simulated"] * 3
    assert panoptes.run(study).complete
    assert origins(study) == ["live"] * 3
    assert "3 from the simulator" in panoptes.status(study).notices[0]
