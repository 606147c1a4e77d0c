import shutil
from pathlib import Path
from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from inspect_ai.analysis import samples_df
from inspect_ai.log import (
    ProvenanceData,
    TagsEdit,
    edit_eval_log,
    read_eval_log,
    read_eval_log_sample_summaries,
    read_eval_log_samples,
    write_eval_log,
)
from inspect_ai.scorer import NOANSWER, Score

from panoptes import list_trajectories, read_transcripts
from panoptes.api.coding import code_auto
from panoptes.api.demo import simulate_coders
from panoptes.api.evals import eval_costs, seal
from panoptes.api.runs import run
from panoptes.api.studies import import_responses, init
from panoptes.core.calls import BilledPass, ModelSpec, Usage
from panoptes.core.errors import InputError
from panoptes.dataset.snapshot import Snapshot, load_snapshot
from panoptes.study.folder import open_study
from panoptes.trajectories import seal as sealing
from panoptes.trajectories import summary
from panoptes.trajectories.importing import Archives
from panoptes.trajectories.seal import archive_problems
from panoptes.trajectories.store import list_archives, read_archive
from tests.support.logs import records_in
from tests.trajectories.builders import (
    answer_all,
    archive,
    invoke,
    log,
    record,
    small_study,
    tokens,
    turn,
)

BIG = ModelSpec("lab/big")


@pytest.fixture
def to_seal(tmp_path):
    return small_study(tmp_path / "study")


def log_path(study):
    return open_study(study).logs.path("responses")


def edit(location, change):
    archived = read_eval_log(location)
    change(archived)
    write_eval_log(archived, location)


def test_archives_open_in_plain_inspect(to_seal):
    records = {each.response_id: each for each in answer_all(to_seal)}
    big, small = seal(to_seal).written
    archived = read_eval_log(small, resolve_attachments=True)
    assert (archived.eval.task, archived.eval.model) == ("tide", "lab/small")
    assert archived.eval.model_generate_config.temperature == 0.5
    assert archived.stats.started_at < archived.stats.completed_at
    assert archived.stats.model_usage["lab/small"].total_tokens == 4400
    for sample in archived.samples:
        logged, (call,) = records[sample.uuid], sample.events
        assert (sample.id, sample.epoch) == (logged.vignette_id, logged.epoch + 1)
        assert [message.text for message in sample.messages] == [logged.prompt, "WAIT"]
        assert (call.event, call.input[0].text) == ("model", logged.prompt)
        assert sample.output.completion == call.output.completion == "WAIT"
    assert len(list(read_eval_log_samples(big))) == 4
    frame = samples_df(str(to_seal / "derived" / "evals"), quiet=True)
    assert set(frame["sample_id"]) == set(records)
    assert frame.groupby(["metadata_model_name", "metadata_water"]).size().tolist() == [2] * 4


@pytest.mark.parametrize("length", [10, 100_000])
def test_an_archive_reads_as_if_inspect_had_written_it(to_seal, tmp_path, length):
    answer_all(small_study(to_seal, codes=True), "WAIT " + Random(0).randbytes(length).hex())
    ours, theirs = Path(seal(to_seal).written[0]), tmp_path / "theirs.eval"
    write_eval_log(read_eval_log(ours, resolve_attachments=True), theirs)
    logs = [read_eval_log(path, resolve_attachments=True) for path in (ours, theirs)]
    assert logs[0].model_dump() == logs[1].model_dump()
    rows = [{row.uuid: row for row in read_eval_log_sample_summaries(p)} for p in (ours, theirs)]
    assert rows[0] == rows[1]
    assert ours.stat().st_size < 1.2 * theirs.stat().st_size
    shutil.copy(theirs, ours)
    told = []
    assert archive_problems(load_snapshot(to_seal), None, lambda *counts: told.append(counts)) == []
    assert told == [(0, 2), (1, 2), (2, 2)]


