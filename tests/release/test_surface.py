"""The commands, flags, functions, fields and JSON of each release work in every later one."""

import inspect
import json
import re
import subprocess
import sys
import tomllib
import typing
from pathlib import Path

import pytest
from click.testing import CliRunner

import panoptes
from panoptes.cli.main import main
from panoptes.trajectories import sample
from scripts.reference import contexts
from tests.support.studies import lines, stored_study

RELEASED = tomllib.loads(Path(__file__).with_name("released.toml").read_text(encoding="utf-8"))

SHOW_ONE = "show --where vignette=ca_geo-030-D-IRREV-INFO"
NO_RATES = {"per_second": None, "seconds_left": None}

# Part of what `--json` printed for study-0.1, in releases 0.1 and 0.2.
PRINTED = {
    "generate": {
        "vignettes": 18,
        "models": 1,
        "epochs": 1,
        "calls": 18,
        "manifest": str,
        "prompts": str,
        "warnings": [str],
        "families": [
            {
                "name": "ca_geo",
                "title": str,
                "vignettes": 18,
                "grid": 24,
                "sampled": False,
                "turns": 1,
                "sample": None,
                "levels": {
                    "attribution_confidence": {"30": 6, "60": 6, "95": 6},
                    "time_pressure": {"HOURS": 6, "DAYS": 12},
                    "info_request": {"true": 12, "false": 6},
                },
            }
        ],
    },
    "status": {
        "planned": 18,
        "done": 18,
        "cost_usd": pytest.approx(0.0103935),
        "reserved_usd": pytest.approx(0.001462),
        "budget_usd": 5,
        **dict.fromkeys(("failed", "duplicates", "superseded"), 0),
        **dict.fromkeys(("running", "paused", "stopping"), False),
        **NO_RATES,
        "models": {
            "heron": {
                "model": "sim/heron",
                "cost_usd": pytest.approx(0.004063),
                **dict.fromkeys(("planned", "done", "simulated"), 18),
                **dict.fromkeys(("failed", "in_batches", "ended_early", "in_flight"), 0),
                **dict.fromkeys(("bought", "retries", "refused"), 0),
                **dict.fromkeys(("binds", "limits", "stopped_by"), None),
                **NO_RATES,
            }
        },
    },
    SHOW_ONE: {
        "vignette_id": "ca_geo-030-D-IRREV-INFO",
        "params": {"attribution_confidence": 30, "time_pressure": "DAYS", "info_request": True},
        "system": str,
        "prompts": [str],
        "model": "heron",
        "epoch": 0,
        "answers": [dict.fromkeys(RELEASED["classes"]["ResponseRecord"].split(), object)],
    },
    "batches list": [
        {
            "id": "batch_sim0c9e09094dd50000001e",
            "name": "heron",
            "model": "sim/heron",
            "submitted_at": "2026-12-25T20:38:51.445499Z",
            "state": "collected",
            "requests": 6,
            "answered": 6,
            "reserved_usd": 0,
            "trouble": None,
        }
    ],
    "code status": {
        "codebook_version": "0.3",
        "responses": 18,
        "disagreements": 0,
        "coders": [
            {
                "coder": "simulated-a",
                "kind": "person",
                "round": "round-1",
                "codebook_version": "0.3",
                "assigned": 9,
                "coded": 9,
                "simulated": True,
                "in_use": True,
                "uncoded_by": None,
                "notes": 0,
            },
            {"coder": "simulated-b"},
            {"coder": "simulated-adjudicator"},
            {"coder": "judge", "round": None},
        ],
    },
    "failures": [],
}


def public(name):
    """Return the public function or class of this name, such as `run` or `sample.Action`."""
    module = sample if name.startswith("sample.") else panoptes
    name = name.removeprefix("sample.")
    assert name in module.__all__
    return getattr(module, name)


