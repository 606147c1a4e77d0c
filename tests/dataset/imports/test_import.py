import json

import pytest

from panoptes.api.studies import import_responses
from panoptes.core.errors import InputError
from panoptes.dataset.snapshot import load_snapshot
from panoptes.study.folder import open_study
from panoptes.study.log_writer import open_writer
from panoptes.study.logs import LockedError
from tests.generation.studies import MODEL, answer_all, grid, write
from tests.support.logs import failures_in, records_in

HEADER = "model,dose,response\n"
ROWS = ["m,007,A\n", "m,007,B\n", "m,007,A\n", "m,7,None\n", "n,007,1.10\n"]


def logged(root):
    records = (answer.record for answer in load_snapshot(root / "study").answers)
    return [(r.model, *r.params.values(), r.epoch, r.response) for r in records]


def test_repeats_become_epochs_in_a_study_that_is_made_for_them(tmp_path, bring):
    done = bring(HEADER + "".join(ROWS))
    assert (done.added, done.models, done.factors) == (5, {"m": 4, "n": 1}, {"dose": 2})
    assert logged(tmp_path) == [
        ("m", "007", 0, "A"),
        ("m", "007", 1, "B"),
        ("m", "007", 2, "A"),
        ("m", "7", 0, "None"),
        ("n", "007", 0, "1.10"),
    ]
    assert {r.origin for r in records_in(open_study(tmp_path / "study").logs)} == {"imported"}


def test_importing_again_adds_only_what_is_new_however_the_file_was_sorted(tmp_path, bring):
    bring(HEADER + "".join(ROWS))
    assert bring(HEADER + "".join(ROWS)).added == 0
    other = (HEADER + "m,007,A\n" + "".join(sorted(ROWS))).replace(",", ";")
    done = bring(other, "other.csv", skip_known=True)
    assert (done.added, done.already_there) == (1, 5)
    assert logged(tmp_path)[-1] == ("m", "007", 3, "A")
    assert not list(failures_in(open_study(tmp_path / "study").logs))


def test_text_is_kept_exactly_and_other_line_endings_make_no_new_answer(tmp_path, bring):
    bring('model,prompt,response\nm,"Why\r\nnot?"," =a\r\n""b"" "\n')
    assert logged(tmp_path) == [("m", 0, ' =a\r\n"b" ')]
    assert bring('model,prompt,response\nm,"Why\nnot?"," =a\n""b"" "\n').added == 0


def test_with_no_factors_each_prompt_is_a_vignette(tmp_path, bring):
    bring("model,prompt,response\nm,P,a\nm,Q,b\nm,P,c\n")
    assert logged(tmp_path) == [("m", 0, "a"), ("m", 0, "b"), ("m", 1, "c")]


def test_flags_map_the_columns(tmp_path, command):
    (tmp_path / "a.tsv").write_text("Pilot\n\nQ No\tRep\tAsked\t Reply \tnote\n1\t3.0\tP\tR\t\n")
    flags = ["--model", "m", "--response-column", "reply", "--prompt-column", "Asked"]
    flags += ["--epoch-column", "rep", "--factors", "item=Q No", "--family", "pilot"]
    args = ("import", tmp_path / "study", tmp_path / "a.tsv", *flags)
    assert "Would import 1 answer." in command(*args, "--dry-run").stdout
    assert not (tmp_path / "study").exists()
    command(*args)
    (record,) = records_in(open_study(tmp_path / "study").logs)
    assert (record.vignette_id, record.params, record.epoch) == ("pilot-1", {"item": "1"}, 3)
    assert (record.model, record.prompt, record.response) == ("m", "P", "R")


def test_imports_sit_beside_a_studys_own_answers_with_its_types(tmp_path, bring):
    answer_all(write(tmp_path / "study", 'template = "{{ Late }}"\nfactors.Late = [true]'), "live")
    bring("model,late,response\nold,TRUE,Yes\n")
    found = load_snapshot(tmp_path / "study").answers
    assert [(a.name, a.record.params) for a in found] == [
        ("a", {"Late": True}),
        ("old", {"Late": True}),
    ]


