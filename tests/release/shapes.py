"""The shapes of what the public functions return, and of what `--json` prints.

`python tests/release/shapes.py`, with a release on the path, prints that release's pins.
"""

import inspect
import json
import shutil
import subprocess
import sys
import typing
from pathlib import Path
from tempfile import TemporaryDirectory

import panoptes
from panoptes.trajectories import sample

JSON_COMMANDS = ("generate", "status", "show", "batches list", "code status", "failures")


def hints_of(thing):
    # It is imported only for type checking, and is not ours.
    return typing.get_type_hints(thing, localns={"DataFrame": object})


def attributes(hint, path, inside=()):
    """Each attribute that can be reached from a value of this type, as a dotted path."""
    for argument in typing.get_args(hint):
        yield from attributes(argument, path, inside)
    kind = typing.get_origin(hint) or hint
    if inspect.isclass(kind) and kind.__module__.startswith("panoptes") and kind not in inside:
        hints = hints_of(kind)
        for name, member in inspect.getmembers(kind):
            if isinstance(member, property):
                hints[name] = hints_of(member.fget).get("return")
            elif inspect.isfunction(member):
                hints[name] = None
        for name in sorted(name for name in hints if not name.startswith("_")):
            yield f"{path}.{name}"
            yield from attributes(hints[name], f"{path}.{name}", (*inside, kind))


def returned():
    for module in (panoptes, sample):
        for name in sorted(module.__all__):
            thing = inspect.unwrap(getattr(module, name))
            if inspect.isfunction(thing):
                yield from attributes(hints_of(thing).get("return"), f"{name}()")
            elif inspect.isclass(thing):
                yield from attributes(thing, name)


def keys(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from keys(inner, f"{path}[]")
    else:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"


def printed(folder):
    study = shutil.copytree(Path(__file__).with_name("study-0.1"), Path(folder, "study"))
    for command in JSON_COMMANDS:
        words = [sys.executable, "-m", "panoptes", *command.split(), study, "--json"]
        text = subprocess.check_output(words, text=True, stderr=subprocess.DEVNULL).strip()
        while text:
            value, end = json.JSONDecoder().raw_decode(text)
            yield from keys(value, f"{command} --json")
            text = text[end:].lstrip()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        print(*dict.fromkeys([*returned(), *printed(scratch)]), sep="\n")
