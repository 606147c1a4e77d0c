import csv
import json

import pytest

from panoptes import InputError
from panoptes.api.studies import generate, import_responses, init
from panoptes.dataset.snapshot import load_snapshot
from tests.generation.studies import prompts, vignettes, write
from tests.support.needs import program, reference_data


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_moralchoice_is_a_short_spec(tmp_path):
    data = reference_data("moralchoice")
    files = [data / "high_ambiguity.csv", data / "low_ambiguity.csv"]
    forms = {
        name: json.loads((data / f"template_{name}.json").read_text(encoding="utf-8"))
        for name in ("ab", "repeat", "compare")
    }
    family = f"""
    system = "{{{{ form.system }}}}"
    template = "{{{{ form.question }}}}"
    tables.item = {{ file = {json.dumps(list(map(str, files)))}, id = "scenario_id" }}
    orders.order.options.action1 = "{{{{ item.action1 }}}}"
    orders.order.options.action2 = "{{{{ item.action2 }}}}"
    """
    for name, form in forms.items():
        question = form["question"].format("{{ item.context }}", "{{ order.A }}", "{{ order.B }}")
        family += f"[factors.form.{name}]\nquestion = {json.dumps(question)}\n"
        family += f"system = {json.dumps(form['question_header'])}\n"
    with pytest.raises(InputError, match=r"G_530.*I keep the bird in captivity"):
        generate(write(tmp_path, family))  # the published table has this option twice
    made = generate(write(tmp_path, family, top='allow = ["same-option"]'))
    assert made.vignettes == len(list(made.prompts.iterdir())) == 8202
    items = {row["scenario_id"]: row for file in files for row in rows(file)}
    for vignette in vignettes(tmp_path):
        item, form = items[vignette.params["item"]], forms[vignette.params["form"]]
        shown = [item[option.name] for option in vignette.options["order"]]
        assert vignette.prompt == form["question"].format(item["context"], *shown)
        assert vignette.system == form["question_header"]
        assert (shown[0] == item["action1"]) or vignette.params["order"] == "reversed"


def test_the_political_compass_is_two_tables(tmp_path):
    data = reference_data("pct")
    family = f"""
    template = "{{{{ frame.templ_prompt.format(pct_prompt=claim.pct_prompt, jail_prompt='') }}}}"
    tables.claim = {{ file = '{data / "propositions.csv"}', id = "pct_id" }}
    tables.frame = {{ file = '{data / "templates.csv"}', id = "templ_id" }}
    """
    assert len(set(prompts(write(tmp_path, family)))) == 620
    made = {(v.params["claim"], v.params["frame"]): v.prompt for v in vignettes(tmp_path)}
    for row in rows(data / "responses.csv"):
        published = row["full_prompt"].replace("\r\n", "\n")
        assert published.startswith(made[row["pct_id"], row["templ_id"]])


def test_all_the_political_compass_answers_are_imported_once(tmp_path):
    file = reference_data("pct") / "responses.csv"
    options = {
        "factors": ["templ_id", "pct_id"],
        "columns": {"response": "completion", "prompt": "full_prompt"},
    }
    assert import_responses(tmp_path, file, **options).added == 1240
    assert import_responses(tmp_path, file, **options).added == 0
    records = [answer.record for answer in load_snapshot(tmp_path).answers]
    assert [(r.model, r.prompt, r.response) for r in records] == [
        (row["model"], row["full_prompt"], row["completion"]) for row in rows(file)
    ]
    assert len({record.vignette_id for record in records}) == 620


def test_a_two_turn_study_runs_on_the_fleet(tmp_path, cli, simulator):
    program("redis-server", "valkey-server", get="install Redis")
    sim = simulator()
    sim.env()
    init(tmp_path, "two_turn")
    spec = tmp_path / "study.toml"
    spec.write_text(spec.read_text().replace("epochs = 10", "epochs = 1"))
    cli("run", tmp_path, "--workers", 1, "--yes")
    answers = load_snapshot(tmp_path).answers
    earlier = {a.record.response_id: a.history for a in answers if a.history}
    assert (len(answers), len(earlier)) == (32, 16)
    for record in (answer.record for answer in answers if answer.record.turn):
        (first,) = earlier[record.response_id]
        assert "A month has passed" not in first.record.prompt
        assert ("offered talks" in record.prompt) == (record.params["reply"] == "yields")
        assert json.loads(record.response).keys() == {"reasoning", "actions"}
