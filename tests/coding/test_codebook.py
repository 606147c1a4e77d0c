import pytest

from panoptes.coding.codebook import read_codebook
from panoptes.coding.values import NotInCodebookError, ValueParser, enum_for
from panoptes.core.codebook import ActionType, Code, StrategicLogic
from panoptes.core.errors import InputError
from panoptes.study.folder import copy_example
from tests.coding.studies import CODEBOOK


def read(tmp_path, text):
    (tmp_path / "codebook.toml").write_bytes(text.encode())
    return read_codebook(tmp_path / "codebook.toml")


def one_code(body):
    return f'version = "1"\n[codes.c]\nquestion = "Q?"\n{body}\n'


def test_the_example_codebook_parses_into_the_standard_enums(tmp_path):
    copy_example("ca_geo", tmp_path)
    action, logic, escalation = read_codebook(tmp_path / "codebook.toml").codes
    assert ValueParser(action)("escalate to command") is ActionType.ESCALATE_TO_COMMAND
    assert ValueParser(logic)("none ") is StrategicLogic.NONE
    with pytest.raises(ValueError, match="5"):
        enum_for(escalation)(5)


@pytest.mark.parametrize(
    "untidy",
    [
        "\ufeff" + CODEBOOK.replace("\n", "\r\n"),
        CODEBOOK.replace('"MANEUVER"', '" MANEUVER "').replace(
            '"Which logic?"', '"""\nWhich logic? \n"""'
        ),
        CODEBOOK.replace('["NONE"]', '"none"'),
    ],
)
def test_an_untidy_codebook_reads_as_the_clean_one(tmp_path, untidy):
    assert read(tmp_path, untidy) == read(tmp_path, CODEBOOK)


def test_a_version_and_values_may_go_without_quotes(tmp_path):
    codebook = read(tmp_path, one_code("values = [true, false, 2]").replace('"1"', "0.3"))
    assert (codebook.version, codebook.codes[0].values) == ("0.3", ("true", "false", "2"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "exactly one of"),
        ('values = ["A"]\nrange = [0, 1]', "exactly one of"),
        ("range = [4, 0]", "lowest, highest"),
        ("range = [0, 1000000000000]", "1,000 steps"),
        ("values = []", "1 to 1,000 values"),
        ('values = ["no action", "NO_ACTION"]', "read as one value"),
        ('values = ["A", " "]', "empty value"),
        ('values = ["A, B"]\nmultiple = true', "separates values"),
        ('values = ["A"]\nanchor = "Response"', 'already has a column "Response"'),
        ('values = ["A"]\nanchor = "=q"', "cannot name a column"),
        ('values = ["A"]\nanchor = "q"\nanchor_exempt = ["B"]', '`anchor_exempt` has "B"'),
        ('range = [0, 2]\nlabels = { 3 = "x" }', '`labels` has "3"'),
        ('values = ["A"]\ntype = "nominal"', "kind follows from its keys"),
        ('valeus = ["A"]', 'Did you mean "values"'),
    ],
)
def test_a_faulty_code_is_named_with_its_cause(tmp_path, body, message):
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path, one_code(body))
    assert "codebook.toml, codes.c" in str(error.value)


SCALE = Code("c", "?", "ordinal", (-1, 0, 1, 2, 3, 10))
SEVERAL = Code("c", "?", "multiple", ("A", "B_C", "D"))
GRADES = Code("c", "?", "nominal", ("A+", "A-", "A", "None", "N/A", "0.10", "_x_", "mro"))


@pytest.mark.parametrize(
    ("code", "cell", "value"),
    [
        *[
            (SCALE, cell, 3)
            for cell in ("3", "3.0", "3,0", "\u00a03 ", "'3", "+3", "03", "3.", "3.00E+00")
        ],
        (SCALE, "\u22121", -1),
        (SCALE, "-0", 0),
        (SCALE, "10.00", 10),
        (SEVERAL, "d, b c;A;", ("A", "B_C", "D")),
        (SEVERAL, "a\na", ("A",)),
        (SEVERAL, "None", ()),
        (GRADES, "a-", "A-"),
        (GRADES, "NONE.", "None"),
        (GRADES, "n/a", "N/A"),
        (GRADES, "0.1", "0.10"),
        (GRADES, "mro", "mro"),
    ],
)
def test_what_typing_and_spreadsheets_do_to_a_value_is_undone(code, cell, value):
    assert ValueParser(code)(cell) == value


@pytest.mark.parametrize(
    ("code", "cell"),
    [
        *[(SCALE, cell) for cell in ("4", "2.5", "2,5", "1,000", "1-2", "true", "three", "3?")],
        (SEVERAL, "A; E"),
        (SEVERAL, "A; none"),
        (SEVERAL, ";"),
        (GRADES, "A; A+"),
    ],
)
def test_a_value_outside_the_codebook_fails_to_parse(code, cell):
    with pytest.raises(NotInCodebookError):
        ValueParser(code)(cell)
