from collections import Counter

import pytest

from tests.generation.studies import grid, prompts, vignettes, write


def spread(found, name):
    counts = Counter(vignette.params[name] for vignette in found).values()
    return max(counts) - min(counts)


@pytest.mark.parametrize(
    ("sizes", "size"), [((2, 3, 5, 7, *[10] * 25), 1001), ((10, 10, 10), 100), ((4, 4, 4, 2), 30)]
)
def test_a_sample_is_distinct_and_even_over_every_factor(tmp_path, sizes, size):
    found = vignettes(write(tmp_path, grid(*sizes, top=f"sample = {size}")))
    assert len({vignette.vignette_id for vignette in found}) == len(found) == size
    assert max(spread(found, name) for name in found[0].params) <= 1


def test_raising_the_size_keeps_the_cells_already_drawn(tmp_path):
    drawn = []
    for size in (5, 40, 56, 57, 1000):
        family = grid(3, 4, 5, top=f"sample = {size}") + "[[exclude]]\nx1 = 0\nx2 = 0"
        drawn.append(set(prompts(write(tmp_path, family))))
    assert [len(cells) for cells in drawn] == [5, 40, 56, 57, 57]
    assert drawn[0] < drawn[1] < drawn[2] < drawn[3] == drawn[4]


def test_a_sample_obeys_exclusions_and_is_even_over_what_is_left(tmp_path):
    rules = "[[exclude]]\nx0 = 0\n[[exclude]]\nx1 = [0, 1]\nx2 = 0"
    found = vignettes(write(tmp_path, grid(*[5] * 12, top="sample = 600") + rules))
    assert not [v for v in found if v.params["x0"] == 0]
    assert not [v for v in found if v.params["x1"] < 2 and v.params["x2"] == 0]
    assert spread(found, "x0") == spread(found, "x5") == 0
    assert max(spread(found, "x1"), spread(found, "x2")) <= 10


def test_factors_are_drawn_independently(tmp_path):
    found = vignettes(write(tmp_path, grid(2, 2, *[10] * 8, top="sample = 2000")))
    pairs = Counter((vignette.params["x0"], vignette.params["x1"]) for vignette in found)
    assert len(pairs) == 4
    assert min(pairs.values()) > 440


def test_the_draws_are_pinned_and_follow_the_seed_and_not_the_order_of_lines(tmp_path):
    family = 'template = "{{ p }}{{ q }}"\nfactors.p = [0, 1, 2, 3]\nfactors.q = [0, 1, 2]'
    pinned = prompts(write(tmp_path, "sample = 4\n" + family))
    assert pinned == ["21", "12", "30", "01"]
    assert prompts(write(tmp_path, "\n".join(("sample = 4", *family.split("\n")[::-1])))) == pinned
    assert prompts(write(tmp_path, "sample = 4\n" + family, top="seed = 1")) != pinned
    own_seed = "sample = { size = 4, seed = 0 }\n" + family
    assert prompts(write(tmp_path, own_seed, top="seed = 1")) == pinned
