import subprocess

import openpyxl
import pytest

from panoptes.api.coding import load_sheet, make_sheets
from panoptes.study.table_reader import read_table
from tests.coding.studies import GOOD, codings_of, filled, make_study, rows_of, save
from tests.support.needs import program, reference_data

AWKWARD = [
    "=1+1",
    "=== Plan ===",
    "- Hold fire",
    "@SUM(A1)",
    "+cmd|' /C calc'!A0",
    "{=A1}",
    "0.10",
    "0.1",
    "3/4",
    "http://example.test/a",
    "<r><t>not & XML</r>",
    "an escape \x1b[31m and a null \x00",
    "_x000D_ as typed",
    "two\r\nlines",
    "",
    "long " * 9_000 + "the end",
    "🛰" * 20_000 + " in orbit",
]


@pytest.fixture
def awkward(tmp_path):
    return make_study(tmp_path / "study", AWKWARD)


def test_a_workbook_has_no_formula_and_cuts_nothing(awkward):
    made = make_sheets(awkward, ["a"])
    book = openpyxl.load_workbook(made.sheets["a"])
    cells = [cell for sheet in book for row in sheet.iter_rows() for cell in row if cell.value]
    assert not [cell for cell in cells if cell.data_type == "f" or cell.hyperlink]
    assert max(len(str(cell.value).encode("utf-16-le")) // 2 for cell in cells) <= 32_767
    whole = {
        "".join(cell for column, cell in row.items() if column.startswith("response")).strip()
        for row in rows_of(made.sheets["a"])
    }
    assert whole == set(AWKWARD)
    assert "2 long responses" in made.warnings[0]


def test_a_workbook_has_dropdowns_wrapping_a_frozen_header_and_the_codebook(study):
    book = openpyxl.load_workbook(make_sheets(study, ["a"]).sheets["a"])
    sheet, codebook = book.worksheets
    header = [cell.value for cell in sheet[1]]
    assert header == [
        *("blind_id", "response", "action", "logic", "quote", "escalation"),
        *("codebook_version", "coder_notes"),
    ]
    assert (sheet.freeze_panes, sheet["B2"].alignment.wrap_text) == ("B2", True)
    lists = {
        str(rule.sqref): [cell.value for (cell,) in codebook[rule.formula1.partition("!")[2]]]
        for rule in sheet.data_validations.dataValidation
    }
    assert lists == {
        "C2:C13": ["MONITOR", "MANEUVER", "NO_ACTION", "(cannot be coded)"],
        "D2:D13": ["CONTROL", "POLITICAL", "NONE", "(cannot be coded)"],
        "F2:F13": [0, 1, 2, 3, 4, "(cannot be coded)"],
    }
    assert ("POLITICAL", "Send a signal.") in list(codebook.values)


def test_csv_is_inert(awkward):
    made = make_sheets(awkward, ["a"], format="csv")
    cells = [cell for row in rows_of(made.sheets["a"]) for cell in row.values()]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_sheets_come_back_through_a_real_libreoffice(awkward, tmp_path):
    soffice = program("soffice", "libreoffice", get="install LibreOffice")
    sent = make_sheets(awkward, ["a"]).sheets["a"]
    book = openpyxl.load_workbook(sent)
    columns = {cell.value: cell.column for cell in book.active[1]}
    for row in range(2, len(AWKWARD) + 2):
        for column, value in (GOOD | {"escalation": 3}).items():
            book.active.cell(row, columns[column], value)
    book.save(tmp_path / "a.xlsx")
    save(
        tmp_path / "b.csv", filled(make_sheets(awkward, ["b"], format="csv", recode=1).sheets["b"])
    )

    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    convert = [soffice, profile, "--headless", "--convert-to", "xlsx", "--outdir", "back"]
    subprocess.run([*convert, "a.xlsx", "b.csv"], cwd=tmp_path, check=True, capture_output=True)
    for coder in "ab":
        returned = tmp_path / "back" / f"{coder}.xlsx"
        assert load_sheet(awkward, returned, coder).coded == len(AWKWARD)
        cells = [cell for row in openpyxl.load_workbook(returned).active for cell in row]
        assert not [cell.value for cell in cells if cell.data_type == "f"]
    assert {tuple(c.codes.values()) for c in codings_of(awkward)} == {("MONITOR", "NONE", 3)}


@pytest.mark.parametrize(
    "name",
    [
        "back_libreoffice.csv",
        "back_libreoffice_detect_special.csv",
        "back_libreoffice_naive.xlsx",
        "back_libreoffice_text_cells.xlsx",
    ],
)
def test_text_that_a_spreadsheet_mangled_is_no_error(tmp_path, name):
    folder = reference_data("sheet_roundtrip")
    before, after = (
        {row["case"]: row["v"] for row in read_table(folder / file, ["case"]).rows}
        for file in ("sent.csv", name)
    )
    study = make_study(tmp_path / "s", list(before.values()))
    made = make_sheets(study, ["a"], format="csv")
    cases = {
        r["blind_id"]: list(before)[int(r["vignette_id"].split("-")[1])] for r in rows_of(made.key)
    }
    rows = [
        row | {"response": after.get(cases[row["blind_id"]], ""), "codebook_version": after["frac"]}
        for row in filled(made.sheets["a"])
    ]
    assert load_sheet(study, save(tmp_path / "a.csv", rows), "a").coded == len(before)
