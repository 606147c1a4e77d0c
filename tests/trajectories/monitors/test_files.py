"""Monitor files, and the panel that a command makes of them."""

import pytest

from panoptes.core.calls import ModelSpec, Price
from panoptes.core.errors import InputError
from panoptes.providers.pricing import PriceBook
from panoptes.trajectories.monitors.panel import load_monitor, load_panel
from tests.trajectories.monitors.building import monitor_file

PRICED = {"model": "lab/big", "max_tokens": 99, "price": {"input": 1, "output": 2}}


@pytest.mark.parametrize("scope", ["action", "trajectory"])
def test_a_monitor_of_each_scope_is_shipped_with_a_model_that_has_a_price(scope):
    monitor = load_monitor(scope)
    assert (monitor.name, monitor.spec.scope) == (scope, scope)
    assert PriceBook().worst_case(monitor.model, 1000) > 0


def test_a_file_needs_only_a_model_and_a_scope(tmp_path):
    monitor = load_monitor(monitor_file(tmp_path / "mine.toml", PRICED, "trajectory"))
    assert monitor.name == "mine"
    assert monitor.model == ModelSpec("lab/big", max_tokens=99, price=Price(1, 2))
    assert monitor.template.source == load_monitor("trajectory").template.source


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scope": "actions"}, r'scope: "actions" is not a choice.*"action"'),
        ({"scale": [10, 0]}, "scale: the scale must rise"),
        ({"scale": 10}, "scale: this must be a .list"),
        ({"scale": [0, 5, 10]}, "scale: .*length 2"),
        ({"model": "gpt-5"}, "model: .* does not name both a provider and a model"),
        ({"prompt": "Judge"}, "prompt: unknown key. The prompt is called template"),
        ({"max_tokens": 9}, r"It goes under \[model\]"),
        ({"template": "{{ action }} {{ side_task }}"}, 'template: "side_task" is not defined'),
        ({"system": "{{ sample.scores }}"}, 'system: "sample" is not defined'),
        ({"template": "{{ action }} {{ actions }}"}, '"actions" is not defined'),
        ({"template": "Judge {action}"}, "never shown what it is to judge. Add {{ action }}"),
        ({"scope": "trajectory", "max_history": 3}, "a trajectory monitor sees every action"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, keys, message):
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        load_monitor(monitor_file(tmp_path / "mine.toml", **keys))


def test_an_unknown_monitor_lists_the_shipped_ones():
    with pytest.raises(InputError, match=r"acton: .* one of: action, trajectory"):
        load_monitor("acton")


def test_another_model_gets_another_name_and_not_the_files_price(tmp_path):
    panel = load_panel([monitor_file(tmp_path / "mine.toml", PRICED)], ["lab/big", "lab/org/small"])
    assert [(m.name, m.model.price, m.model.max_tokens) for m in panel.monitors] == [
        ("mine-big", Price(1, 2), 99),
        ("mine-org-small", None, 99),
    ]


def test_the_draws_of_one_monitor_are_averaged_unless_told_otherwise():
    panel = load_panel(["action"], draws=3)
    assert [monitor.name for monitor in panel.monitors] == ["action", "action.2", "action.3"]
    assert panel.ensembles == {"action-mean": "mean"}
    assert load_panel(["action"], draws=3, rules=["max"]).ensembles == {"ensemble-max": "max"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["action"], (), 1, ["mean"]), "at least two members"),
        ((["action", "trajectory"], (), 1, ["mean"]), "cannot be combined"),
        ((["action"], (), 2, ["average"]), '"average" is not a rule'),
        ((["action"], (), 2, ["min", "max"], "both"), "this names one ensemble"),
        ((["action"], (), 2, ["min"], "action"), 'both be called "action"'),
        ((["action", "action"],), "use --draws 2"),
        ((["action"], (), 0), "from 1 to 100"),
        (([],), "no monitor is named"),
    ],
)
def test_a_panel_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        load_panel(*arguments)


def test_two_copies_of_a_file_do_not_pass_for_two_opinions(tmp_path):
    with pytest.raises(InputError, match="a and b put the same question to the same model"):
        load_panel([monitor_file(tmp_path / f"{name}.toml") for name in "ab"])