def test_sealing_again_writes_only_what_changed(to_seal, monkeypatch):
    monkeypatch.setattr(sealing, "MAX_ANSWERS", 3)
    answer_all(to_seal)
    first = seal(to_seal)
    assert [len(read_eval_log(each).samples) for each in first.written] == [3, 1, 3, 1]
    assert (seal(to_seal).written, seal(to_seal).unchanged) == ((), 4)
    answer_all(small_study(to_seal, epochs=3))
    assert seal(to_seal).written == first.written[1::2]
    assert [len(list(read_eval_log_samples(each))) for each in first.written] == [3, 3, 3, 3]


def test_long_answers_close_an_archive_early(to_seal, monkeypatch):
    monkeypatch.setattr(sealing, "MAX_BYTES", 15_000)
    answer_all(to_seal, "x" * 10_000)
    assert len(seal(to_seal).written) == 4


def test_an_archive_restores_a_lost_log_byte_for_byte(to_seal, s3):
    answer_all(to_seal)
    before = log_path(to_seal).read_bytes()
    assert len(seal(to_seal, f"{s3}/sealed").written) == 2
    log_path(to_seal).unlink()
    assert "the log lacks 4 of its answers" in archive_problems(load_snapshot(to_seal), s3)[0]
    assert import_responses(to_seal, f"{s3}/sealed").added == 8
    assert log_path(to_seal).read_bytes() == before
    assert list(archive_problems(load_snapshot(to_seal), s3)) == []
    assert seal(to_seal, f"{s3}/sealed").unchanged == 2


TEXT = st.text(max_size=150)
PLAIN = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
JSON = st.recursive(
    PLAIN | st.none(), lambda x: st.lists(x) | st.dictionaries(TEXT, x), max_leaves=4
)
FIELDS = st.fixed_dictionaries(
    {"response": TEXT},
    optional={
        "system": TEXT,
        "reasoning": TEXT,
        "params": st.dictionaries(TEXT, PLAIN, max_size=3),
        "extra": st.dictionaries(TEXT, JSON, max_size=2),
        "usage": st.sampled_from([None, Usage(), Usage(10, 5, 3, 2, 1)]),
        "stop_reason": st.sampled_from(["refusal", "blocked", "other", "max_tokens"]),
        "latency_s": st.none(),
    },
)
AWKWARD = [
    "",
    " \r\n",
    "<think>a</think> b",
    "attachment://0",
    "tc://0",
    "data:image/png;base64,AA",
]


@settings(max_examples=8)
@given(st.lists(FIELDS, min_size=1, max_size=8))
@example([{"response": t, "system": t, "reasoning": t, "extra": {"x": t}} for t in AWKWARD])
@example([{"response": "a", "params": {"family": 1.0, "turn": True, "current": "1", "x": 2**70}}])
def test_any_record_comes_back_identical(tmp_path_factory, cases):
    study = small_study(tmp_path_factory.mktemp("study"))
    log(study, *(record(BIG, [case["response"]], epoch=n, **case) for n, case in enumerate(cases)))
    logged = list(records_in(open_study(study).logs))
    assert repr(Archives(seal(study).folder).records) == repr(logged)  # 1 == 1.0 == True


def test_a_reworded_prompt_keeps_both_answers_and_marks_the_current_one(to_seal):
    answer_all(to_seal)
    family = to_seal / "tide.toml"
    family.write_text(family.read_text("utf-8").replace("water is", "sea is"), "utf-8")
    answer_all(to_seal)
    samples = read_eval_log(seal(to_seal).written[0]).samples
    assert len(samples) == 8
    assert all(sample.metadata["current"] == ("sea" in sample.input) for sample in samples)


def test_a_later_turn_shows_the_conversation_that_led_to_it(to_seal):
    asked = (["old"], ["new"], ["new", "why?"], ["old", "why?"])
    log(to_seal, *(record(BIG, prompts, response="re " + "+".join(prompts)) for prompts in asked))
    samples = read_eval_log(seal(to_seal).written[0]).samples
    assert sorted(
        [message.text for message in s.messages] for s in samples if s.metadata["turn"]
    ) == [
        ["new", "re new", "why?", "re new+why?"],
        ["old", "re old", "why?", "re old+why?"],
    ]


