"""What a release offers works in every later one: add to surface.txt, and remove nothing."""

import inspect
import subprocess
import sys
from pathlib import Path

import click

import panoptes
from panoptes.cli.main import main
from panoptes.trajectories import sample
from scripts.reference import contexts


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
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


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
    assert "panoptes.cli.sweeps" in loaded
    assert not heavy.intersection(loaded)


def test_the_demo_needs_no_server_no_extra_and_nothing_that_only_posix_has(tmp_path):
    # The standard library and some dependencies take these in at import, on POSIX alone.
    banned = ["fcntl", "resource", "pty", "termios", "celery", "redis", "inspect_ai", "pymongo"]
    findings = run_python(
        f"import sys, subprocess, filelock; sys.modules.update(dict.fromkeys({banned})); "
        "import panoptes; print(*panoptes.demo('demo').findings)",
        cwd=tmp_path,
    )
    assert "attribution_confidence" in findings
    assert (tmp_path / "demo/derived/report/index.html").exists()
