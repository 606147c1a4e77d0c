"""What would reach a model otherwise than its author meant is said before money is spent."""

import pytest
from openpyxl import Workbook

from panoptes.api.studies import generate
from panoptes.core.errors import InputError
from tests.generation.studies import MODEL, grid, prompts, write

ITEM = 'template = "Say {{ item.text }}"\n[tables.item]\n'


@pytest.mark.parametrize(
    ("value", "form", "warning"),
    [
        (0.15, "0%", "row 2, text: the workbook shows 15%, and it is read as 0.15"),
        (1250.5, "#,##0.00", "shows 1,250.50, and it is read as 1250.5"),
        (3, '"$"0', "in another format, and it is read as 3"),
        ("#DIV/0!", "General", "#DIV/0! is a spreadsheet's error"),
        ("=1+1", "General", "this formula has no saved result"),
        (15, "0", None),
        ("15%", "@", None),
    ],
)
def test_a_cell_that_is_not_read_as_it_looks_gets_a_warning(tmp_path, value, form, warning):
    book = Workbook()
    book.active.append(["id", "text", "unused"])
    book.active.append(["q", value, 0.5])
    book.active["B2"].number_format, book.active["C2"].number_format = form, "0%"
    book.save(tmp_path / "t.xlsx")
    warnings = generate(write(tmp_path, ITEM + 'file = "t.xlsx"')).warnings
    assert warning in warnings[0] if warning else not warnings


@pytest.mark.parametrize(
    ("family", "warning"),
    [
        ('template = "\\frac{1}{2}"\n[factors]', "template: \\frac is read as a control character"),
        (
            'template = "{{ x }}"\nfactors.x = { a = "2 \\times 3", b = "6" }',
            "factors.x.a: \\times",
        ),
        ("template = '\\frac{1}{2}'\n[factors]", None),
        ('template = "One\\ttwo\\nthree"\n[factors]', None),
        (ITEM + 'file = "t.jsonl"', "row 1, text: \\boxed is read as a control character"),
        (ITEM + 'file = "t.csv"', "row 2, text: NA is R's mark for a missing value"),
    ],
)
def test_a_lost_backslash_or_a_missing_value_gets_a_warning(tmp_path, family, warning):
    files = {"t.jsonl": '{"id": 1, "text": "\\boxed{}"}', "t.csv": '"id","text"\n"q",NA\n'}
    warnings = generate(write(tmp_path, family, files=files)).warnings
    assert warning in warnings[0] if warning else not warnings


@pytest.mark.parametrize(
    ("seed", "epochs", "is_warned"), [("7", 2, True), ("7", 1, False), ('"epoch"', 2, False)]
)
def test_one_seed_for_all_epochs_gets_a_warning(tmp_path, command, caplog, seed, epochs, is_warned):
    models = f"{MODEL}options = {{ seed = {seed} }}"
    write(tmp_path, grid(2), top=f"epochs = {epochs}", models=models)
    assert ('seed = "epoch"' in command("generate", tmp_path).stderr) == is_warned
    said = command("run", tmp_path, "--dry-run").stderr + caplog.text
    assert ('seed = "epoch"' in said) == is_warned


def test_a_table_takes_an_encoding_which_its_refusal_names(tmp_path):
    (tmp_path / "t.csv").write_bytes("id,text\nq,Café\n".encode("cp1252"))
    with pytest.raises(InputError, match=r'encoding = "cp1252" under .*tables\.item'):
        prompts(write(tmp_path, ITEM + 'file = "t.csv"'))
    assert prompts(write(tmp_path, ITEM + 'file = "t.csv"\nencoding = "cp1252"')) == ["Say Café"]


@pytest.mark.parametrize("kind", ["reversed", "rotated", "shuffled"])
def test_an_item_with_fewer_options_prints_no_empty_choice(tmp_path, kind):
    family = f"""
    template = "{{{{ order }}}}"
    tables.item.file = "t.csv"
    [orders.order]
    kind = "{kind}"
    """
    family += "".join(f'options.{name} = "{{{{ item.{name} }}}}"\n' for name in "abc")
    write(tmp_path, family, files={"t.csv": "id,a,b,c\nq,Stay.,Go.,\n"})
    assert set(prompts(tmp_path)) == {"A. Stay.\nB. Go.", "A. Go.\nB. Stay."}
    assert bool(generate(tmp_path).warnings) == (kind == "rotated")  # which asks one order twice