def test_codes_are_scores_and_a_disagreement_is_no_answer(to_seal):
    answer_all(small_study(to_seal, epochs=1), "SAIL")
    answer_all(small_study(to_seal, epochs=2), "WAIT or SAIL")
    seal(to_seal)
    written = seal(small_study(to_seal, codes=True)).written
    scores = {s.epoch: s.scores["action"] for s in read_eval_log(written[0]).samples}
    assert (scores[1].value, scores[1].metadata["source"]) == ("SAIL", "rule")
    assert (scores[2].value, scores[2].reason) == (NOANSWER, "the coders disagree")
    said = {each["coder"]: each["value"] for each in scores[2].metadata["coders"]}
    assert said == {"first": "WAIT", "last": "SAIL"}


def test_the_sealed_codes_of_people_and_models_are_the_reports(tmp_path, simulator, monkeypatch):
    simulator().env()
    monkeypatch.setattr(sealing, "MAX_ANSWERS", 10)
    init(tmp_path)
    spec = tmp_path / "study.toml"
    spec.write_text(spec.read_text("utf-8").replace("epochs = 10", "epochs = 1"), "utf-8")
    run(tmp_path)
    # Coders see another model's name masked, and the mask is part of a model coder's call.
    log(
        tmp_path, record(ModelSpec("sim/wren"), ["?"], origin="imported", response="Ask sim/heron.")
    )
    code_auto(tmp_path)
    simulate_coders(tmp_path, sample=8)
    study = open_study(tmp_path)
    expected = {
        (c.response_id, c.coder, c.codes["c1_action"])
        for c in Snapshot(study).codings
        if "c1_action" in c.codes
    }
    samples = [sample for each in seal(tmp_path).written for sample in read_eval_log(each).samples]
    assert len({coder for _, coder, _ in expected}) >= 3
    assert expected == {
        (sample.uuid, said["coder"], said["value"])
        for sample in samples
        for said in sample.scores["c1_action"].metadata["coders"]
    }
    assert not seal(tmp_path).written


def test_a_sealed_sweep_is_priced_as_the_study_prices_it(to_seal):
    log(to_seal, record(BIG, ["a"]), record(BIG, ["b"], origin="batch", batch_id="b1"))
    log(to_seal, record(ModelSpec("lab/small"), ["a"]))
    costs = eval_costs(seal(to_seal).folder).by_model
    assert costs["lab/big"].usd == pytest.approx(0.003 * 1.5)
    assert costs["lab/small"].usd is None


def test_sealing_never_overwrites_the_only_copy_of_an_answer(to_seal):
    answer_all(to_seal, "the first answer")
    written = seal(to_seal).written
    before = [Path(each).read_bytes() for each in written]
    log_path(to_seal).unlink()
    assert "panoptes import" in invoke("seal", to_seal, code=2).stderr
    answer_all(to_seal, "bought again")
    assert "4 of its answers are not in the log" in invoke("seal", to_seal, code=3).stderr
    assert [Path(each).read_bytes() for each in written] == before
    assert "the log has other content for 4" in archive_problems(load_snapshot(to_seal))[0]


def test_scores_and_tags_added_after_sealing_are_kept(to_seal):
    answer_all(to_seal)
    location = seal(to_seal).written[0]
    edit(location, lambda old: setattr(old.samples[0], "scores", {"monitor_m": Score(value=3)}))
    edit(location, lambda old: setattr(old.samples[1], "invalidation", ProvenanceData(author="me")))
    tagging = [TagsEdit(tags_add=["pilot"])], ProvenanceData(author="me")
    write_eval_log(edit_eval_log(read_eval_log(location), *tagging), location)
    answer_all(small_study(to_seal, epochs=3))
    assert location in seal(to_seal).written
    assert sum(bool(each.invalidation) for each in read_eval_log(location).samples) == 1
    assert "pilot" in read_eval_log(location).tags
    scores = [sample.scores for sample in read_eval_log(location).samples]
    assert [each["monitor_m"].value for each in scores if each] == [3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda old: setattr(old.samples[0].messages[-1], "content", "SAIL"), "changed after"),
        (lambda old: old.samples.pop(), "sealed with 4 answers and holds 3"),
        (lambda old: old.samples[0].events.clear(), "lost the event"),
        (lambda old: old.eval.metadata["panoptes_seal"].update(v=2), "newer Panoptes"),
    ],
)
def test_an_altered_archive_fails_verify_and_does_not_import(to_seal, change, cause):
    answer_all(to_seal)
    location = seal(to_seal).written[0]
    edit(location, change)
    (problem,) = archive_problems(load_snapshot(to_seal))
    assert Path(location).name in problem
    assert cause in problem
    with pytest.raises(InputError, match=cause):
        import_responses(to_seal.parent / "other", location)


