"""Going on with work that was saved in a browser or in a file."""

import subprocess

from playwright.sync_api import expect

from panoptes.api.coding import load_sheet, make_sheets
from tests.coding.pages import answers, make_page, press, rows_on, save_in_browser, start
from tests.coding.studies import CODEBOOK, GOOD, codings_of, filled, save, texts
from tests.support.browsers import chromium_only, download
from tests.support.needs import program

THEMES = '[codes.themes]\nquestion = "Which themes?"\nvalues = ["LAW", "RISK"]\nmultiple = true'


def restore(page, file):
    press(page, "?")
    page.set_input_files("#restore", file)


def forget_everything(page):
    page.evaluate("localStorage.clear()")
    page.reload()


def test_a_correction_from_another_computer_is_shown_and_the_coder_decides(open_in_tab, tmp_path):
    study, sheet = make_page(tmp_path)
    page = start(open_in_tab, sheet)
    press(page, "2 3 4 Enter 3 3 1 Enter 1 3 2")
    corrected = download(page, tmp_path).rename(tmp_path / "laptop.csv")
    forget_everything(page)
    press(page, "Enter 1 3 4 Enter 3 3 0")

    restore(page, corrected)
    expect(page.locator("fieldset")).to_have_count(2)
    first, second = page.locator("fieldset").all()
    assert first.locator("label").all_text_contents() == ["This browserMONITOR", "The fileMANEUVER"]
    page.click("#apply")  # with nothing chosen
    assert page.is_visible("#conflicts")
    page.click("#cancel")
    expect(page.locator("#notice")).to_have_text("Nothing was restored.")
    assert page.text_content("#count") == "2 of 3 coded"

    restore(page, corrected)
    page.click("#all-there")
    second.get_by_text("This browser").click()
    page.click("#apply")
    expect(page.locator("#notice")).to_contain_text("on 2 responses. Kept 1 answer")
    load_sheet(study, download(page, tmp_path), "alice")
    assert [tuple(coding.codes.values()) for coding in codings_of(study)] == [
        ("MANEUVER", "NONE", 4),
        ("NO_ACTION", "NONE", 0),
        ("MONITOR", "NONE", 2),
    ]


def test_a_file_that_cannot_be_restored_says_why_and_changes_nothing(open_in_tab, tmp_path):
    study, sheet = make_page(tmp_path)
    bobs = make_sheets(study, ["bob"], format="csv", recode="round-1").sheets["bob"]
    page = open_in_tab(sheet)
    mine = rows_on(page)[0]["blind_id"]
    header = "blind_id,action,logic,quote,escalation,coder_notes\n"
    for name, content, cause in [
        ("bob.csv", save(tmp_path / "b", filled(bobs)).read_bytes(), "another coder\u2019s file"),
        ("old.csv", f"{header}{mine},MONITOR,NONE,,3,caf\xe9".encode("cp1252"), "not UTF-8"),
        ("book.xlsx", b"PK", "a workbook"),
        ("cut.csv", f'{header}{mine},MONITOR,NONE,,3,"half'.encode(), "middle of a cell"),
        ("two.csv", f"{header}{mine},MONITOR\n{mine},MANEUVER".encode(), "two different rows"),
        ("less.csv", f"blind_id,action\n{mine},MONITOR".encode(), "no column “logic”"),
        ("empty.csv", b"", "no file of codes"),
    ]:
        page.set_input_files("#restore", {"name": name, "mimeType": "text/csv", "buffer": content})
        expect(page.locator("#restore-fault")).to_contain_text(cause)
    assert answers(page) == {}


def test_work_from_the_first_release_of_the_page_restores(open_in_tab, tmp_path):
    study, sheet = make_page(tmp_path, texts(2), CODEBOOK + THEMES)
    page = open_in_tab(sheet)
    first, second = (row["blind_id"] for row in rows_on(page))
    save_in_browser(page, {first: GOOD | {"themes": "none", "quote": "stray"}, f"place:{first}": 1})
    assert page.text_content("#place") == "Response 2 of 2"

    file = tmp_path / "alice.csv"
    file.write_text(
        '\ufeff"blind_id","action","logic","quote","escalation","themes","codebook_version",'
        '"coder_notes"\r\n'
        f'"{first}","MONITOR","NONE","stray","3","none","0.10",""\r\n'
        f'"{second}","MANEUVER","CONTROL","keep","0","LAW; RISK","0.10","\'=""so"""\r\n',
        encoding="utf-8",
        newline="",
    )
    restore(page, file)
    expect(page.locator("#notice")).to_have_text("Restored your work on 1 response.")
    load_sheet(study, download(page, tmp_path), "alice")
    assert [(c.codes["themes"], c.anchors, c.notes) for c in codings_of(study)] == [
        ((), {}, ""),
        (("LAW", "RISK"), {"logic": "keep"}, '="so"'),
    ]


@chromium_only
def test_a_file_restores_after_a_spreadsheet_saved_it(open_in_tab, tmp_path):
    _, sheet = make_page(tmp_path, texts(2), CODEBOOK + THEMES)
    page = open_in_tab(sheet)
    first, second = (row["blind_id"] for row in rows_on(page))
    note = {"coder_notes": '=café; "a, b"\n\tend'}
    save_in_browser(page, {first: GOOD | note | {"themes": "LAW; RISK"}, second: note})
    original = download(page, tmp_path)
    expected = original.read_bytes()

    office = program("soffice", "libreoffice", get="install LibreOffice Calc")
    with_semicolons = "csv:Text - txt - csv (StarCalc):59,34,76"
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = [office, profile, "--headless", "--infilter=CSV:44,34,76", "--convert-to"]
    command += [with_semicolons, "--outdir", tmp_path / "saved", original]
    subprocess.run(command, check=True, capture_output=True)
    forget_everything(page)
    page.set_input_files("#restore", tmp_path / "saved" / original.name)
    expect(page.locator("#notice")).to_have_text("Restored your work on 2 responses.")
    assert download(page, tmp_path).read_bytes() == expected

    edited = tmp_path / "edited.tsv"
    edited.write_text(
        "My codes\n\nThemes\tBlind ID\tAction\tLogic\tQuote\tEscalation\n"
        f"risk,law\t{second.lower()} \tno action\tNone\t\t7\n"
        f"LAW; RISK\t{first}\tmonitor \tnone\t\t3,0\n"
    )
    restore(page, edited)
    expect(page.locator("#notice")).to_contain_text("You must still finish or correct 1")
    shown = {"action": "NO_ACTION", "logic": "NONE", "themes": "LAW; RISK"}
    assert answers(page) == shown | {"notes": note["coder_notes"]}
    assert "“7” is not allowed" in page.text_content("[data-code=escalation] .fault")
