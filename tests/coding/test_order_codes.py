"""Codes whose values are an order's labels, and items that are reversed."""

import pytest

import panoptes
from panoptes.coding.codebook import read_codebook
from panoptes.coding.values import NotInCodebookError, ValueParser, written
from panoptes.core.codebook import Code
from panoptes.core.errors import InputError
from panoptes.dataset.snapshot import load_snapshot

RANKING = Code("pick", "Q?", "ranking", ("A", "B", "C"), order="order")
FAMILY = """name = "fruit"
template = "{{ order }}"
[factors]
fruit = ["apple", "pear", "plum"]
[orders.order]
draw = ["fruit"]
options = 3
"""


def codebook(folder, body):
    path = folder / "codebook.toml"
    path.write_text(f'version = "1"\n[codes.pick]\nquestion = "Q?"\n{body}\n')
    return path


def order_study(folder, body, family=None):
    codebook(folder, body)
    spec = 'codebook = "codebook.toml"\n'
    if family:
        (folder / "fruit.toml").write_text(family)
        spec += 'families = ["fruit.toml"]\n[models.m]\nmodel = "sim/demo"\n'
    (folder / "study.toml").write_text(spec)
    return folder


def test_a_code_takes_the_labels_of_its_order(tmp_path):
    labelled = FAMILY + 'labels = ["left", "middle", "right"]'
    (code,) = load_snapshot(order_study(tmp_path, 'order = "order"', labelled)).codebook.codes
    assert (code.kind, code.values, code.ranking) == ("nominal", ("left", "middle", "right"), False)


def test_an_unknown_order_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'codes\.pick\.order.*"ordre".*order'):
        _ = load_snapshot(order_study(tmp_path, 'order = "ordre"', FAMILY)).codebook


@pytest.mark.parametrize("cell", ["B; A", "B > A", "b,a", " B -> A.", "B A", "BA", "B\nA", "B→A"])
def test_a_ranking_keeps_its_order(cell):
    assert written(ValueParser(RANKING)(cell)) == "B; A"


@pytest.mark.parametrize("cell", ["B; B", "B = A", "B < A", "A; D", ";", "none", "cab", "B >= A"])
def test_ties_repeats_and_strangers_are_no_ranking(cell):
    with pytest.raises(NotInCodebookError):
        ValueParser(RANKING)(cell)


def test_reversed_items_match_as_exclusions_do_and_change_no_definition(tmp_path):
    before = read_codebook(codebook(tmp_path, "range = [1, 5]"))
    after = read_codebook(codebook(tmp_path, "range = [1, 5]\nreverse = { k = '-', n = [1, 2] }"))
    assert after.definitions() == before.definitions()
    (code,) = after.codes
    assert code.for_coders() == before.codes[0]
    assert code.is_reversed({"k": "-", "n": "2"})
    assert not any(map(code.is_reversed, [{"k": "-", "n": 3}, {"k": "+", "n": 1}, {"k": "-"}]))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("ranking = true", "needs the order"),
        ('order = "order"\nvalues = ["A"]', "exactly one"),
        ('values = ["A"]\nreverse = { k = "-" }', "both ends"),
        ("range = [1, 5]\nreverse = { k = [] }", "matches nothing"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(tmp_path, body, cause):
    with pytest.raises(InputError, match=cause):
        read_codebook(codebook(tmp_path, body))


def test_imported_factors_give_the_labels_and_more_of_them_keep_earlier_codes(tmp_path):
    order_study(tmp_path, 'order = "order"\nranking = true')
    tables = [
        "model,response,ranks,order.2.x,order.1.x\nm,one,2 > 1,pear,plum\n",
        "model,response,ranks,order.1.x,order.2.x,order.3.x\nm,two,3; 1,fig,pear,plum\n",
    ]
    for number, table in enumerate(tables):
        (path := tmp_path / f"{number}.csv").write_text(table)
        factors = table.split("\n")[0].split(",")[3:]
        panoptes.import_responses(
            tmp_path, path, factors=factors, codes={"pick": "ranks"}, coder="kim", family=path.stem
        )
    snapshot = load_snapshot(tmp_path)
    assert snapshot.codebook.codes[0].values == ("1", "2", "3")
    assert [coding.codes["pick"] for coding in snapshot.codings] == [("2", "1"), ("3", "1")]
