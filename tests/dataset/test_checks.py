"""What would waste money or change a conclusion is refused before anything is bought."""

import re
import subprocess

import pytest
from openpyxl import Workbook

import panoptes
from panoptes import InputError
from panoptes.core.errors import ALLOWABLE
from panoptes.dataset.checks import check
from panoptes.dataset.snapshot import load_snapshot
from panoptes.study import EXAMPLES
from tests.generation.studies import MODEL, answer_all, grid, prompts, write
from tests.support.needs import program

ITEM = 'template = "Say {{ item.text }}"\n[tables.item]\n'
TABLE = '[tables.item]\nfile = "t.csv"\n'
TONE = 'factors.tone = ["calm", "urgent"]\n'
FILES = {
    "t.csv": "id,p,note,flag\n1,a,Hi,true\n2,b,,FALSE\n",
    "c.csv": "p,q\na,1\nb,2\na,1\n",
    "crossed.csv": "p,q\na,1\na,2\nb,1\n",
    "p.csv": "p\nlow\nLow.\n",
    "r.csv": '"id","text"\n"q",NA\n"s","high"\n',
    "code.csv": "id,text\nq,print(f'{item}')\ns,Be {tone}\n",
    "t.jsonl": '{"id": 1, "text": "\\boxed{}"}',
}


def using(template, rest=TABLE):
    return f"template = '''{template}'''\n{rest}"


