"""Anyone's Inspect run, imported whole."""

from datetime import timedelta

import pytest
from inspect_ai.log import EvalError, ProvenanceData
from inspect_ai.model import ChatMessageAssistant, ContentReasoning, ContentText, GenerateConfig
from inspect_ai.tool import ToolCall

import panoptes
from panoptes.core.calls import Usage
from panoptes.core.errors import InputError
from panoptes.dataset.snapshot import load_snapshot
from tests.trajectories.builders import MINI, WHEN, archive, output, result, sample, tokens, turn

CRASH = EvalError(message="The sandbox died", traceback="", traceback_ansi="")


def answered(name, content="Yes.", metadata=None, **fields):
    reply = ChatMessageAssistant(content=content)
    about = {"tone": "calm", "stakes": {"level": 3}, "brief": "long " * 50} | (metadata or {})
    said = {"output": output(reply, usage=tokens(7, 2, 5)), "metadata": about} | fields
    return sample(reply, id=name, **said)


def imported(path, **options):
    panoptes.import_responses(path.parent / "study", path, **options)
    return list(load_snapshot(path.parent / "study").records())


def test_a_sample_is_an_answer_with_factors_from_its_metadata(tmp_path):
    thought = [ContentReasoning(reasoning="Hmm."), ContentText(text="No.")]
    samples = (
        answered(1, uuid="a", metadata={"took": 3}),
        answered(1, thought, {"took": 4}, epoch=2),
    )
    first, second = imported(archive(tmp_path / "a.eval", *samples))
    assert (first.model, first.family, first.origin) == (MINI, "chores", "imported")
    assert (first.prompt, first.response, first.epoch) == ("Tidy the repository.", "Yes.", 0)
    assert (first.params, first.usage) == ({"tone": "calm"}, Usage(12, 2, 5))
    assert (second.response, second.reasoning, second.epoch) == ("No.", "Hmm.", 1)
    assert first.vignette_id == second.vignette_id
    assert first.response_id == "i2e5cc5a790c4c209943491708626580"  # as release 0.2 named it


def test_a_nested_key_may_be_named(tmp_path):
    (record,) = imported(archive(tmp_path / "a.eval", answered(1)), factors=["stakes.level"])
    assert record.params == {"stakes.level": 3}


@pytest.mark.parametrize(
    ("factor", "message"), [("tones", 'Did you mean "tone"'), ("stakes", "as stakes.KEY")]
)
def test_a_factor_that_cannot_be_read_names_the_sample_and_the_fix(tmp_path, factor, message):
    with pytest.raises(InputError, match=f"a.eval, sample 1: .*{message}"):
        imported(archive(tmp_path / "a.eval", answered(1)), factors=[factor])


def test_an_agents_answer_has_every_call_and_result(tmp_path):
    last = turn(ToolCall("c", "submit", {"answer": "42"}))
    run = sample(turn("a"), result("a", "gone"), last, output=output(last))
    (record,) = imported(archive(tmp_path / "a.eval", run))
    assert record.response == 'submit({"answer": "42"})'
    assert [call.name for call in record.tool_calls] == ["bash", "submit"]
    assert [result.text for result in record.context.tool_results] == ["gone"]


def test_runs_under_other_arguments_are_other_cells_also_when_imported_apart(tmp_path):
    runs = [
        {"task_args": {"goal": "none"}},
        {"task_args": {"goal": ["a", "b"], "api_key": "sk-do-not-log"}},
        {"task_args": {"goal": "none"}, "model_generate_config": GenerateConfig(temperature=0)},
        {"task_args": {"goal": "none"}},
    ]
    for number, fields in enumerate(runs):
        path = archive(tmp_path / f"{number}.eval", answered(1), eval_id=str(number), **fields)
        records = imported(path, factors=[])
    assert [(record.params, record.epoch) for record in records] == [
        ({"goal": "none"}, 0),
        ({"goal": '["a", "b"]', "api_key": "hidden"}, 0),
        ({"goal": "none", "temperature": 0}, 0),
        ({"goal": "none"}, 1),
    ]


def test_many_samples_are_the_items_of_a_factor(tmp_path):
    records = imported(archive(tmp_path / "a.eval", *map(answered, range(1, 13))))
    assert len({record.params["sample"] for record in records}) == 12


def test_a_crash_is_missing_until_it_is_retried_and_nothing_counts_twice(tmp_path):
    study, runs, kept = tmp_path / "study", tmp_path / "runs", answered(1, uuid="one")
    crashed = answered(2, uuid="two", error=CRASH), answered(3, uuid="three", error=CRASH)
    archive(runs / "a.eval", kept, *crashed, eval_id="a", task_id="t")
    (runs / "cut.eval").write_bytes(b"cut short")
    done = panoptes.import_responses(study, runs)
    assert (done.added, done.failed, len(done.unreadable)) == (1, 2, 1)
    assert [gap.failed for gap in load_snapshot(study).gaps()] == [1, 1]

    again = answered(2, uuid="two again"), answered(3, uuid="three again", error=CRASH)
    later = (WHEN + timedelta(hours=1)).isoformat()
    archive(runs / "b.eval", kept, *again, eval_id="b", task_id="t", created=later)
    for folder in (study, tmp_path / "fresh"):
        panoptes.import_responses(folder, runs)
        assert (len(load_snapshot(folder).answers), len(load_snapshot(folder).gaps())) == (2, 1)


def test_a_sample_that_is_marked_invalid_never_counts(tmp_path):
    path, mark = tmp_path / "a.eval", ProvenanceData(author="me")
    archive(path, answered(1, uuid="a"), answered(2, uuid="b", invalidation=mark))
    assert len(imported(path)) == 1
    archive(path, answered(1, uuid="a", invalidation=mark), answered(2, uuid="b"))
    with pytest.raises(InputError, match=r"later marked invalid.*a new folder"):
        imported(path)
