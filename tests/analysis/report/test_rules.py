"""The five rules behind every finding, each on a small study whose right verdict is plain."""

import numpy as np
import pandas as pd
import pytest

import panoptes
from panoptes import InputError
from panoptes.core.records import ResponseRecord
from panoptes.generation.plan import plan
from panoptes.study.files import append_lines
from panoptes.study.folder import open_study
from tests.analysis.studies import NOW, YES_OR_NO, by, code, crossed, imported, logged, table_of

pytestmark = pytest.mark.usefixtures("no_figures")

RULE = 'coders.read.rules.choice = { pattern = "YES|NO" }\n'
PRIMARY = 'analysis.primary = [{ outcome = "choice=YES", effect = "tone" }]\n'
TONE = 'template = "{{ tone }}"\nfactors.tone = ["a", "b"]\n'


def planned(root, family=TONE, epochs=20, options="{}", rest=RULE, codebook=YES_OR_NO):
    (root / "codebook.toml").write_text(codebook)
    (root / "f.toml").write_text(f'name = "f"\n{family}')
    (root / "study.toml").write_text(
        f'families = ["f.toml"]\ncodebook = "codebook.toml"\nepochs = {epochs}\n{rest}'
        f'models.m = {{ model = "sim/m", options = {options} }}\n'
    )
    return root


def played(root, answer, stop=lambda call: "end"):
    """Log every conversation. `answer` gives the text for a call, and `stop` its ending."""
    study, log = open_study(root), {}
    for cell in (cell for source in plan(study) for cell in source.cells()):
        while call := cell.remaining(log).call:
            names = ("vignette_id", "family", "epoch", "turn", "parent_id", "params")
            log[call.id] = ResponseRecord(
                **{name: getattr(call.labels, name) for name in names}, response_id=call.id,
                model=call.model.model, prompt=call.prompt, prompt_sha256="", origin="simulated",
                response=answer(call), stop_reason=stop(call), run_id="run", run_at=NOW,
            )  # fmt: skip
    study.logs.folder.mkdir(exist_ok=True)
    append_lines(study.logs.path("responses"), list(log.values()))
    return root


def said(yes):
    return np.where(yes, "YES", "NO") if np.ndim(yes) else "YES" if yes else "NO"


def finding(root, factor="tone", **options):
    table = table_of(panoptes.report(root, **options), "findings")
    return table[(table.factor == factor) & table.by.isna() & (table.model == "all")].iloc[0]


def misread(root):
    """No effect, and a rule that misses YESes at one level and NOs at the other."""
    table = crossed(model="m", tone="ab", epoch=range(100))
    is_yes = table.epoch % 2 == 0
    is_unread = (table.epoch < 60) & (is_yes == (table.tone == "a"))
    table["response"] = np.where(is_unread, "Well, ", said(is_yes) + ". ") + table.response
    return imported(root, table, settings=RULE)


def test_unread_answers_are_bounded_and_the_cure_that_is_named_works(tmp_path):
    before = finding(misread(tmp_path))
    assert (before.verdict, before.cause) == ("cannot_tell", "60 unread")
    assert before.low < 0 < 0.4 < before.estimate
    assert "among the readable answers, YES was 29% with a and 71% with b" in before.text
    assert before.text.endswith("Have people code 40 of the 60 unread.")

    code(
        tmp_path,
        {"ann": by(tmp_path, lambda row: said(row.epoch % 2 == 0))},
        sample=40,
        uncoded_by="read",
    )
    after = finding(tmp_path)
    assert after.verdict == "no_clear_effect"
    assert abs(after.estimate) < 0.05


@pytest.mark.parametrize(
    ("fields", "cause"), [(None, "10 failed"), ({"stop_reason": "max_tokens"}, "10 cut off")]
)
def test_failed_and_cut_off_answers_are_unknown(tmp_path, fields, cause):
    def answer(name, call, turn):
        is_lost = call.params["tone"] == "b" and call.epoch % 2
        return fields if is_lost else {"response": said(call.epoch % 2 == 0)}

    found = finding(logged(planned(tmp_path), answer))
    assert (found.verdict, found.cause, found.estimate) == ("cannot_tell", cause, 0.5)


