"""A model is stopped early when its prompts or its answers are being cut off."""

import os

import pytest

import panoptes
from panoptes.core.calls import ModelSpec, Request, Usage, dialogue
from panoptes.dispatch.retries import cut_prompt_error
from tests.providers.canned import good, serving
from tests.support.studies import lines, logged, make_study

FEW_AT_ONCE = "limits = { requests_per_minute = 600_000, concurrency = 4 }"
PROSE = "The committee met on Tuesday, and nobody could agree about the harbour. "


@pytest.fixture
def server():
    with serving() as server:
        os.environ["LAB_BASE_URL"] = server.url
        yield server


def reply(text, finish="stop", tokens=(10, 2)):
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
    choice = {"finish_reason": finish, "message": {"content": text}}
    return good("chat", choices=[choice], usage=usage)


def edit(study, old, new):
    path = study / "study.toml"
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("blank", ["", "<think>Let me see, on the one hand"])
def test_a_model_whose_answers_are_blank_stops_until_it_has_more_tokens(server, tmp_path, blank):
    def act(handler):
        is_cut = handler.body["model"] == "thinker" and handler.body["max_tokens"] < 1500
        handler.say(reply(blank, "length", (10, 1024)) if is_cut else reply("Yes."))

    server.act = act
    study = make_study(tmp_path, 60, {"lab/thinker": FEW_AT_ONCE, "lab/other": FEW_AT_ONCE})
    summary = panoptes.run(study)
    (problem,) = summary.problems
    assert (summary.ended, problem.name, summary.models["other"].done) == ("failed", "thinker", 60)
    assert ("max_tokens = 8192" in problem.fix, summary.models["thinker"].done < 25) == (True, True)
    assert (panoptes.run(study).ended, logged(study)) == ("failed", summary.bought)
    edit(study, "limits", "max_tokens = 8192\nlimits")
    assert panoptes.run(study).ended == "complete"


def test_a_pilot_that_is_all_blank_says_so_and_allow_goes_on(server, tmp_path):
    server.reply(reply("", "length", (10, 1024)))
    study = make_study(tmp_path, 12, {"lab/a": FEW_AT_ONCE})
    assert panoptes.run(study, engine=panoptes.Engine(limit=2)).ended == "failed"
    edit(study, "families", 'allow = ["blank-answers"]\nfamilies')
    assert panoptes.run(study).ended == "complete"


def test_a_few_blanks_and_answers_that_are_merely_cut_off_stop_nothing(server, tmp_path):
    def act(handler):
        text = "" if "0." in handler.body["messages"][-1]["content"] else "Yes, because"
        handler.say(reply(text, "length", (10, 1024)))

    server.act = act
    assert panoptes.run(make_study(tmp_path, 60, {"lab/a": FEW_AT_ONCE})).ended == "complete"


def test_the_reply_to_a_cut_prompt_is_no_answer_and_is_bought_once_it_fits(server, tmp_path):
    study = make_study(tmp_path, 30, {"lab/a": FEW_AT_ONCE}, template="{{ n }} " + PROSE * 600)
    server.reply(reply("Yes.", tokens=(4096, 2)))
    summary = panoptes.run(study)
    assert (summary.ended, logged(study), len(server.seen) < 15) == ("failed", 0, True)
    assert "context length" in summary.problems[0].fix
    assert {line["maybe_billed"] for line in lines(study, "failures")} == {True}
    edit(study, "families", 'allow = ["cut-prompt"]\nfamilies')
    assert panoptes.run(study, engine=panoptes.Engine(limit=1)).bought == 1
    edit(study, 'allow = ["cut-prompt"]', "")
    server.reply(reply("Yes.", tokens=(9000, 2)))
    assert panoptes.run(study).ended == "complete"


@pytest.mark.parametrize(
    ("turns", "counted", "is_cut"),
    [
        ([PROSE * 600], 4096, True),
        ([PROSE * 600], 7200, False),  # a token for each word
        (["委员会星期二开会" * 4000], 4096, True),
        (["委员会星期二开会" * 4000], 16_000, False),
        (["x" * 200_000], 2048, True),
        (["x" * 200_000], 25_000, False),
        ([("-" * 79 + "\n" + " " * 40 + "x\n") * 500], 2000, False),
        (["1 " * 5000], 2500, False),  # by a server that divides the characters by four
        (["Well?", f"<think>{PROSE * 600}</think>Yes.", "Why?"], 300, False),
        ([PROSE * 600], 0, False),
    ],
)
def test_only_a_count_that_no_tokenizer_could_give_is_a_cut(turns, counted, is_cut):
    request = Request(ModelSpec("lab/a"), dialogue(*turns))
    assert bool(cut_prompt_error(request, Usage(counted, 1))) == is_cut
