"""Imports of tables as survey tools, R, pandas and spreadsheets save them, and of a second file."""

import json
from contextlib import nullcontext

import pytest
from openpyxl import Workbook

from panoptes.api.studies import import_responses
from panoptes.core.errors import InputError
from panoptes.study.folder import open_study
from tests.support.logs import records_in

CLEAN = [({"tone": "calm"}, "Wait."), ({"tone": "urgent"}, "Act.")]
QUALTRICS = """ResponseId,tone,response
Response ID,tone,What would you do?
"{""ImportId"":""_recordId""}","{""ImportId"":""tone""}","{""ImportId"":""QID1""}"
R_1,calm,Wait.
R_2,urgent,Act.
"""


def logged(root):
    return [(r.params, r.response) for r in records_in(open_study(root / "study").logs)]


def workbook(path, rows):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("text", "factors", "warning"),
    [
        (QUALTRICS, ["tone"], None),
        (",tone,response\n0,calm,Wait.\n1,urgent,Act.\n", None, None),
        ("Unnamed: 0,tone,response\n0,calm,Wait.\n1,urgent,Act.\n", None, None),
        ("tone,response\ncalm,Wait.\ntone,response\nurgent,Act.\n", None, None),
        (
            '"","tone","response"\n"1","calm","Wait."\n"2","calm",NA\n"3","urgent","Act."\n',
            None,
            "1 row (row 3) with no answer: NA is R's mark",
        ),
        ("tone,response\ncalm,Wait.\ncalm,#DIV/0!\nurgent,Act.\n", None, "#DIV/0! is a spread"),
        ("tone,response,n\ncalm,Wait.,1\nurgent,Act.,2\nTotal,,3\n", ["tone"], "row 4: this looks"),
    ],
)
def test_what_is_no_answer_stays_out_of_the_log(tmp_path, bring, text, factors, warning):
    warnings = bring(text, model="m", factors=factors).warnings
    assert logged(tmp_path) == CLEAN
    assert [warning in one for one in warnings] == ([True] if warning else [])


def test_a_workbooks_failed_formula_is_no_empty_answer(tmp_path):
    rows = [["tone", "response"], ["calm", "Wait."], ["calm", "#DIV/0!"], ["urgent", "Act."]]
    done = import_responses(tmp_path / "study", workbook(tmp_path / "a.xlsx", rows), model="m")
    assert (logged(tmp_path), "#DIV/0!" in done.warnings[0]) == (CLEAN, True)


def test_the_text_na_is_an_answer_where_r_quoted_it(tmp_path, bring):
    assert bring('"model","response"\n"m","NA"\n').warnings == ()
    assert logged(tmp_path) == [({}, "NA")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("X,response\n1,a\n2,b\n", '"x" looks like the row index'),
        ("tone,response\n#REF!,a\n", "row 2, tone: #REF! is a spreadsheet's error"),
    ],
)
def test_a_doubtful_factor_stops_the_import(bring, text, message):
    with pytest.raises(InputError, match=message):
        bring(text, model="m")