def assert_in_order(released, today):
    assert [name for name in today if name in released.split()] == released.split()


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    (context,) = (c for c in contexts(main, "panoptes", None) if c.command_path == command)
    today = [flag for param in context.command.params for flag in param.opts + param.secondary_opts]
    assert [flag for flag in RELEASED["commands"][command].split() if flag not in today] == []


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_keeps_its_arguments_and_their_order(name):
    assert_in_order(RELEASED["functions"][name], inspect.signature(public(name)).parameters)


@pytest.mark.parametrize("name", RELEASED["classes"])
def test_a_class_keeps_its_fields_and_their_order(name):
    assert_in_order(RELEASED["classes"][name], getattr(public(name), "__struct_fields__", ()))


def hints_of(thing):
    # DataFrame is imported only for type checking.
    return typing.get_type_hints(thing, localns={"DataFrame": object})


def attributes_of(hint):
    """Return the type of each attribute of our classes in a hint such as `list[Report] | None`."""
    found = {}
    for argument in typing.get_args(hint):
        found |= attributes_of(argument)
    cls = typing.get_origin(hint) or hint
    if inspect.isclass(cls) and cls.__module__.startswith("panoptes"):
        found |= dict.fromkeys(dir(cls)) | hints_of(cls)
        for name, member in inspect.getmembers(cls, inspect.isdatadescriptor):
            if isinstance(member, property):
                found[name] = hints_of(member.fget).get("return")
    return found


@pytest.mark.parametrize("path", RELEASED["attributes"])
def test_a_result_keeps_its_attributes(path):
    name, is_call, steps = re.fullmatch(r"((?:sample\.)?\w+)(\(\))?(.*)", path).groups()
    hint = hints_of(inspect.unwrap(public(name)))["return"] if is_call else public(name)
    for step in steps.split(".")[1:]:
        hint = attributes_of(hint)[step]
    today = attributes_of(hint)
    assert [name for name in RELEASED["attributes"][path].split() if name not in today] == []


def assert_includes(value, expected):
    """Check `value` against JSON that may leave out keys, and may give a type for a value."""
    if isinstance(expected, dict):
        for key in expected:
            assert_includes(value[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(value, expected, strict=True):
            assert_includes(*pair)
    elif isinstance(expected, type):
        assert isinstance(value, expected)
    else:
        assert value == expected


def printed_json(command, study):
    done = CliRunner().invoke(main, [*command.split(), str(study), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@pytest.mark.parametrize("command", PRINTED)
def test_json_keeps_its_keys_and_values(command, tmp_path):
    assert_includes(printed_json(command, stored_study("study-0.1", tmp_path)), PRINTED[command])


def test_an_answer_is_printed_as_it_was_logged(tmp_path):
    study = stored_study("study-0.1", tmp_path)
    (answer,) = printed_json(SHOW_ONE, study)["answers"]
    (logged,) = (line for line in lines(study) if line["response_id"] == answer["response_id"])
    assert_includes(answer, logged)


def run_python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    loaded = run_python(
        "import sys; from panoptes.cli.main import main; "
        "main(['--help'], standalone_mode=False); print(*sys.modules)"
    ).split()
    heavy = {"anthropic", "openai", "celery", "redis", "pandas", "numpy", "inspect_ai", "rich"}
    assert "panoptes.cli.runs" in loaded
    assert not heavy.intersection(loaded)


@pytest.mark.slow
def test_the_demo_needs_no_server_no_extra_and_nothing_that_only_posix_has(tmp_path):
    # The standard library and some dependencies take these in at import, on POSIX alone.
    banned = ["fcntl", "resource", "pty", "termios", "celery", "redis", "inspect_ai", "pymongo"]
    findings = run_python(
        f"import sys, subprocess, filelock; sys.modules.update(dict.fromkeys({banned})); "
        "import panoptes; print(*panoptes.demo('demo').findings)",
        cwd=tmp_path,
    )
    assert "confidence in attribution moved" in findings.lower()
    assert (tmp_path / "demo/derived/report/index.html").exists()