@pytest.mark.parametrize(
    ("model", "counting", "causes"),
    [("old", ["old"], ["simulated"]), ("sim/b", ["a", "sim/b"], [])],
)
def test_real_imports_never_pool_with_the_simulators_answers(
    tmp_path, bring, model, counting, causes
):
    answer_all(write(tmp_path / "study", 'template = "{{ late }}"\nfactors.late = [true]'))
    bring(f"model,late,response\n{model},TRUE,Yes\n")
    snapshot = load_snapshot(tmp_path / "study")
    assert [answer.name for answer in snapshot.answers] == counting
    assert [group.cause for group in snapshot.superseded] == causes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("model,reply\nm,a\n", {}, 'row 1: there is no column "response".*--response-column'),
        ("response\na\n", {}, "--model NAME"),
        (HEADER, {}, "no rows"),
        (HEADER + "m,1,a\n,1,b\n", {}, "row 3, model: this is empty"),
        (HEADER + "m,1,a\nm,1\n", {}, 'row 3: the row ends before the column "response"'),
        (HEADER + "m,1,a\nm,,b\n", {}, '"dose" is empty in row 3.*--factors'),
        (HEADER + "m,1,a\nm,,b\n", {"factors": ["dose"]}, "row 3, dose: this is empty"),
        (HEADER + "".join(f"m,{n},a\n" for n in range(30)), {}, "differs in every row"),
        (HEADER + "m,1,a\n", {"factors": ["does"]}, 'Did you mean "dose"'),
        (HEADER + "m,1,a\n", {"factors": ["model"]}, "is taken"),
        (HEADER + "m,1,a\n", {"model": "x"}, "names its own models"),
        (HEADER + "all,1,a\n", {}, '"all" cannot name a model'),
        ("model,epoch,response\nm,first,a\n", {}, 'row 2, epoch: "first" is not a whole number'),
        ("model,epoch,response\nm,0,a\nm,0,b\n", {}, "row 3: row 2 has the same"),
    ],
)
def test_a_bad_file_is_explained_and_changes_nothing(tmp_path, bring, text, options, message):
    with pytest.raises(InputError, match=message):
        bring(text, **options)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model,dose,epoch,response\nm,1,0,new\nm,7,0,other\n", "row 3: the study has another"),
        ("model,response\nm,None\n", r"other columns \(dose\)"),
        ("model,dose,prompt,response\nm,7,P,None\n", r"than these \(dose, prompt\)"),
    ],
)
def test_a_file_at_odds_with_the_log_changes_nothing(tmp_path, bring, text, message):
    bring(HEADER + "".join(ROWS))
    with pytest.raises(InputError, match=message):
        bring(text)
    assert len(logged(tmp_path)) == 5


@pytest.mark.parametrize("empty", ["null", '""', '" "'])
def test_an_empty_response_is_a_failure_or_an_answer_as_the_user_says(tmp_path, bring, empty):
    text = f'{{"model": "m", "response": "A"}}\n{{"model": "m", "response": {empty}}}\n'
    with pytest.raises(InputError, match=r"row 2: the response is empty.*--empty failed"):
        bring(text, "a.jsonl")
    assert bring(text, "a.jsonl", empty="answer", dry_run=True).added == 2
    done = bring(text, "a.jsonl", empty="failed")
    assert (done.added, done.failed, logged(tmp_path)) == (1, 1, [("m", 0, "A")])
    assert bring(text, "a.jsonl", empty="failed").failed == 0


@pytest.mark.parametrize("second", ["m,Low,B\n", "M,low,B\n"])
def test_a_second_spelling_of_a_level_or_a_model_is_refused(bring, second):
    bring(HEADER + "m,low,A\n")
    with pytest.raises(InputError, match=r'has both "(Low|M)" and "(low|m)"'):
        bring(HEADER + second, "second.csv")


def test_an_import_goes_through_the_writers_lock(tmp_path, bring):
    bring(HEADER + ROWS[0])
    with open_writer(open_study(tmp_path / "study").logs), pytest.raises(LockedError):
        bring(HEADER + ROWS[1])
    assert len(logged(tmp_path)) == 1


def test_another_studys_log_comes_in_unchanged_and_keeps_its_models_apart(tmp_path, bring):
    models = MODEL + '[models.warm]\nmodel = "sim/a"\noptions = { temperature = 1 }'
    answer_all(write(tmp_path / "source", grid(2), models=models))
    text = (tmp_path / "source/logs/responses.jsonl").read_text()
    assert bring(text.rstrip("\n"), "log.jsonl").added == 4
    assert bring(text, "log.jsonl").added == 0
    assert (tmp_path / "study/logs/responses.jsonl").read_text() == text
    names = [answer.name for answer in load_snapshot(tmp_path / "study").answers]
    assert names == ["sim/a", "sim/a", "sim/a (2)", "sim/a (2)"]


def test_logged_answers_that_the_specs_do_not_ask_for_are_pointed_out(tmp_path):
    answer_all(write(tmp_path / "source", grid(3)))
    write(tmp_path / "study", grid(2))
    done = import_responses(tmp_path / "study", tmp_path / "source/logs/responses.jsonl")
    assert "do not ask for 1 answer," in done.warnings[0]
    assert len(logged(tmp_path)) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [({"v": 2}, "newer Panoptes"), ({"prompt": "x"}, "its hash"), ({"epoch": "x"}, "damaged")],
)
def test_a_log_with_a_bad_line_is_refused(tmp_path, bring, change, message):
    answer_all(write(tmp_path / "source", grid(2)))
    first, second = (tmp_path / "source/logs/responses.jsonl").read_text().splitlines()
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        bring(f"{first}\n{json.dumps(json.loads(second) | change)}\n", "log.jsonl")


def test_swapped_arguments_are_explained(tmp_path, command):
    (tmp_path / "a.csv").write_text(HEADER)
    assert "comes first" in command("import", tmp_path / "a.csv", tmp_path, code=2).stderr