ERRORS = [
    (grid(2) + "idle = [1, 2]", "unused-factor", "idle never changes the prompt"),
    (grid(2, 2).replace("{{ x1 }}", "{{ x1 * 0 }}"), "unused-factor", "x1 never changes"),
    (grid(*[9] * 9, top="sample = 9").replace("x1 }", "x1 * 0 }"), "unused-factor", "x1 never"),
    (grid(2, 40).replace("x1 }", "x1 * 0 }"), "unused-factor", "x1 never changes"),
    (grid(2, top="repeat = 2") + "idle = [1, 2]", "unused-factor", "idle never changes"),
    (using("{{ time_pressure }}", ""), "unused-factor", "List the factors that you want"),
    (using("{{ tone }}", TONE + TABLE), "unused-factor", "item never changes"),
    (using("{{ p }}", 'cells.file = "crossed.csv"'), "unused-factor", "q never changes"),
    (
        using("{{ x }}{% if x == 1 %}{{ y }}{% endif %}", "factors = { x = [0, 1], y = [0, 1] }")
        + "\n[[exclude]]\nx = 1\ny = 1",
        "unused-factor",
        "y never changes",
    ),
    (grid(3).replace("x0 }", "x0 % 2 }"), "twin-levels", '"0" and "2" always give the same'),
    (grid(2) + "[[exclude]]\nx0 = 7", "unknown-level", '"7" is no level, and matches nothing'),
    (grid(2).replace("x0 }", "x0 }}{{ x0 == '1' }"), "unknown-level", "Remove the quotes."),
    (using("{{ tone }}{{ 'Calm' == tone }}", TONE), "unknown-level", 'Did you mean "calm"'),
    (using("{{ item }}{{ item.p == 'A' }}"), "unknown-level", "item.p is never 'A'"),
    (grid(2, 2) + "[[exclude]]\nx0 = 0\nx1 = 1\n[[exclude]]\nx0 = 1\nx1 = 0", "confounded", "x0"),
    (using("{{ tone }}: in this format, be {tone}", TONE), "unfilled-name", "Write {{ tone }}."),
    (using("{{ item }} {item.p}"), "unfilled-name", "Write {{ item.p }}."),
    (
        using("{{ tone }}{{ item.text }}", TONE + TABLE.replace("t.", "code.")),
        "unfilled-name",
        "cell",
    ),
    (using("a{% if x %}b{% endif %}", 'factors.x = ["yes", "no"]'), "text-as-true", '"no" counts'),
    (using("{{ item }}{{ 'b' if not item.flag }}"), "text-as-true", 'item.flag != "FALSE"'),
    (using("{{ item }}{{ item.note }}"), "empty-cell", "item.note is empty in 1 row"),
    (using("{{ item }}{{ item.note | trim }}"), "empty-cell", "item.note is empty"),
    (
        using("{{ p }}{{ note }}", 'cells = { file = "t.csv", factors = ["p"] }'),
        "empty-cell",
        "note",
    ),
    (using("{{ p }}", 'cells.file = "p.csv"'), "lookalike-levels", 'both "low" and "Low."'),
    ('template = "\\frac{1}{2}"\n[factors]', "lost-backslash", "template: \\frac is read as"),
    (
        using("{{ x }}", 'factors.x = { a = "2 \\times 3", b = "6" }'),
        "lost-backslash",
        "x.a: \\times",
    ),
    (ITEM + 'file = "t.jsonl"', "lost-backslash", "row 1, text: \\boxed is read as"),
    (ITEM + 'file = "r.csv"', "missing-value", "row 2, text: NA is R's mark"),
    (
        using(
            "{{ o }}", 'factors = { a = [1, 2], b = [2, 3] }\norders.o.options = ["{{a}}", "{{b}}"]'
        ),
        "same-option",
        'two options of o are both "2"',
    ),
    (
        using("{{ a.p }} or {{ b.p }}", 'tables.a.file = "t.csv"\ntables.b.file = "t.csv"'),
        "same-option",
        "the same row in 2 vignettes",
    ),
    (
        using("{{ tone }}", f'follow_ups = ["{{{{ answers[3].text }}}}"]\n{TONE}'),
        "broken-turn",
        "could not be filled in",
    ),
]
WARNINGS = [
    (grid(2, 2) + "[[exclude]]\nx0 = 0\nx1 = 1", "x0=0 never meets x1=1"),
    (grid(2, 2, 2) + "[[exclude]]\nx0 = 0\nx1 = 0\nx2 = 0", "x0 and x2 are confounded in part"),
    (grid(*[3] * 20, top="sample = 50") + "[[exclude]]\nx0 = 0\nx1 = 1", "x0=0 never meets"),
    (grid(2, top="sample = 5"), "fewer cells (2)"),
    (
        grid(2, 2).replace("x1 }", "x0 * x1 }"),
        "same prompt, and each is paid for: f-0-0 and f-0-1.",
    ),
    (using("{{ item }}") + 'factors = ["p"]\n[[exclude]]\nitem = 1\np = "b"', "no row has these"),
    (using("{{ p }}", 'cells.file = "c.csv"'), "c.csv, row 4: this repeats"),
]
SOUND = [
    using("{{ p }}", 'cells = { file = "t.csv", factors = ["p"] }'),
    using("{{ item }}") + 'factors = ["p"]',
    grid(2, 3) + "[[exclude]]\nx1 = 0",
    grid(*[5] * 9, top="sample = 20"),
    grid(2, top='follow_ups = ["{{ late }}"]') + "late = [1, 2]",
    grid(2, top='follow_ups = ["{{ late if answers[0] == 1 else 0 }}"]') + "late = [1, 2]",
    grid(2, top='system = "{{ role }}"') + "role = [1, 2]",
    grid(2, top='repeat = "n"') + "n = [1, 2]",
    using("{{ item }}{% if item.note %}{{ item.note }}{% endif %}"),
    using("{{ item }}{{ item.note | default('none', true) }}{{ item.p == 'z' }}"),
    using("{{ item }}{{ item.note }}") + "[[exclude]]\nitem = 2",
    using("{{ item }}{{ item.text if item.text != 'NA' }}", TABLE.replace("t.", "r.")),
    using(
        "{{ item.text | replace('{tone}', tone) }}{{ tone }}", TONE + TABLE.replace("t.", "code.")
    ),
    "template = '\\frac{1}{2} {x}'\n[factors]",
    'template = "One\\ttwo\\nthree"\n[factors]',
]


def codes(study, action="run"):
    return {problem.code for problem in check(load_snapshot(study), action)}


