"""The one template language: sandboxed Jinja, in which an undefined name is an error."""

import re
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from, did_you_mean
from panoptes.study.specs.includes import MAX_INCLUDES, read_included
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
_IN_BRACES = re.compile(r"\s*\{\{((?:(?!\{\{).)*)\}\}\s*", re.DOTALL)
_RESULT = "result"
_FILENAME = "<template>"
_RAW = "To print {{, {% or {# as it is, put it between {% raw %} and {% endraw %}."
_NO_RANDOM = "A prompt must be the same in every run: use a factor, or a seeded order."


class Template:
    """A compiled template. `where` names its place, such as `ca_geo.toml, template`, in errors.

    It may include text files from `folder`, if it is given one.
    """

    def __init__(self, source: str, where: object, folder: Path | None = None) -> None:
        self.source = source
        self.where = where
        self._folder = folder
        self.is_plain = self._is_plain()
        self.tree = nodes.Template([])
        self.names: frozenset[str] = frozenset()  # those that it reads, in any branch
        self.assigned: frozenset[str] = frozenset()  # those that it sets itself
        if self.is_plain:
            return
        try:
            self.tree = self._parse()
            self._check_tree()
            metered = self._parse()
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

    def _is_plain(self) -> bool:
        return not _SYNTAX.search(self.source)

    def _parse(self) -> nodes.Template:
        tree = _SANDBOX.parse(self.source)
        if self._folder:
            _Includer(self, self._folder).visit(tree)
        return tree

    def _context(self, values: Mapping[str, Any]) -> Context:
        scope = {**_SANDBOX.globals, **values, WORK: [0, 0]}
        return Context(_SANDBOX, scope, None, self._compiled.blocks)

    def _run(self, values: Mapping[str, Any]) -> str:
        # `Template.render` would build any amount of text, and copies the values twice.
        parts, size = [], 0
        for part in self._compiled.root_render_func(self._context(values)):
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
                    "a template cannot load another file" + " in this way" * bool(self._folder),
                    where=self.at(node.lineno),
                    fix='Write {% include "FILE.txt" %}, with nothing but the name.'
                    if self._folder
                    else "Put the text in this template.",
                )

    def _explain(self, error: Exception) -> InputError:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == _FILENAME]
        where = self.at(self._compiled.get_corresponding_lineno(lines[-1]) if lines else None)
        match error:
            case InputError():  # from a value that knows why it cannot be used
                return error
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


class Expression(Template):
    """What a template has between `{{` and `}}`, which may be left out. It gives a value."""

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Raises `InputError`."""
        context = self._context(values)
        try:
            list(self._compiled.root_render_func(context))
            if isinstance(result := context.vars[_RESULT], Undefined):
                str(result)  # which raises its error
        except Exception as error:
            raise self._explain(error) from None
        return result

    def _is_plain(self) -> bool:
        return False

    def _parse(self) -> nodes.Template:
        source = found[1] if (found := _IN_BRACES.fullmatch(self.source)) else self.source
        try:
            parser = Parser(_SANDBOX, source, state="variable")
            value = parser.parse_expression()
            if not parser.stream.eos:
                parser.fail(f'unexpected "{parser.stream.current.value}"')
        except TemplateSyntaxError as error:
            fix = "Write it as between {{ and }} in a template, such as: answers[-1].text == 'A'."
            cause = f"this is not an expression ({error.message})"
            raise InputError(cause, where=self.where, fix=fix) from None
        tree = nodes.Template([nodes.Assign(nodes.Name(_RESULT, "store"), value)])
        tree.set_lineno(1).set_environment(_SANDBOX)
        return tree


class _Includer(NodeTransformer):
    """Puts each included file's text in the place of its tag, so that its names are checked too."""

    def __init__(self, template: Template, folder: Path) -> None:
        self._template, self._folder = template, folder
        self._within: list[Path] = []
        self._count = 0

    def visit_Include(self, node: nodes.Include) -> nodes.Node | list[nodes.Node]:  # noqa: N802
        if not isinstance(node.template, nodes.Const) or node.ignore_missing:
            return node
        where, name = self._template.at(node.lineno), str(node.template.value)
        file, source = read_included(self._folder, name, where)
        self._count += 1
        if file in self._within:
            raise InputError(f'"{name}" includes itself', where=where, fix="Remove that tag.")
        if self._count > MAX_INCLUDES:
            cause = f"this includes files more than {MAX_INCLUDES} times"
            raise InputError(cause, where=where, fix="Use a loop, or join some of them.")
        try:
            tree = _SANDBOX.parse(source)
        except TemplateSyntaxError as error:
            raise InputError(str(error.message), where=f"{file}, line {error.lineno}") from None
        tree.set_lineno(node.lineno, override=True)
        self._within.append(file)
        self.generic_visit(tree)
        self._within.pop()
        return tree.body
