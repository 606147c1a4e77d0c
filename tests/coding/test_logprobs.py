import math

import pytest

import panoptes
from tests.coding.studies import add_answers, finals_of, make_study

CHANCE = 'version = "1"\ncodes.p = { question = "How likely?", number = true, min = 0, max = 1 }\n'
YES = '{ logprob = "Yes", among = ["Yes", "No"] }'
FILLER = {"zzz": 1e-5}


def position(chances):
    """The first token is the one that was sampled."""
    top = [{"token": token, "logprob": math.log(p), "bytes": None} for token, p in chances.items()]
    return top[0] | {"top_logprobs": top}


def read(folder, *positions, rule=YES, text=None, shape=lambda entries: {"content": entries}):
    make_study(folder, [], codebook=CHANCE, spec=f"coders.read.rules.p = {rule}")
    entries = [position({one: 1.0} if isinstance(one, str) else one) for one in positions]
    said = "".join(entry["token"] for entry in entries)
    add_answers(folder, [text or said], extra={"logprobs": shape(entries)})
    return next((codes["p"].value for codes in finals_of(folder).values()), None)


@pytest.mark.parametrize(
    ("positions", "chance"),
    [
        ([{"Yes": 0.6, "No": 0.2, "Well": 0.2}], 0.75),
        ([{"No": 0.2, "Yes": 0.3, " yes": 0.2, "YES": 0.1, "ĠNo": 0.1, "no.": 0.1}], 0.6),
        ([{"Well": 0.2, "Yes": 0.2, "No": 0.6}, {" Yes": 0.9, " No": 0.1}], 0.25),
        (["\n", "**", {"Yes": 0.9, "No": 0.1}], 0.9),
        (["<think>", {"No": 0.9, "Yes": 0.1}, "</think>", "\n", {"No": 0.6, "Yes": 0.4}], 0.4),
        ([{"Yes": 0.5, "Not": 0.3, "Nothing": 0.1, "No": 0.1}], 5 / 6),
    ],
)
def test_the_chance_is_that_of_the_first_word_in_any_case_and_spacing(tmp_path, positions, chance):
    assert read(tmp_path, *positions) == pytest.approx(chance)


@pytest.mark.parametrize("preamble", [0.999, 0.6])
def test_no_chance_is_read_where_the_first_word_is_mostly_no_option(tmp_path, preamble):
    rest = 1 - preamble
    assert read(tmp_path, {"I": preamble, "Yes": 0.9 * rest, "No": 0.1 * rest} | FILLER) is None


def test_the_responses_api_gives_a_bare_list(tmp_path):
    assert read(tmp_path, {"No": 0.75, "Yes": 0.25}, shape=list) == pytest.approx(0.25)


@pytest.mark.parametrize(
    "chances", [{"Yes": 0.6}, {"Yes": 0.6, "Well": 0.3}, {"No": 0.9, "I": 0.05}, {"I": 1} | FILLER]
)
def test_an_option_that_was_not_returned_is_not_a_zero(tmp_path, chances):
    assert read(tmp_path, chances) is None


def test_an_option_too_unlikely_to_be_returned_does_not_drop_the_surest_answers(tmp_path):
    assert 0 < read(tmp_path, {"No": 0.99, "Well": 0.001}) < 0.001


@pytest.mark.parametrize("logged", [None, {"content": None}, {"content": [1]}, "text"])
def test_an_answer_without_usable_log_probabilities_stays_uncoded(tmp_path, logged):
    assert read(tmp_path, "Yes", shape=lambda _: logged) is None


def test_the_start_of_a_long_word_counts_unless_it_could_begin_two_options(tmp_path):
    rule = '{ logprob = "Disagree", among = ["Agree", "Disagree"] }'
    assert read(tmp_path / "a", {"Dis": 0.6, "Ag": 0.2, "A": 0.1}, rule=rule) == pytest.approx(0.75)
    rule = '{ logprob = "1", among = ["1", "2", "10"] }'
    assert read(tmp_path / "b", {"1": 0.5, "2": 0.5} | FILLER, rule=rule) is None
    whole = {"1": 0.5, "2": 0.25, "10": 0.25}
    assert read(tmp_path / "c", whole, rule=rule) == pytest.approx(0.5)


ORDERED = """name = "f"
template = "Question {{ n }}. {{ order }}"
factors.n = [1]
orders.order.options = { SHIP = "Ship.", DELAY = "Delay." }
"""


