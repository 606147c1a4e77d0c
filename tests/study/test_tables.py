import csv
import datetime
import io
import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from panoptes.core.errors import InputError
from panoptes.study.table_reader import read_table
from panoptes.study.tables import inert, write_csv
from tests.support.needs import program

HEADER = ["item_id", "text", "n"]
BODY = [["007", 'Two; "odd",\nlines\t|', "1.10"], ["b", "None", ""], ["c", " é ", "1,5"]]
EXPECTED = [dict(zip(HEADER, row, strict=True)) for row in BODY]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(tmp_path, text, *args, name="t.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / name, *args, **options)


@pytest.mark.parametrize("required", [(), ("item_id",), ("N", "text")])
@pytest.mark.parametrize(
    "text",
    [
        saved([HEADER, *BODY]),
        saved([HEADER, *BODY], delimiter=";", lineterminator="\n").rstrip("\n"),
        saved([HEADER, *BODY], delimiter="\t"),
        saved([HEADER, *BODY], delimiter="|"),
        "\ufeff" + saved([HEADER, *BODY], quoting=csv.QUOTE_ALL),
        "sep=;\n" + saved([HEADER, *BODY], delimiter=";"),
        "Items, as of May\n\n" + saved([HEADER, *BODY], delimiter=";"),
        saved([["Items", "", ""], ["Saved", "May"], [], HEADER, *BODY]),
        saved([[], HEADER, ["", " ", ""], BODY[0], [], *BODY[1:], ["", "", ""]]),
        saved([[" Item ID\u00a0", "TEXT ", "N"], *BODY]),
        saved([["", *HEADER, ""], *([n, *row, ""] for n, row in enumerate(BODY))]),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, text, required):
    assert [row.cells for row in read(tmp_path, text, required).rows] == EXPECTED


def test_a_space_after_every_separator_is_not_part_of_the_text(tmp_path):
    assert read(tmp_path, 'id, text\n1, "a, b"\n2, c\n').rows[0]["text"] == "a, b"
    assert read(tmp_path, "id,text\n1, a\n").rows[0]["text"] == " a"


def test_decimal_commas_do_not_pass_for_separators(tmp_path):
    assert read(tmp_path, "a;b\n1,5;x\n2,5;y\n").rows[0].cells == {"a": "1,5", "b": "x"}


cells = st.text(st.sampled_from('ab ,;\t|"\n'), max_size=6)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path_factory, rows, separator):
    body = [[str(number), *row] for number, row in enumerate(rows)]
    text = saved([HEADER, *body], delimiter=separator)
    table = read(tmp_path_factory.getbasetemp(), text, ["item_id"])
    assert [list(row.cells.values()) for row in table.rows] == body


def test_a_workbook_is_read_from_the_sheet_with_the_columns(tmp_path):
    book = Workbook()
    book.active.append(["Read me first", "please"])
    sheet = book.create_sheet("Data")
    for row in ([], ["Items"], HEADER, *BODY, [3.0, True, datetime.date(2026, 1, 2)]):
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", ["item_id"])
    typed = {"item_id": "3", "text": "true", "n": "2026-01-02"}
    assert [row.cells for row in table.rows] == [*EXPECTED, typed]
    assert [row.number for row in table.rows] == [4, 5, 6, 7]
    with pytest.raises(InputError, match=r'no sheet "Date". Did you mean "Data"'):
        read_table(tmp_path / "t.xlsx", sheet="Date")


def test_json_lines_keep_the_spelling_of_their_values(tmp_path):
    lines = [json.dumps(EXPECTED[0]), "", '{"Item ID": 8, "n": 1.10, "tags": [1], "text": null}']
    first, second = read(tmp_path, "\ufeff" + "\r\n".join(lines), ["item_id"], name="t.jsonl").rows
    assert first.cells == EXPECTED[0] | {"tags": ""}
    assert second.cells == {"item_id": "8", "n": "1.10", "tags": "[1]", "text": ""}
    assert second.number == 3


def test_the_nan_that_python_writes_is_a_missing_value(tmp_path):
    (row,) = read(tmp_path, '{"score": NaN, "ok": true}', name="t.jsonl").rows
    assert row.cells == {"score": "", "ok": "true"}


def test_a_long_cell_and_unrelated_repeated_columns_are_read(tmp_path):
    table = read(tmp_path, f"id,x,x\n{'a' * 200_000},1,2\n", ["id"], optional=[])
    assert len(table.rows[0]["id"]) == 200_000


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", 'Title\n\nid,text\n1,"a\nb"\n\n1 ,c\n', 'row 6, id: the id "1" is also in row 4'),
        ("t.csv", "id,text\n1,a\nSource: ours\n", "row 3: .* delete it if it is a note"),
        ("t.csv", "id,text\n,a\n", "row 2, id: the id is empty"),
        ("t.csv", "Title\nid,txt\n1,a\n", 'row 2: there is no column "text". Did you mean "txt"'),
        ("t.csv", "id,text,Text\n1,a,b\n", 'row 1: two columns are named "Text"'),
        ("t.csv", "id,text\n1,a, b\n2,c, d\n", "row 2: the row has 3 cells"),
        ("t.csv", "id,text,\n1,a,\n2,c, d,e\n", "row 3: the row has 4 cells"),
        ("t.csv", 'id,text\n1,a\n2,"b\n3,c\n', "row 3: the double quotes"),
        ("t.csv", "id,text\n1,café".encode("cp1252"), "not UTF-8.*CSV UTF-8"),
        ("t.csv", "id,text\n1,a".encode("utf-16"), "not UTF-8"),
        ("t.csv", "\n \n", "the table is empty"),
        ("t.xlsx", "id,text\n1,a\n", "not a workbook"),
        ("t.parquet", "[]", "JSON Lines"),
        ("t.jsonl", '{"id": 1, "text": "a"}\n{"id": 2', "row 2: this is not a JSON object"),
        ("t.jsonl", '{"id": 1, "text": "a"}\n{"id": 2}', 'row 2: there is no column "text"'),
    ],
)
def test_a_fault_is_named_with_its_row(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, ["id", "text"], name=name).by_id("id")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+A1", "@SUM(A1)", " =1", "\tx", "\n=1"])
def test_a_formula_is_made_inert(text):
    assert inert(text) == "'" + text


