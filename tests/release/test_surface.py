"""What a release offers works in every later one.

`surface.txt` is today's surface, so that each addition is a decision. The files named for a release
were written by it, and never change.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import panoptes
from panoptes.cli.main import main
from panoptes.trajectories import sample
from scripts.reference import contexts
from tests.release import shapes

RELEASES = ["0.1", "0.2"]


def parts(thing):
    if hasattr(thing, "__struct_fields__"):
        return thing.__struct_fields__
    return inspect.signature(thing).parameters if inspect.isfunction(thing) else ()


def surface():
    for module in (panoptes, sample):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}({', '.join(parts(getattr(module, name)))})"
    for context in contexts(main, "panoptes", None):
        options = [p for p in context.command.params if isinstance(p, click.Option)]
        flags = sorted(
            flag for option in options for flag in (*option.opts, *option.secondary_opts)
        )
        yield " ".join([context.command_path, *flags])


def test_the_public_names_arguments_commands_and_flags_are_those_that_are_pinned():
    assert list(surface()) == pinned("surface.txt")


def pinned(name):
    return Path(__file__).with_name(name).read_text().splitlines()


def by_name(lines):
    """Each function's arguments, in order, and each command's flags."""
    pairs = (re.split(r"\(| (?=-)|$", line, maxsplit=1) for line in lines)
    return {name: re.findall(r"[\w-]+", rest) for name, rest in pairs}


@pytest.mark.parametrize("release", RELEASES)
def test_what_a_release_offered_is_still_offered_in_the_same_order(release):
    today = by_name(surface())
    for name, released in by_name(pinned(f"surface-{release}.txt")).items():
        assert [part for part in today[name] if part in released] == released, name


@pytest.mark.parametrize("release", RELEASES)
def test_results_and_json_keep_the_fields_that_a_release_gave_them(release, tmp_path):
    today = {*shapes.returned(), *shapes.printed(tmp_path)}
    assert [line for line in pinned(f"shapes-{release}.txt") if line not in today] == []


def test_each_public_name_is_in_the_manual_and_each_function_has_a_docstring():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    assert [name for name in panoptes.__all__ if f"`{name}`" not in page] == []
    things = [getattr(panoptes, name) for name in panoptes.__all__]
    assert [thing for thing in things if inspect.isfunction(thing) and not thing.__doc__] == []


def run_python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_imports_nothing_heavy():
    loaded = run_python(
        "import sys; from panoptes.cli.main import main; "
        "main(['--help'], standalone_mode=False); print(*sys.modules)"
    ).split()
    heavy = {"anthropic", "openai", "celery", "redis", "pandas", "numpy", "inspect_ai", "rich"}
    assert "panoptes.cli.runs" in loaded
    assert not heavy.intersection(loaded)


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