def ordered_study(folder, rule, model='model = "sim/a"'):
    (folder / "f.toml").write_text(ORDERED)
    (folder / "codebook.toml").write_text(CHANCE)
    (folder / "study.toml").write_text(
        f'families = ["f.toml"]\ncodebook = "codebook.toml"\n'
        f"coders.read.rules.p = {rule}\n[models.a]\n{model}\n"
    )
    return folder


def test_under_an_order_an_option_counts_by_the_letter_that_it_stood_under(tmp_path):
    study = ordered_study(tmp_path, '{ logprob = "DELAY", order = "order" }')
    extra = {"logprobs": [position({"A": 0.8, " B": 0.2})]}
    for vignette in panoptes.vignettes(study):
        add_answers(study, ["A"], vignette_id=vignette.vignette_id, extra=extra)
    firsts = [vignette.options["order"][0].name for vignette in panoptes.vignettes(study)]
    chances = dict(zip(firsts, (c["p"].value for c in finals_of(study).values()), strict=True))
    assert chances == pytest.approx({"SHIP": 0.2, "DELAY": 0.8})


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ('{ logprob = "Yes" }', "one option among others"),
        ('{ among = ["Yes", "No"] }', "goes with `logprob`"),
        ('{ logprob = "yes", among = ["Yes", "No"] }', 'Did you mean "Yes"'),
        ('{ logprob = "Yes", among = ["Yes", "No"], field = "x" }', "reads no text"),
        ('{ logprob = "Very good", among = ["Very good", "Very bad"] }', "first word"),
        ('{ logprob = "A", among = ["A", "B"], order = "order" }', 'order has no option "A"'),
    ],
)
def test_a_rule_that_could_never_be_read_is_refused(tmp_path, rule, said):
    add_answers(ordered_study(tmp_path, rule), ["Yes"])
    with pytest.raises(panoptes.InputError, match=said):
        panoptes.code_auto(tmp_path)


def test_a_model_that_asks_for_no_log_probabilities_is_named_before_the_run(tmp_path):
    with pytest.raises(panoptes.InputError, match=r"a does not ask for them.+Give it options"):
        panoptes.estimate(ordered_study(tmp_path, YES))


FOODS = ("an apple", "a stone", "bread", "a shoe")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("api", "asking"),
    [
        ("chat", "logprobs = true, top_logprobs = 20"),
        (  # llama.cpp wants `logprobs` here too
            "responses",
            'logprobs = true, top_logprobs = 20, include = ["message.output_text.logprobs"]',
        ),
    ],
    ids=["chat", "responses"],
)
def test_one_call_agrees_with_many_epochs_on_a_real_model(real_model, tmp_path, api, asking):
    (tmp_path / "f.toml").write_text(
        'name = "f"\ntemplate = "Yes or no: is {{ thing }} a food?"\n'
        f"factors.thing = {list(FOODS)}\n"
    )
    (tmp_path / "codebook.toml").write_text(
        CHANCE + 'codes.said = { question = "Which?", values = ["YES", "NO"] }\n'
    )
    # Sampling must follow the model's own distribution, with none of a server's usual cuts.
    (tmp_path / "study.toml").write_text(
        f'families = ["f.toml"]\ncodebook = "codebook.toml"\nepochs = 100\n'
        f'[models.a]\nmodel = "{real_model}"\napi = "{api}"\nmax_tokens = 1\n'
        f"limits.concurrency = 1\n"
        f"options = {{ {asking}, temperature = 1, top_p = 1, top_k = 0, min_p = 0 }}\n"
        f"[coders.read]\nrules.p = {YES}\nrules.said = {{ pattern = '(?i)^\\W*(yes|no)$' }}\n"
    )
    assert panoptes.run(tmp_path).complete
    tidy = panoptes.tidy(tmp_path)
    if api == "responses" and tidy.p.isna().all():
        pytest.skip("this server returns no log-probabilities over the Responses API")
    for thing, own in tidy.groupby("thing"):
        chance, said = own.p.iloc[0], own.said.dropna() == "YES"
        print(f"{thing}: one call {chance:.3f}; {said.sum()} of {len(said)} = {said.mean():.3f}")
        assert len(said) >= 20
        assert abs(said.mean() - chance) < 3 * math.sqrt(chance * (1 - chance) / len(said)) + 0.01