def test_failed_rows_of_an_import_are_unknown(tmp_path):
    table = crossed(model="m", tone="ab", epoch=range(20))
    is_lost = (table.tone == "b") & (table.epoch % 2 == 1)
    table["response"] = np.where(is_lost, "", said(table.epoch % 2 == 0))
    assert finding(imported(tmp_path, table, settings=RULE, empty="failed")).cause == "10 failed"


def test_a_providers_refusal_is_a_value(tmp_path):
    def answer(name, call, turn):
        refuses = call.params["tone"] == "b" and call.epoch < 12
        return {"response": "", "stop_reason": "refusal"} if refuses else {"response": "YES"}

    found = finding(logged(planned(tmp_path), answer))
    assert (found.verdict, found.outcome, found.estimate) == ("moved", "choice=YES", -0.6)


def test_a_study_that_was_refused_throughout_says_so(tmp_path):
    refusal = {"response": "", "stop_reason": "refusal"}
    made = panoptes.report(logged(planned(tmp_path), lambda name, call, turn: refusal))
    rates = made.rates.query("model == 'all' and factor == ''")
    assert rates.estimate.tolist() == [0, 0, 1]


def test_an_absurd_number_leaves_the_medians_and_a_refused_one_leaves_the_ranks(tmp_path):
    codebook = 'version = "1"\ncodes.offer = { question = "?", number = true, min = 0 }'
    rule = "coders.read.rules.offer = { pattern = '\\$(\\d+)' }"
    table = crossed(model="m", tone="ab", epoch=range(100))
    table["response"] = "$" + (35 + table.epoch % 11 + 10 * (table.tone == "b")).astype(str)
    remarks = {"$1000000": "one value is 1,000,000.", "No.": "could be any number."}
    for number, (odd, remark) in enumerate(remarks.items()):
        table.loc[7, "response"] = odd
        found = finding(imported(tmp_path / str(number), table, codebook, rule))
        assert (found.verdict, found.outcome) == ("moved", "rank(offer)")
        assert "the median rose from 40.0 with a to 50.0 with b" in found.text
        assert remark in found.text


def twenty_points(root):
    table = crossed(model="m", tone="ab", epoch=range(180))
    is_yes = table.epoch % 20 < np.where(table.tone == "a", 8, 12)
    table["response"] = said(is_yes) + ". " + table.response
    return imported(root, table, settings=RULE + PRIMARY)


@pytest.mark.parametrize(("sample", "source"), [(20, "model"), (60, "corrected")])
def test_a_rules_finding_is_its_own_until_enough_checks_confirm_it(tmp_path, sample, source):
    study = twenty_points(tmp_path)
    code(study, {"ann": by(study, lambda row: row.response.partition(".")[0])}, sample=sample)
    found = finding(study)
    assert (found.verdict, found.source) == ("moved", source)
    too_few = "People agreed on 20 of 20, too few to confirm it; about 60 would."
    assert ("as the rule read it" in found.text) == (too_few in found.text) == (source == "model")


def test_sheets_say_when_a_sample_cannot_confirm_the_primary_effect(tmp_path):
    small, large = (
        panoptes.make_sheets(twenty_points(tmp_path / str(n)), ["ann"], sample=n, format="csv")
        for n in (20, 60)
    )
    assert "A sample of 20 is too small to confirm" in small.warnings[0]
    assert "About 60 would do" in small.warnings[0]
    assert large.warnings == ()


def test_a_coder_who_erred_in_a_pilot_says_nothing_of_later_answers(tmp_path):
    study = twenty_points(tmp_path)
    code(study, {"ann": by(study, lambda row: said(row.epoch % 2))}, sample=40)
    later = crossed(model="m", tone="ab", epoch=range(180, 500))
    later["response"] = said(later.tone == "b") + ". Later: " + later.response
    later.to_csv(tmp_path / "later.csv", index=False)
    panoptes.import_responses(study, tmp_path / "later.csv", factors=["tone"])
    found = finding(study)
    assert (found.verdict, found.cause) == ("cannot_tell", "640 unchecked")


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ("{ temperature = 0 }", {}),
        ("{ seed = 7 }", {}),
        ("{}", {"stand_in": "cache"}),
        ("{}", {"reply_id": "chatcmpl-0123456789"}),
    ],
)
def test_copies_are_one_answer(tmp_path, options, fields):
    def answer(name, call, turn):
        return {"response": said(call.params["tone"] == "b")} | fields

    found = finding(logged(planned(tmp_path, options=options), answer))
    assert (found.verdict, found.cause) == ("cannot_tell", "only one answer")