def test_a_written_table_keeps_numbers_and_plain_text(tmp_path):
    write_csv(tmp_path / "t.csv", ["=a", "b"], [["-1.5", -2], [None, float("nan")], [True, "é"]])
    assert (tmp_path / "t.csv").read_bytes().decode() == "'=a,b\r\n-1.5,-2\r\n,\r\ntrue,é\r\n"


@pytest.mark.parametrize("ending", ["xlsx", "ods"])
def test_a_merged_cell_is_named_as_such_and_is_filled_only_on_request(tmp_path, ending):
    book = Workbook()
    for row in (["Items"], ["id", "group"], ["a", "old"], ["b"], ["c"], ["d", "young"], ["e"]):
        book.active.append(row)
    for cells in ("A1:B1", "B3:B5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    if ending == "ods":
        office = program("soffice", "libreoffice", get="install LibreOffice Calc")
        flags = [f"-env:UserInstallation={tmp_path.as_uri()}/office", "--headless", "--convert-to"]
        subprocess.run([office, *flags, "ods", "t.xlsx"], cwd=tmp_path, check=True)
    table = read_table(tmp_path / f"t.{ending}", ["id"])
    assert [row["group"] for row in table.rows] == ["old", "", "", "young", ""]  # prompts stay
    named = [row["id"] for row in table.rows if "merged into row 3" in table.where(row, "Group")]
    assert named == ["b", "c"]
    assert [row["group"] for row in table.unmerged().rows] == ["old", "old", "old", "young", ""]