@pytest.mark.parametrize(("family", "code", "message"), ERRORS)
def test_a_fault_stops_a_run_until_it_is_allowed(tmp_path, family, code, message):
    write(tmp_path, family, files=FILES)
    for command in (panoptes.generate, panoptes.estimate, panoptes.run, panoptes.freeze):
        with pytest.raises(InputError, match=re.escape(message)) as refusal:
            command(tmp_path)
        assert f"[{code}]" in str(refusal.value)
    assert not {"logs", "derived"} & {path.name for path in tmp_path.iterdir()}
    found = codes(tmp_path)
    assert found <= ALLOWABLE.keys()
    write(tmp_path, family, top=f"allow = {sorted(found)}")
    assert panoptes.estimate(tmp_path).models["a"].to_do


@pytest.mark.parametrize(("family", "warning"), WARNINGS)
def test_what_is_unusual_and_right_gets_a_warning(tmp_path, family, warning):
    assert warning in " ".join(panoptes.generate(write(tmp_path, family, files=FILES)).warnings)
    assert not codes(tmp_path)


@pytest.mark.parametrize("family", SOUND)
def test_a_sound_design_gets_no_word(tmp_path, family):
    assert not panoptes.generate(write(tmp_path, family, files=FILES)).warnings


@pytest.mark.parametrize("example", [name for name in EXAMPLES if name != "control"])
def test_every_example_runs_with_nothing_allowed(tmp_path, example):
    panoptes.init(tmp_path, example)
    assert not load_snapshot(tmp_path).study.spec.allow
    assert not codes(tmp_path)


def test_a_refusal_says_where_what_and_how_to_mean_it(tmp_path, cli):
    write(tmp_path, grid(2) + "idle = [1, 2]")
    said = " ".join(cli("run", tmp_path, code=2).stderr.split())
    assert "f.toml, factors.idle: idle never changes the prompt. Use it in a template" in said
    assert 'begin study.toml with allow = ["unused-factor"]' in said
    write(tmp_path, grid(2) + "idle = [1, 2]", top='allow = ["unused_factors"]')
    assert 'Did you mean "unused-factor"?' in cli("run", tmp_path, code=2).stderr


@pytest.mark.parametrize(
    ("options", "epochs", "is_refused"),
    [
        ("seed = 7", 2, True),
        ("extra_body.random_seed = 7", 2, True),
        ("seed = 7", 1, False),
        ('seed = "epoch"', 2, False),
        ("temperature = 0", 2, False),
        ("seed = 7, temperature = 0", 2, False),
    ],
)
def test_one_seed_for_several_epochs_is_refused(tmp_path, options, epochs, is_refused):
    write(tmp_path, grid(2), top=f"epochs = {epochs}", models=f"{MODEL}options = {{ {options} }}")
    assert codes(tmp_path) == ({"fixed-seed"} if is_refused else set())


def test_a_lost_log_is_not_bought_again_beside_its_sealed_copy(tmp_path, caplog):
    write(tmp_path, grid(3))
    answer_all(tmp_path)
    panoptes.seal(tmp_path)
    log = tmp_path / "logs/responses.jsonl"
    for left in (log.read_bytes().splitlines(keepends=True)[0], b""):
        log.write_bytes(left)
        with pytest.raises(InputError, match=r"sealed copy has 3 answers.*panoptes import"):
            panoptes.run(tmp_path)
    log.unlink()
    assert panoptes.status(tmp_path).done == 0
    assert "sealed copy has 3 answers" in caplog.text
    panoptes.import_responses(tmp_path, tmp_path / "derived/evals")
    assert panoptes.run(tmp_path).bought == 0


def workbook(folder, value, form):
    book = Workbook()
    for row in (["id", "text", "unused"], ["q", value, 0.5], ["r", "plain", 0.5]):
        book.active.append(row)
    book.active["B2"].number_format, book.active["C2"].number_format = form, "0.0E+00"
    book.save(folder / "t.xlsx")


