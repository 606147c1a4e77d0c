"""A hook for MkDocs, which lists each public name under a `::: MODULE.*` line of the manual.

The package imports its names lazily, so mkdocstrings cannot find them by reading its source.
"""

import re
from importlib import import_module
from inspect import isfunction

_EVERY_NAME = re.compile(r"^::: ([\w.]+)\.\*$", re.MULTILINE)


def on_page_markdown(markdown: str, **_: object) -> str:
    """Return a page with a directive for each public function, and then for each class."""
    return _EVERY_NAME.sub(lambda line: "\n\n".join(_directives(line[1])), markdown)


def _directives(module_name: str) -> list[str]:
    module = import_module(module_name)
    names = sorted(module.__all__, key=lambda name: (not isfunction(getattr(module, name)), name))
    # An engine's methods take a job, which only the package's own functions can make.
    hidden = {"Engine": "\n    options: {members: false}"}
    return [f"::: {module_name}.{name}{hidden.get(name, '')}" for name in names]