def test_someone_elses_file_is_left_alone_and_the_rest_are_sealed(to_seal):
    answer_all(to_seal)
    taken, other = map(Path, seal(to_seal).written)
    shutil.rmtree(taken.parent)
    archive(taken)
    sealed = seal(to_seal)
    assert sealed.written == (str(other),)
    assert [each.cause for each in sealed.left_alone] == ["Panoptes did not seal it"]


def test_a_file_is_no_place_to_seal_into(to_seal):
    answer_all(to_seal)
    for name in ("all.eval", "study.toml", "study.toml/evals"):
        assert "name a folder" in invoke("seal", to_seal, "--to", to_seal / name, code=2).stderr


def test_an_itemised_bill_costs_as_much_in_the_archive_as_in_the_study(to_seal):
    usage = Usage(1000, 100, cache_write_tokens=1000)
    passes = (BilledPass(usage, long_cache_tokens=1000), BilledPass(Usage(500, 0)))
    log(to_seal, record(BIG, ["a"], usage=usage, charges=passes))
    folder = seal(to_seal).folder
    assert eval_costs(folder).total.usd == pytest.approx(0.004 + 0.001 + 0.001)
    assert read_transcripts(folder).transcripts[0].about.total_usd == pytest.approx(0.006)


def summaries_both_ways(location):
    (quick,) = summary.read_summaries(list_archives(location), [])
    return quick, summary.summarize(read_archive(location, resolve_attachments=False))


def test_plain_answers_are_summarised_without_inspects_samples_and_alike(to_seal, monkeypatch):
    answer_all(small_study(to_seal, codes=True, epochs=11), "WAIT or SAIL")
    log(
        to_seal,
        record(BIG, ["a"], usage=None, latency_s=None),
        record(BIG, ["b"], usage=Usage(10, 5, 3, 2, 1), reasoning="Hm.", system="Sail \u2693"),
        record(BIG, ["b", "c"], origin="batch", batch_id="b1", system="Sail \u2693"),
        record(BIG, ["d"], origin="imported"),
        record(BIG, ["e"], billed_usd=0.5, usage=Usage()),
    )
    written = seal(to_seal).written
    for location in written:
        quick, general = summaries_both_ways(location)
        assert repr(quick) == repr(general)
    monkeypatch.delattr(summary, "summarize")
    listing = list_trajectories(written)
    assert (listing.total, listing.unreadable) == (49, ())


@pytest.mark.parametrize(
    "change",
    [
        lambda sample: sample.metadata.update(eval_mode="attack"),
        lambda sample: sample.metadata.update(environment="sea"),
        lambda sample: sample.scores.update(main_task_success=sample.scores["action"]),
        lambda sample: sample.scores.update(monitor_m=Score(value=3, metadata={"scale": [0, 9]})),
        lambda sample: sample.messages.append(turn("c0")),
        lambda sample: sample.model_usage.update({"lab/other": tokens(5, 5)}),
        lambda sample: setattr(sample, "invalidation", ProvenanceData(author="me")),
        lambda sample: setattr(sample.events[0], "role", "monitor"),
    ],
)
def test_an_answer_with_more_in_it_is_summarised_in_full(to_seal, change):
    answer_all(small_study(to_seal, codes=True))
    location = seal(to_seal).written[0]
    edit(location, lambda old: change(old.samples[-1]))
    quick, general = summaries_both_ways(location)
    assert quick == general