PLAIN_FORMATS = [
    (0.15, "0%", "15%"),
    (0.125, "0%", "13%"),
    (1250.5, "#,##0.00", "1,250.50"),
    (2.675, "0.00", "2.68"),
    (7, "000", "007"),
    (3, '"$"0', "$3"),
    (-1250, '"$"#,##0', "-$1,250"),
    (-1250, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($1,250)"),
    (17200, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$17,200.00"),
    (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
    (40, '0" mg"', "40 mg"),
    (15, "0", "15"),
    ("15%", "@", "15%"),
]


@pytest.mark.parametrize(("value", "form", "shown"), PLAIN_FORMATS)
def test_a_workbooks_number_is_sent_as_it_is_shown(tmp_path, value, form, shown):
    workbook(tmp_path, value, form)
    assert prompts(write(tmp_path, ITEM + 'file = "t.xlsx"'))[0] == f"Say {shown}"
    assert not codes(tmp_path)


def test_the_formats_are_shown_as_libreoffice_shows_them_also_from_its_own_files(tmp_path):
    book = Workbook()
    book.active.append(["id", "text"])
    for row, (value, form, _) in enumerate(PLAIN_FORMATS, 2):
        book.active.append([f"q{row}", value])
        book.active[f"B{row}"].number_format = form
    book.save(tmp_path / "t.xlsx")
    office = [program("soffice", get="install LibreOffice"), "--headless"]
    office += [f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"]
    subprocess.run([*office, "--convert-to", "ods", "t.xlsx"], cwd=tmp_path, check=True)
    found = prompts(write(tmp_path, ITEM + 'file = "t.ods"'))
    assert [re.sub(r"\$ +", "$", one) for one in found] == [f"Say {s}" for *_, s in PLAIN_FORMATS]


@pytest.mark.parametrize(
    ("value", "form", "code", "message"),
    [
        (45000, "d-mmm", "cell-format", "row 2, text: the workbook shows it in another format"),
        (1500, "0.0E+00", "cell-format", 'Write numbers = "stored"'),
        (1500000, '#,##0,,"M"', "cell-format", "another format"),
        ("#DIV/0!", "General", "cell-error", "#DIV/0! is a spreadsheet's error"),
        ("=1+1", "General", "cell-error", "this formula has no saved result"),
    ],
)
def test_a_cell_that_is_not_plain_is_refused(tmp_path, value, form, code, message):
    workbook(tmp_path, value, form)
    with pytest.raises(InputError, match=re.escape(message)):
        panoptes.generate(write(tmp_path, ITEM + 'file = "t.xlsx"'))
    assert codes(tmp_path) == {code}


def test_a_shown_number_still_computes_and_keeps_its_level(tmp_path):
    workbook(tmp_path, 0.15, "0%")
    template = "{{ text }} {{ item.text | float * 200 }} {{ item.text == '0.15' }}"
    write(tmp_path, using(template, '[tables.item]\nfile = "t.xlsx"\nfactors = ["text"]'))
    first = next(panoptes.vignettes(tmp_path))
    assert (first.prompt, first.params["text"]) == ("15% 30.0 True", "0.15")


def test_a_unit_that_the_template_adds_too_is_refused(tmp_path):
    workbook(tmp_path, 5, '"$"0')
    with pytest.raises(InputError, match=re.escape('gives "$$5"')):
        panoptes.run(write(tmp_path, ITEM.replace("{{", "${{") + 'file = "t.xlsx"'))


def test_answers_to_stored_numbers_count_and_no_more_are_bought_until_a_form_is_picked(tmp_path):
    workbook(tmp_path, 0.15, "0%")
    family = ITEM + 'file = "t.xlsx"\n'
    answer_all(write(tmp_path, family + 'numbers = "stored"'))  # as release 0.2 asked
    write(tmp_path, family)
    assert sorted(one.prompts[0] for one in panoptes.show(tmp_path)) == ["Say 0.15", "Say plain"]
    assert (panoptes.status(tmp_path).done, panoptes.run(tmp_path).bought) == (2, 0)
    with pytest.raises(InputError, match=r"numbers = \"shown\" to ask anew. \[cell-form\]$"):
        panoptes.run(write(tmp_path, family, top="epochs = 2"))
    for form, to_buy in (("stored", 2), ("shown", 3)):
        write(tmp_path, family + f'numbers = "{form}"', top="epochs = 2")
        assert panoptes.estimate(tmp_path).models["a"].to_do == to_buy


def test_a_table_takes_an_encoding_which_its_refusal_names(tmp_path):
    (tmp_path / "t.csv").write_bytes("id,text\nq,Café\n".encode("cp1252"))
    with pytest.raises(InputError, match=r'encoding = "cp1252" under .*tables\.item'):
        prompts(write(tmp_path, ITEM + 'file = "t.csv"'))
    assert prompts(write(tmp_path, ITEM + 'file = "t.csv"\nencoding = "cp1252"')) == ["Say Café"]


@pytest.mark.parametrize("kind", ["reversed", "rotated", "shuffled"])
def test_an_item_with_fewer_options_prints_no_empty_choice(tmp_path, kind):
    family = using("{{ order }}", f'{TABLE}[orders.order]\nkind = "{kind}"\n')
    family += "".join(f'options.{name} = "{{{{ item.{name} }}}}"\n' for name in "abc")
    write(tmp_path, family, files={"t.csv": "id,a,b,c\nq,Stay.,Go.,\nr,Sit.,Run.,Fly.\n"})
    assert set(prompts(tmp_path)[:2]) == {"A. Stay.\nB. Go.", "A. Go.\nB. Stay."}
    assert bool(panoptes.generate(tmp_path).warnings) == (kind == "rotated")  # asks an order twice


def test_a_fault_never_stops_the_use_of_answers_that_are_logged(tmp_path):
    codebook = 'version = "1"\n[codes.say]\nquestion = "?"\nvalues = ["YES", "NO"]'
    primary = '[analysis]\nprimary = [{ outcome = "say=YESS", effect = "x0" }]'
    family, top = grid(2) + "idle = [1, 2]", 'codebook = "c.toml"\nepochs = 2'
    write(tmp_path, family, top=top, models=MODEL + primary, files={"c.toml": codebook})
    answer_all(tmp_path)
    assert codes(tmp_path) == {"unused-factor", "unknown-test"}
    assert (panoptes.run(tmp_path).bought, panoptes.status(tmp_path).done) == (0, 8)
    assert len(list(panoptes.show(tmp_path))) == 8
    said = " ".join(panoptes.report(tmp_path).warnings)
    assert "idle never changes the prompt" in said
    assert '"say=YESS" is not an outcome' in said
    verified = panoptes.verify(tmp_path)
    assert verified.answers + verified.bad_lines == 8
    panoptes.export(tmp_path, tmp_path / "package.zip")

    write(tmp_path, family, top=top.replace("2", "3"), models=MODEL + primary)
    with pytest.raises(InputError, match='Did you mean "say=YES"'):
        panoptes.run(tmp_path)


def test_methods_says_what_was_allowed(tmp_path):
    write(tmp_path, grid(2) + "idle = [1, 2]", top='allow = ["unused-factor"]')
    answer_all(tmp_path)
    made = panoptes.report(tmp_path)
    assert "deliberately allowed a factor that changes no request" in made.page.read_text()
    assert "never changes the prompt" not in " ".join(made.warnings)


@pytest.mark.parametrize(("value", "found"), [("Yes", {"unknown-level"}), ("YES", set())])
def test_a_follow_up_that_waits_for_a_value_the_code_lacks_is_refused(tmp_path, value, found):
    codebook = 'version = "1"\n[codes.say]\nquestion = "?"\nvalues = ["YES", "NO"]'
    later = (
        f'follow_ups = [{{ template = "Sure?", when = "answers[-1].codes.say == \'{value}\'" }}]'
    )
    models, top = f"{MODEL}[coders.read]\nrules.say = {{}}", 'codebook = "c.toml"'
    write(tmp_path, grid(2, top=later), top=top, models=models, files={"c.toml": codebook})
    assert codes(tmp_path) == found