def test_half_a_character_is_replaced_as_in_a_live_answer(tmp_path, bring):
    bring('{"model": "m", "response": "Cut \\ud83d"}', "a.jsonl")
    assert logged(tmp_path) == [({}, "Cut \ufffd")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_never_guessed(tmp_path, command, encoding):
    (tmp_path / "a.csv").write_bytes("model,response\nm,Café\n".encode(encoding))
    args = "import", tmp_path / "study", tmp_path / "a.csv"
    assert "--encoding cp1252" in command(*args, code=2).stderr
    assert 'no encoding "excel"' in command(*args, "--encoding", "excel", code=2).stderr
    command(*args, "--encoding", encoding)
    assert logged(tmp_path) == [({}, "Café")]


def test_a_table_that_was_saved_again_as_a_workbook_adds_nothing(tmp_path, bring):
    bring("model,dose,late,response\nm,0.50,TRUE,1.10\nm,007,FALSE,15%\n", "a.csv")
    rows = [["model", "dose", "late", "response"], ["m", 0.5, True, 1.1], ["m", 7, False, 0.15]]
    done = import_responses(tmp_path / "study", workbook(tmp_path / "a.xlsx", rows))
    assert (done.added, done.already_there) == (0, 2)


ROWS = [{"tone": "calm", "response": "Wait."}, {"tone": "urgent", "response": "Act."}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Here it is:\n```csv\ntone,response\ncalm,Wait.\nurgent,Act.\n```\nEnjoy!\n"),
        ("a.txt", "| tone | response |\n|:--|---|\n| calm | Wait. |\n| urgent | Act. |\n"),
        ("a.jsonl", "```json\n" + "\n".join(map(json.dumps, ROWS)) + "\n```"),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    ],
)
def test_a_table_from_a_chat_or_a_script_reads_like_a_clean_one(tmp_path, bring, name, text):
    bring(text, name, model="m")
    assert logged(tmp_path) == CLEAN


def test_a_fence_inside_an_answer_is_its_text(tmp_path, bring):
    bring('model,response\nm,"Run:\n```\nls\n```"\nm,```\n')
    assert logged(tmp_path) == [({}, "Run:\n```\nls\n```"), ({}, "```")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"tone": {"0": "calm"}, "response": {"0": "Wait."}}', 'orient="records"'),
        ("a.json", '[{"response": "Wait."},\n{"resp', "line 2: this is not JSON"),
        ("a.csv", "```\nresponse\nA\n```\n```\nB\n```\n", "row 5: a second Markdown fence"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_its_cause(bring, name, text, message):
    with pytest.raises(InputError, match=message):
        bring(text, name, model="m")


def test_a_folder_of_replies_is_a_table_that_can_grow(tmp_path):
    def save(number, reply):
        (tmp_path / f"replies/{number}.json").write_text(json.dumps(reply, indent=1))

    def bring():
        columns = {"response": "choices.0.message.content"}
        folders = tmp_path / "study", tmp_path / "replies"
        return import_responses(*folders, columns=columns, model="m", factors=[])

    (tmp_path / "replies").mkdir()
    with pytest.raises(InputError, match=r"no \.eval archives or \.json replies"):
        bring()
    for number in (1, 2, 10):
        save(number, {"choices": [{"message": {"content": "A"}, "finish_reason": "length"}]})
        assert bring().added == 1
    save(11, {"error": {"message": "Overloaded"}})
    assert (bring().failed, bring().failed) == (1, 0)
    records = records_in(open_study(tmp_path / "study").logs)
    assert [record.stop_reason for record in records] == ["max_tokens"] * 3
    save(12, {"choices": [{"message": {"content": {}}}]})
    with pytest.raises(InputError, match=r"12\.json, row 1, choices"):
        bring()


def test_a_response_that_a_workbook_made_a_number_is_logged_as_it_is_shown(tmp_path):
    book = Workbook()
    for row in (["model", "response"], ["m", 0.15]):
        book.active.append(row)
    for look in ("d-mmm", "0%"):
        book.active["B2"].number_format = look
        book.save(tmp_path / "a.xlsx")
        with pytest.raises(InputError, match="another format") if look != "0%" else nullcontext():
            import_responses(tmp_path / "study", tmp_path / "a.xlsx")
    assert import_responses(tmp_path / "study", tmp_path / "a.xlsx").added == 0
    assert logged(tmp_path) == [({}, "15%")]


def test_an_answer_that_a_workbook_cut_is_refused_unless_it_is_a_copy(tmp_path, bring):
    cut = workbook(tmp_path / "a.xlsx", [["model", "response"], ["m", "x" * 32_767]])
    with pytest.raises(InputError, match="a workbook cuts a cell at 32,767"):
        import_responses(tmp_path / "study", cut)
    bring("model,response\nm," + "x" * 200_000, "a.csv")
    assert import_responses(tmp_path / "study", cut).added == 0
