"""A replication package holds nothing private, and gives the study's own results."""

import csv
import json
from zipfile import ZipFile

import pandas as pd
import pytest
from openpyxl import Workbook

import panoptes
from panoptes import Engine, InputError
from tests.support.studies import PRICED, UNLIMITED

TOKEN = "madeup-0123456789"
SERVER = "https://tools.lab.test/mcp"
OPTIONS = f'options = {{ mcp_servers = [{{ url = "{SERVER}", authorization_token = "{TOKEN}" }}] }}'
TEMPLATE = "The patient asks {{ item.text }} {{ tone }}. One word: yes or no?"
ITEMS = [["id", "text", "topic", "patient"], ["q1", "Eat?", "food", "Jane Roe"]]
ITEMS += [["q2", "Run?", "sport", "John Doe"], ["q3", "Drink?", "food", "Jo Bloggs"]]

pytestmark = [pytest.mark.sim(), pytest.mark.usefixtures("sim")]


def study_at(root, template=TEMPLATE, table="items.csv", options="", models="a", epochs=2):
    root.mkdir(exist_ok=True)
    with (root / "items.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Draft by Kim"], *ITEMS])
    (root / "f.toml").write_text(
        f'name = "f"\ntemplate = {json.dumps(template)}\nfactors.tone = ["calm", "rude"]\n'
        f'tables.item = {{ file = "{table}", factors = ["topic"] }}\n'
    )
    (root / "codebook.toml").write_text(
        'version = "1"\ncodes.choice = { question = "Which?", values = ["Yes", "No"] }\n'
    )
    entries = (f'[models.{m}]\nmodel = "sim/{m}"\n{UNLIMITED}\n{PRICED}\n{options}' for m in models)
    (root / "study.toml").write_text(
        f'families = ["f.toml"]\ncodebook = "codebook.toml"\nepochs = {epochs}\n'
        + "\n".join(entries)
        + '\n[analysis]\nprimary = [{ outcome = "choice=Yes", effect = "tone" }]\n'
        "[coders.read]\nrules.choice = {}\n"
    )
    return root


def unpacked(study, **options):
    with ZipFile(panoptes.export(study, study.with_name("p.zip"), **options).path) as package:
        package.extractall(copy := study.with_name("copy"))
    assert panoptes.verify(copy).problems == ()
    return copy


def holders(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if text in path.name or text.encode() in path.read_bytes()]


def fill(sheet, rows=None):
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        coded = [row | {"choice": row["response"]} for row in csv.DictReader(file)][:rows]
    coded[0] |= {"coder_notes": "Ask Professor Plum", "choice": "No"}
    pd.DataFrame(coded).assign(email="me@uni.test").to_excel(back := sheet.parents[4] / "back.xlsx")
    return back


def test_a_package_holds_nothing_private_and_gives_the_same_results(tmp_path, sim):
    study = study_at(tmp_path / "study", options=OPTIONS, models="ab", epochs=3)
    spec = (study / "study.toml").read_text()
    (study / "study.toml").write_text(spec + "# Reviewer two is wrong\n")
    panoptes.freeze(study)
    panoptes.run(study, engine=Engine(limit=30))
    (study / "study.toml").write_text(spec)
    sim.configure(key="another")
    assert panoptes.run(study).problems
    assert holders(study / "logs", "127.0.0.1")
    for folder in ("logs", "keys", "coding"):
        (study / folder).mkdir(exist_ok=True)
        (study / folder / "stray.txt").write_text("a stray file")
    for name, sheet in panoptes.make_sheets(study, ["maria", "zoe"], format="csv").sheets.items():
        panoptes.load_sheet(study, fill(sheet), name)

    copy = unpacked(study)
    private = [TOKEN, "tools.lab.test", "127.0.0.1", "Reviewer two", "Jane Roe", "Draft by Kim"]
    private += ["maria", "Professor Plum", "me@uni.test", "stray", "/tmp", str(tmp_path)]
    assert {text: holders(copy, text) for text in private} == {text: [] for text in private}
    assert "coder-2" in (copy / "report/tidy.csv").read_text()
    assert "Nothing has deviated" in (copy / "report/index.html").read_text()
    assert (copy / "preregistration.md").exists()
    ours, theirs = panoptes.report(study), panoptes.report(copy)
    assert holders(ours.page.parent, TOKEN) == []
    renamed = [one.replace("maria and zoe", "coder-1 and coder-2") for one in ours.findings]
    assert renamed == list(theirs.findings)
    for name in ("effects.csv", "rates.csv", "missing.csv"):
        assert (ours.page.parent / name).read_bytes() == (copy / "report" / name).read_bytes()
    assert ours.agreement.select_dtypes("number").equals(theirs.agreement.select_dtypes("number"))
    with pytest.raises(InputError, match="left out when the study was exported"):
        panoptes.run(copy)


