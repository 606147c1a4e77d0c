"""Caching is on wherever it saves money, judged by the bill of a simulator that has caches."""

import json

import pytest

import panoptes
from tests.support.studies import UNLIMITED, lines, make_study

PRICE = "price = { input = 2, output = 0, cache_read = 0.2, cache_write = 2.5 }"
CLAUDE, GPT = "anthropic/claude", "openai/gpt-6"
RULES = "Rule. " * 1334  # 2,000 tokens
SHARED, OWN = f'system = "{RULES}"', f'system = "{{{{ n }}}}. {RULES}"'
ROUND = "Round {{ round }} of game {{ n }}."

pytestmark = pytest.mark.sim(
    "anthropic",
    "openai",
    price={"input": 2, "output": 0, "cache_read": 0.2, "cache_write": 2.5},
    answer_chars=100,
    latency=0.02,
)


@pytest.fixture
def claude_study(tmp_path):
    def make(cells, family, template="Question {{ n }}.", model=CLAUDE, more="", top=""):
        models = {model: f"{UNLIMITED}\n{PRICE}\nmax_tokens = 50\n{more}"}
        return make_study(tmp_path / "s", cells, models, top=top, family=family, template=template)

    return make


def share_paid(sim):
    """Return the input's bill, as a share of what it would be with no cache."""
    stats = sim.stats()
    return stats["bill_usd"] / (stats["input_tokens"] * 2e-6)


@pytest.mark.parametrize("model", [CLAUDE, GPT])
@pytest.mark.parametrize(
    ("family", "template"),
    [
        (f"{SHARED}\nrepeat = 20", ROUND),
        (f"{OWN}\nrepeat = 20\n[players.a]\n[players.b]", "You are {{ player }}. " + ROUND),
        ("repeat = 20", "{% if round == 1 %}" + RULES + "{% endif %}" + ROUND),
    ],
)
def test_a_long_game_pays_under_a_third_and_the_estimate_knows(
    sim, claude_study, model, family, template
):
    folder = claude_study(2, family, template, model)
    expected = panoptes.estimate(folder).expected_usd
    summary = panoptes.run(folder)
    assert share_paid(sim) < 0.22
    assert summary.cost_usd == pytest.approx(sim.stats()["bill_usd"])
    assert expected == pytest.approx(summary.cost_usd, rel=0.2)


def test_a_system_prompt_that_cells_share_is_written_once_however_many_start_together(
    sim, claude_study
):
    panoptes.run(claude_study(30, SHARED))
    assert (sim.stats()["cache_write_tokens"], sim.stats()["cache_read_tokens"]) == (
        2001,
        29 * 2001,
    )


def test_a_long_prompt_is_read_by_its_later_epochs(sim, claude_study):
    panoptes.run(claude_study(5, "", "{{ n }}. " + RULES, top="epochs = 3"))
    assert share_paid(sim) == pytest.approx((1.25 + 0.1 + 0.1) / 3, abs=0.01)


@pytest.mark.parametrize("model", [CLAUDE, GPT])
@pytest.mark.parametrize(
    ("cells", "family", "more", "engine"),
    [
        (5, OWN, "", {}),
        (1, SHARED, "", {}),
        (5, SHARED, "", {"limit": 1}),
        (5, f"{SHARED}\nrepeat = 3", "cache = false", {}),
    ],
)
def test_nothing_is_written_that_would_not_be_read(
    sim, claude_study, model, cells, family, more, engine
):
    panoptes.run(
        claude_study(cells, family, model=model, more=more), engine=panoptes.Engine(**engine)
    )
    assert sim.stats()["paid"]
    assert sim.stats()["cache_write_tokens"] == sim.stats()["cache_read_tokens"] == 0


def test_a_conversations_last_turn_only_reads(sim, claude_study):
    folder = claude_study(1, "repeat = 3", RULES + ROUND)
    panoptes.run(folder)
    usages = [line["usage"] for line in lines(folder)]
    assert [usage["cache_write_tokens"] > 0 for usage in usages] == [True, True, False]
    assert usages[2]["cache_read_tokens"] == usages[1]["input_tokens"]


def test_a_player_with_no_history_caches_only_its_system_prompt(sim, claude_study):
    panoptes.run(
        claude_study(1, f"{SHARED}\nrepeat = 3\n[players.a]\nhistory = false", RULES + ROUND)
    )
    assert (sim.stats()["cache_write_tokens"], sim.stats()["cache_read_tokens"]) == (2001, 4002)


def test_a_batch_has_no_marks_unless_its_spec_asks(sim, claude_study):
    panoptes.run(claude_study(3, SHARED), engine=panoptes.Engine(batch=True))
    assert sim.stats()["cache_write_tokens"] == 0
    panoptes.run(claude_study(6, SHARED, more="cache = true"), engine=panoptes.Engine(batch=True))
    assert sim.stats()["cache_write_tokens"] == 2001


def test_caching_changes_no_id_and_marks_no_other_server(sim, claude_study):
    sim.env("lab", "messages")
    sim.configure(record=True)
    panoptes.run(claude_study(3, SHARED, more="cache = false"))
    assert panoptes.run(claude_study(3, SHARED)).bought == 0
    panoptes.run(claude_study(3, SHARED, model="lab/m", more='api = "messages"'))
    assert "cache_control" not in json.dumps(sim.recorded())
