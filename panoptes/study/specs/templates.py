"""The one template language: sandboxed Jinja, in which an undefined name is an error."""

import re
import traceback
from collections.abc import Collection, Mapping
from typing import Any

from jinja2 import TemplateSyntaxError, UndefinedError, meta, nodes
from jinja2.runtime import Context

from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from, did_you_mean
from panoptes.study.specs.sandbox import (
    MAX_BYTES,
    MAX_STEPS,
    WORK,
    Meter,
    Sandbox,
    TooLargeError,
    TooLongError,
)

_SANDBOX = Sandbox()
_SYNTAX = re.compile(r"\{[{%#]")
_FILENAME = "<template>"
_RAW = "To print {{, {% or {# as it is, put it between {% raw %} and {% endraw %}."
_NO_RANDOM = "A prompt must be the same in every run: use a factor, or a seeded order."


class Template:
    """A compiled template. `where` names its place, such as `ca_geo.toml, template`, in errors."""

    def __init__(self, source: str, where: object) -> None:
        self.source = source
        self.where = where
        self.is_plain = not _SYNTAX.search(source)
        self.tree = nodes.Template([])
        self.names: frozenset[str] = frozenset()  # those that it reads, in any branch
        self.assigned: frozenset[str] = frozenset()  # those that it sets itself
        if self.is_plain:
            return
        try:
            self.tree = _SANDBOX.parse(source)
            self._check_tree()
            metered = _SANDBOX.parse(source)
            Meter().visit(metered).set_environment(_SANDBOX)
            self.names = frozenset(meta.find_undeclared_variables(metered))
            every = self.tree.find_all(nodes.Name)
            self.assigned = frozenset(node.name for node in every if node.ctx != "load")
            self._compiled = _SANDBOX.from_string(metered)
        except TemplateSyntaxError as error:
            where, cause = self.at(error.lineno), str(error.message)
            raise InputError(
                cause, where=where, fix=None if "looking for" in cause else _RAW
            ) from None
        except (RecursionError, SyntaxError):
            raise InputError("this is nested too deeply", where=where, fix="Flatten it.") from None

    def at(self, line: int | None) -> str:
        """The place of one of the template's lines."""
        return f"{self.where}, line {line}" if line and "\n" in self.source else str(self.where)

    def check_names(self, known: Collection[str]) -> None:
        """Refuse a name that is not `known`, even in a branch that is seldom taken."""
        for node in self.tree.find_all(nodes.Name):
            if node.name in self.names and node.name not in (*known, *self.assigned):
                raise InputError(
                    f'"{node.name}" is not defined',
                    where=self.at(node.lineno),
                    fix=choose_from(node.name, known),
                )

    def render(self, values: Mapping[str, Any]) -> str:
        """The text, of at most 10 MB. Raises `InputError`."""
        try:
            text = self.source if self.is_plain else self._run(values)
            if (size := len(text) if text.isascii() else len(text.encode())) > MAX_BYTES:
                raise TooLargeError(size)
        except Exception as error:  # whatever an expression raises is a fault in the template
            raise self._explain(error) from None
        return text

    def _run(self, values: Mapping[str, Any]) -> str:
        # `Template.render` would build any amount of text, and copies the values twice.
        scope = {**_SANDBOX.globals, **values, WORK: [0, 0]}
        context = Context(_SANDBOX, scope, None, self._compiled.blocks)
        parts, size = [], 0
        for part in self._compiled.root_render_func(context):
            parts.append(part)
            if (size := size + len(part)) > MAX_BYTES:
                raise TooLargeError(size)
        return "".join(parts)

    def _check_tree(self) -> None:
        for use in self.tree.find_all(nodes.Filter):  # in a branch, Jinja waits until it is taken
            if use.name not in _SANDBOX.filters:
                fix = (
                    _NO_RANDOM if use.name == "random" else did_you_mean(use.name, _SANDBOX.filters)
                )
                cause = f'there is no filter "{use.name}"'
                raise InputError(cause, where=self.at(use.lineno), fix=fix)
        for node in self.tree.find_all(nodes.Stmt):
            if isinstance(node, nodes.Include | nodes.Import | nodes.FromImport | nodes.Extends):
                raise InputError(
                    "a template cannot load another file",
                    where=self.at(node.lineno),
                    fix="Put the text in this template.",
                )

    def _explain(self, error: Exception) -> InputError:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == _FILENAME]
        where = self.at(self._compiled.get_corresponding_lineno(lines[-1]) if lines else None)
        match error:
            case TooLargeError():
                cause = (
                    f"the text comes to {error.size / 1e6:,.1f} MB or more, "
                    f"and the limit is {MAX_BYTES / 1e6:.0f} MB"
                )
                return InputError(cause, where=where, fix="Shorten it, or what it prints.")
            case TooLongError() | RecursionError():
                cause = f"this never ends, or takes more than {MAX_STEPS:,} steps"
                return InputError(cause, where=where, fix="Shorten its loops.")
            case UnicodeEncodeError():
                cause = f"the text has half of a character ({error.object[error.start]!a})"
                return InputError(cause, where=where, fix="Type the character itself.")
            case UndefinedError():
                return InputError(str(error), where=where, fix="Check the name.")
        return InputError(f"this cannot be filled in: {str(error) or repr(error)}.", where=where)
