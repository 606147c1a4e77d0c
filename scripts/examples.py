"""Runs the examples on a page of the manual.

A block with a `title` is saved under that name, and `sh` and `python` blocks are run, in order.
Commands that need a key, a server or a person stand in `console` blocks, which are not run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}


def blocks(page: Path) -> list[tuple[str, str, str]]:
    """Return the language, title and text of each fenced block on the page."""
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def run_examples(page: Path, folder: Path) -> None:
    """Run the page's examples in `folder`, and raise with the output of the first that fails."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, title, text in blocks(page):
        if title:
            (folder / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text(text, encoding="utf-8")
        elif language in RUNNERS:
            command = [*RUNNERS[language], text]
            done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{page.name}:\n{text}\n{done.stdout}{done.stderr}")