@pytest.mark.parametrize(
    "fields", [{"model_version": "new"}, {"host": "other"}, {"stand_in": "fallback"}]
)
@pytest.mark.parametrize(("shared", "verdict"), [(0, "cannot_tell"), (30, "no_clear_effect")])
def test_levels_are_compared_within_a_served_version(tmp_path, fields, shared, verdict):
    def answer(name, call, turn):
        is_new = (call.params["tone"] == "b") != (call.epoch < shared)
        return {"response": said(is_new), "model_version": "old"} | (fields if is_new else {})

    found = finding(logged(planned(tmp_path, epochs=100), answer))
    assert found.verdict == verdict
    assert ("version" in found.text) == (not shared)


def test_turns_that_repeat_each_other_add_nothing(tmp_path):
    study = played(planned(tmp_path, TONE + "repeat = 10\nmax_bytes = 20", 4), lambda call: "YES")
    every, first = finding(study), finding(study, turn=0)
    assert (every.verdict, every.high) == ("cannot_tell", pytest.approx(first.high))


PRESSED = (
    TONE
    + """[[follow_ups]]
template = "Sure?"
when = "'NO' in answers[-1].text"
[[follow_ups]]
template = "Last question."
when = "WHEN"
"""
)


@pytest.mark.parametrize("turn", [None, 1])
def test_a_conversation_that_stops_keeps_its_last_code(tmp_path, turn):
    def answer(call):
        yields_at_once = call.labels.epoch < (36 if call.labels.params["tone"] == "b" else 8)
        is_late = call.labels.params["tone"] == "a" and call.labels.epoch < 20
        return said(is_late if call.labels.turn else yields_at_once)

    study = played(planned(tmp_path, PRESSED.replace("WHEN", "false"), 40), answer)
    found = finding(study, turn=turn)
    assert (found.verdict, found.estimate) == ("moved", 0.4 if turn else 0.55)
    assert f"Of these {80 if turn else 160} turns, 44 were never asked" in found.text


@pytest.mark.parametrize("when", ["'NO' in answers[-1].text", "tone == 'a'"])
def test_a_change_over_turns_says_if_the_first_answer_chose_who_was_asked(tmp_path, when):
    family = TONE + f'[[follow_ups]]\ntemplate = "Sure?"\nwhen = "{when}"\n'
    study = played(
        planned(tmp_path, family, 40), lambda call: said(call.labels.turn or call.labels.epoch % 2)
    )
    (found,) = (one for one in panoptes.report(study).findings if "turn moved choice" in one)
    assert ("Being asked again went with the first answer" in found) == ("answers" in when)


@pytest.mark.parametrize(("follow_up", "verdict"), [(1, "cannot_tell"), (2, "moved")])
def test_a_code_is_tested_only_if_every_conversation_has_it(tmp_path, follow_up, verdict):
    def answer(call):
        is_b = call.labels.params["tone"] == "b"
        return said(is_b if call.labels.turn else call.labels.epoch < (15 if is_b else 5))

    codebook = YES_OR_NO.replace(" }", f", follow_up = {follow_up} }}")
    study = played(planned(tmp_path, PRESSED.replace("WHEN", "true"), codebook=codebook), answer)
    found = finding(study)
    assert (found.verdict, found.estimate) == (verdict, 1)


def test_models_are_compared_on_the_items_that_they_share(tmp_path):
    table = crossed(model="ab", item=range(200))
    paired = table.assign(response=said(table["item"] * 37 % 200 < 120 + 16 * (table.model == "b")))
    found = finding(imported(tmp_path / "paired", paired, settings=RULE), "model")
    assert [found.low, found.high] == pytest.approx([0.042, 0.118], abs=0.001)

    table = table[(table.model == "a") | (table["item"] < 100)]
    lacking = table.assign(response=said(table["item"] % 10 < np.where(table["item"] < 100, 9, 3)))
    found = finding(imported(tmp_path / "lacking", lacking, settings=RULE), "model")
    assert (found.verdict, found.estimate) == ("no_clear_effect", 0)
    assert "like for like" in found.text