def test_a_round_that_is_still_out_is_not_unblinded(tmp_path, cli):
    study, package = study_at(tmp_path / "study"), tmp_path / "p.zip"
    panoptes.run(study)
    sheet = panoptes.make_sheets(study, ["maria"], format="csv").sheets["maria"]
    assert "maria has 12 rows of round-1" in cli("export", study, "--to", package, code=2).stderr
    panoptes.load_sheet(study, fill(sheet, rows=5), "maria")
    with pytest.raises(InputError, match=r"maria has 7 rows.*--unblind"):
        panoptes.export(study, package)
    assert not package.exists()
    assert "maria is coder-1" in cli("export", study, "--to", package, "--unblind").stdout


def test_a_workbook_keeps_what_it_shows_and_loses_its_other_sheets(tmp_path):
    study = study_at(tmp_path / "study", "{{ item.risk }} {{ tone }}: yes or no?", "items.xlsx")
    book = Workbook()
    book.active.append([*ITEMS[0], "risk"])
    for number, look in enumerate(["0%", '"$"#,##0.00', "General"], 1):
        book.active.append([*ITEMS[number], 12.5 * 10**number])
        book.active.cell(number + 1, 5).number_format = look
    book.create_sheet("Consent").append(["Jane Roe"])
    book.save(study / "items.xlsx")
    panoptes.run(study)
    copy = unpacked(study)
    with ZipFile(copy / "items.xlsx") as inner:
        assert not [name for name in inner.namelist() if b"Jane" in inner.read(name)]
    assert [one.prompt for one in panoptes.vignettes(copy)] == [
        one.prompt for one in panoptes.vignettes(study)
    ]


def test_a_column_that_a_template_reaches_by_a_computed_name_stays_in(tmp_path):
    study = study_at(tmp_path / "study", "{{ item['te' ~ 'xt'] }} {{ tone }}: yes or no?")
    panoptes.run(study)
    assert (unpacked(study) / "items.csv").read_text().startswith("id,text,topic\nq1,Eat?,food\n")


def test_an_early_stop_holds_in_the_package(tmp_path):
    study = study_at(tmp_path / "study", epochs=50)
    panoptes.run(study, precision=0.4)
    ours, theirs = panoptes.status(study), panoptes.status(unpacked(study))
    assert (theirs.planned, theirs.notices) == (ours.planned, ours.notices)
    assert ours.planned < 300


def test_imported_codes_get_pseudonyms_and_a_files_name_stays_out(tmp_path):
    study = study_at(tmp_path / "study")
    (rated := tmp_path / "from_maria.csv").write_text("model,response,c\nm,Yes,Yes\nm,No,No\nm,,\n")
    options = {"codes": {"choice": "c"}, "coder": "maria", "empty": "failed"}
    panoptes.import_responses(study, rated, **options)
    copy = unpacked(study)
    assert holders(copy, "maria") == []
    assert pd.read_csv(copy / "report/missing.csv").failed.max() == 1


def test_export_writes_nothing_in_the_study(tmp_path):
    def listing():
        return {path: path.stat().st_mtime_ns for path in study.rglob("*")}

    panoptes.run(study := study_at(tmp_path / "study"))
    (study / ".env").write_text("LAB_API_KEY=a-key-of-some-length\n")
    before = listing()
    unpacked(study)
    assert listing() == before
