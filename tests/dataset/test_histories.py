"""A turn counts only with the history that its model saw, also where logs were joined."""

import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

import panoptes
from panoptes.core.calls import ModelResponse
from panoptes.dispatch.executor import record_of
from tests.generation.studies import calls, write

START = datetime(2026, 1, 1, tzinfo=UTC)
RELEASES = pytest.mark.parametrize("release", ["0.1", "0.2", "now"])
REACTING = pytest.mark.parametrize("more", ["", 'repeat = "1"'], ids=["scripted", "match"])


def family(second="Sure?", more=""):
    return f'template = "Go?"\n{more}\nfollow_ups = ["{second}", "So?"]\n[factors]'


def converse(study, texts, run, release="now", minute=0):
    """Return the lines of one copy's conversation, as some release would have written them."""
    (cell,), log, found = calls(study), {}, []
    for turn, text in enumerate(texts):
        record = record_of(
            cell.remaining(log).call, ModelResponse(text, "end", None, simulated=True), run
        )
        record = msgspec.structs.replace(record, run_at=START + timedelta(minutes=minute + turn))
        log[record.response_id] = record
        line = msgspec.to_builtins(record)
        older = {
            "0.1": ["sha256", "parent_sha256", "parent_id"],
            "0.2": ["sha256", "parent_sha256"],
        }
        found.append(
            {key: value for key, value in line.items() if key not in older.get(release, ())}
        )
    return found


def log(study, *lines):
    (study / "logs").mkdir(exist_ok=True)
    (study / "logs/responses.jsonl").write_text("".join(json.dumps(one) + "\n" for one in lines))


def shown(study):
    return [answer.response for one in panoptes.show(study) for answer in one.answers]


@RELEASES
@REACTING
def test_the_conversation_that_got_furthest_counts_whole(tmp_path, release, more):
    write(tmp_path, family(more=more))
    ann = converse(tmp_path, ["A", "Yes"], "ann", release)
    bob = converse(tmp_path, ["B", "Yes", "Done"], "bob", release)
    for lines in ([*ann, *bob], [*bob, *ann]):
        log(tmp_path, *lines)
        assert shown(tmp_path) == ["B", "Yes", "Done"]
        assert set(panoptes.tidy(tmp_path).run_at) == {
            START + timedelta(minutes=n) for n in range(3)
        }
        assert (panoptes.status(tmp_path).duplicates, panoptes.run(tmp_path).bought) == (0, 0)
        assert panoptes.verify(tmp_path).problems == ()


@RELEASES
@REACTING
def test_a_run_goes_on_from_the_answers_that_the_specs_still_ask_for(tmp_path, release, more):
    ann = converse(write(tmp_path, family("Really?", more)), ["A", "A1", "A2"], "ann", release)
    bob = converse(write(tmp_path, family("Sure?", more)), ["B", "B1"], "bob", release, minute=9)
    log(tmp_path, *ann, *bob)
    assert panoptes.run(tmp_path).bought == 1
    assert shown(tmp_path)[:2] == ["B", "B1"]
    assert (len(shown(tmp_path)), panoptes.status(tmp_path).superseded) == (3, 2)


@REACTING
@pytest.mark.parametrize("first", ["lost", "another"])
def test_turns_whose_history_is_lost_do_not_count_and_can_be_bought_again(tmp_path, first, more):
    write(tmp_path, family(more=more))
    ann, bob = converse(tmp_path, ["A"], "ann"), converse(tmp_path, ["B", "B1"], "bob", minute=9)
    log(tmp_path, *ann * (first == "another"), bob[1])
    panoptes.run(tmp_path)
    assert "B1" not in shown(tmp_path)
    assert panoptes.status(tmp_path).models["a"].ended_early == 1
    (problem,) = panoptes.verify(tmp_path).problems
    assert "it follows an answer that is not in the log" in problem
    assert panoptes.verify(tmp_path, set_aside=True).problems == ()
    panoptes.run(tmp_path)
    assert len(shown(tmp_path)) == 3
    assert "B1" not in shown(tmp_path)


def test_an_old_turn_that_could_follow_either_answer_is_shown_after_neither(tmp_path):
    write(tmp_path, family())
    ann, bob = (
        converse(tmp_path, ["A"], "ann", "0.2"),
        converse(tmp_path, ["B", "B1"], "bob", "0.2"),
    )
    log(tmp_path, *ann, bob[0], bob[1] | {"run_id": "later"})
    assert shown(tmp_path) == ["A"]
    assert "follow another answer" in " ".join(panoptes.status(tmp_path).notices)


@pytest.mark.parametrize("edit", [{"response": "No"}, {"stop_reason": "refusal"}])
def test_verify_catches_an_answer_that_was_edited_by_hand(tmp_path, edit):
    first, *rest = converse(write(tmp_path, family()), ["Yes", "Yes", "Yes"], "ann")
    log(tmp_path, first | edit, *rest)
    (problem,) = panoptes.verify(tmp_path).problems
    assert "line 1: its answer does not match its sha256" in problem
    assert len(panoptes.verify(tmp_path, set_aside=True).notes) == 3  # its later turns go with it
    assert panoptes.run(tmp_path).bought == 3