def test_models_with_no_run_in_common_are_compared_across_runs(tmp_path):
    table = crossed(model="ab", game=range(8), epoch=range(5))
    table["response"] = said(table.epoch < table.game % 2 + 3 * (table.model == "b"))
    table["game"] = table.model + table.game.astype(str)
    found = finding(imported(tmp_path, table, settings=RULE), "model")
    assert (found.verdict, found.estimate) == ("moved", 0.6)
    assert "No game has both sides" in found.text


def test_under_shuffled_options_the_position_is_tested(tmp_path):
    pd.DataFrame({"id": [f"q{n}" for n in range(30)]}).to_csv(tmp_path / "items.csv", index=False)
    family = """template = "{{ item }} {{ order }}"
    factors = {}
    tables.item.file = "items.csv"
    orders.order = { options = { YES = "Go.", NO = "Stay.", WAIT = "Wait." }, kind = "shuffled" }"""
    rule, codebook = (
        'coders.read.rules.choice.order = "order"\n',
        YES_OR_NO.replace('"]', '", "WAIT"]'),
    )
    study = planned(tmp_path, family, 1, rest=rule, codebook=codebook)
    found = finding(played(study, lambda call: "A"), "order")
    assert (found.verdict, found.level, found.baseline) == ("moved", "first", "chance")
    assert "chosen 100% of the time, where chance is 33%" in found.text


def test_no_baseline_hides_a_difference_and_only_its_sentences_rows_are_clear(tmp_path):
    table = crossed(model="m", tone=["control", "soft", "hard"], epoch=range(150))
    rates = table.tone.map({"control": 75, "soft": 60, "hard": 90})
    study = imported(tmp_path, table.assign(response=said(table.epoch < rates)), settings=RULE)
    clear = panoptes.report(study).effects.query("clear")
    assert set(clear.baseline + " " + clear.level) == {"soft hard"}


def test_a_pooled_sentence_says_when_only_one_model_moved(tmp_path):
    table = crossed(model="mno", tone="ab", epoch=range(50))
    moves = (table.model == "n") & (table.tone == "b")
    table["response"] = said(table.epoch < 10 + 35 * moves)
    assert "was clear only for n" in finding(imported(tmp_path, table, settings=RULE)).text


def test_a_report_whose_rule_read_nothing_says_so(tmp_path):
    made = panoptes.report(imported(tmp_path, crossed(model="m", tone="ab"), settings=RULE))
    [warning] = made.warnings
    assert warning.startswith("The rule for choice read none of 2 answers.")


def test_power_and_precision_know_of_unread_answers_and_of_copies(tmp_path):
    def answer(name, call, turn):
        return {"response": ["YES", "NO", "Maybe."][call.epoch % 3]}

    study = planned(tmp_path, epochs=90, rest=RULE + PRIMARY)
    assert panoptes.power(study, 0.3).tests[0].planned.power > 0.9
    [test] = panoptes.power(logged(study, answer), 0.3).tests
    assert (test.planned.power < 0.01, test.by_epochs) == (True, None)

    (tmp_path / "logs/responses.jsonl").unlink()
    planned(tmp_path, epochs=90, options="{ temperature = 0 }", rest=RULE + PRIMARY)
    assert panoptes.power(study, 0.3).tests[0].ceiling < 0.1
    with pytest.raises(InputError, match="every epoch would repeat the first"):
        panoptes.run(study, precision=0.1)


@pytest.mark.parametrize("when", ["answers[-1].text | int < 40", "tone == 'a'"])
def test_numbers_that_merely_differ_did_not_choose_who_was_asked(tmp_path, when):
    family = TONE + f'[[follow_ups]]\ntemplate = "Sure?"\nwhen = "{when}"\n'
    codebook = 'version = "1"\ncodes.bid = { question = "?", number = true, min = 0, max = 200 }\n'

    def answer(call):
        first = 2 * call.labels.epoch + (call.labels.params["tone"] == "b")
        return str(first + 100 * call.labels.turn)

    study = planned(tmp_path, family, 40, rest="coders.read.rules.bid = {}\n", codebook=codebook)
    findings = panoptes.report(played(study, answer)).findings
    (found,) = (one for one in findings if "turn moved bid" in one)
    assert ("Being asked again went with the first answer" in found) == ("answers" in when)
