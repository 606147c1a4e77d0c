"""The one template language: sandboxed Jinja, in which an undefined name is an error."""

import re
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import wraps
from pathlib import Path
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import (
    StrictUndefined,
    TemplateSyntaxError,
    Undefined,
    UndefinedError,
    meta,
    nodes,
    pass_context,
)
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from panoptes.core.calls import Level
from panoptes.core.errors import InputError
from panoptes.core.specs import File, Text
from panoptes.core.text import choose_from, did_you_mean
from panoptes.study.files import read_text

MAX_BYTES = 10_000_000
MAX_STEPS = 1_000_000
WORK = "<work>"  # the context's entry for [steps, characters] so far; no template can spell it

_MAX_BITS = 10_000
_MAX_BUILT = 10 * MAX_BYTES
_PADDING = ("center", "ljust", "rjust", "zfill", "indent", "expandtabs", "batch", "slice")
_GROWING = (*_PADDING, "replace", "join", "format")
_WIDTH = re.compile(r"(?:%[-+ #0.]*|\{[^{}:]*:[^{}\d]*)(\d{1,18})")


class TooLargeError(Exception):
    """The text would have at least `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size = size


class TooLongError(Exception):
    """The template takes more than `MAX_STEPS`."""


class Fields:
    """A value whose `fields` a template reads as `value.name`, ahead of any attribute."""

    __slots__ = ()
    level: Level
    fields: Mapping[str, Any]

    def field(self, name: str) -> Any | None:
        return self.fields.get(name)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            undefined=StrictUndefined, keep_trailing_newline=True, optimized=False, finalize=_shown
        )
        # A prompt that differs from run to run would be bought again each time.
        del self.filters["random"], self.globals["lipsum"]
        self.filters |= {"_steps": _steps, "_built": _built, "_shown": _shown}
        self.filters |= {n: _size_checked(n, f) for n, f in self.filters.items() if n in _GROWING}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, Fields):
            if (value := obj.field(attribute)) is not None:
                return value
            if not hasattr(obj, attribute):
                return self.undefined(f'the level "{obj.level}" has no "{attribute}"')
        elif isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = obj if isinstance(obj, Undefined) else getattr(obj, "__wrapped__", obj)
        if isinstance(method, BuiltinMethodType) and method.__name__ in _GROWING:
            args = _listed(args)
            _refuse_past_limit(_growth(method.__name__, method.__self__, *args))
        return super().call(context, obj, *args, **kwargs)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Fields) and isinstance(argument, str):
            return self.getattr(obj, argument)
        return super().getitem(obj, argument)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f'a template cannot use "{attribute}"')

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_BITS:
                raise OverflowError("the number is too large")
        elif operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(times, int):
                    _refuse_past_limit(len(str(items)) * times)
        elif operator == "%":
            _refuse_past_limit(_growth("format", left))
        return _built(context, super().call_binop(context, operator, left, right))


class Meter(NodeTransformer):
    """Rewrites a template so that its loops, and the text that it builds, are counted."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        call = getattr(node, "call", None)
        self.generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("_steps", node.iter)
            case nodes.CallBlock() if call:
                node.call = call  # which must stay a bare call
            case nodes.Concat():
                node.nodes = [_through("_shown", part) for part in node.nodes]
                return _through("_built", node)
            case nodes.Call() | nodes.Filter():
                return _through("_built", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _refuse_past_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError(size)


@pass_context
def _steps(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    work = context.parent[WORK]
    for item in items:
        work[0] += 1
        if work[0] > MAX_STEPS:
            raise TooLongError
        yield item


@pass_context
def _built(context: Context, value: Any) -> Any:
    work = context.parent[WORK]
    work[0] += 1
    if work[0] > MAX_STEPS:
        raise TooLongError
    if isinstance(value, str | list):
        _refuse_past_limit(len(value))
        work[1] += len(value)
        if work[1] > _MAX_BUILT:
            raise TooLargeError(work[1])
    return value


def _size_checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter `function`, made to refuse a result that is too large before building it."""
    first = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        args = _listed(args)
        _refuse_past_limit(_growth(name, *args[first:], *kwargs.values()))
        return function(*args, **kwargs)

    return checked


def _listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)


def _growth(name: str, subject: Any, *args: Any) -> int:
    """About how much text one of the `_GROWING` filters or methods would add."""
    match name, subject, args:
        case "replace", str(), (str(old), str(new), *_):
            return subject.count(old) * len(new)
        case ("join", str(gap), (Sized() as items, *_)) | (
            "join",
            Sized() as items,
            (str(gap), *_),
        ):
            return len(items) * len(gap)
        case "format", str(), _:
            return sum(map(int, _WIDTH.findall(subject)))
        case _, _, (int(width), *_):
            return width * (1 + str(subject).count("\n") if name == "indent" else 1)
    return 0


def _shown(value: Any) -> Any:
    """Refuse what would be printed with its address in memory, which changes with every run."""
    if isinstance(value, str | int | Undefined):
        return value
    if callable(value):
        raise TypeError("this prints a function; check the name, or call it with ()")
    if isinstance(value, Iterator):
        raise TypeError('this prints a sequence that is not yet text; add | join(", ")')
    return value


# Only these, so that a spec from someone else cannot put a file of keys into a prompt.
TEXT_FILES = (".jinja", ".jinja2", ".j2", ".txt", ".md")
MAX_INCLUDES = 200  # in one template, with those of the files that it includes

_INCLUDE = re.compile(r"""\{%[-+]?\s*include\s*(["'])(.+?)\1""")


def study_folder(family: Path) -> Path:
    """The nearest folder above a family's file that has a `study.toml`, or else its own."""
    return next((each for each in family.parents if (each / "study.toml").is_file()), family.parent)


def read_included(folder: Path, name: str, where: object) -> tuple[Path, str]:
    """The file and its text, less the last line break, so that it can stand within a sentence."""
    file = folder / name.replace("\\", "/")
    if not file.resolve().is_relative_to(folder.resolve()):
        fix = "Move it there: a study's folder holds all of its text."
        raise InputError(f'"{name}" is outside the study\'s folder', where=where, fix=fix)
    if file.resolve().suffix.lower() not in TEXT_FILES:
        fix = f"Its name must end in one of {', '.join(TEXT_FILES)}."
        raise InputError(f'"{name}" is not a template file', where=where, fix=fix)
    if not file.is_file():
        fix = "The path starts at the study's folder."
        raise InputError(f'there is no file "{name}" to include', where=where, fix=fix)
    return file, read_text(file, MAX_BYTES).removesuffix("\n")


def included_files(texts: Iterable[Text], family: Path) -> list[Path]:
    """The files that a family's texts include, at any depth. One that is at fault is left out."""
    folder, found, sources = study_folder(family), [], []
    for text in texts:
        with suppress(InputError):
            if isinstance(text, File):
                text = read_text(family.parent / text.file.replace("\\", "/"), MAX_BYTES)
            sources.append(text)
    while sources:
        for _, name in _INCLUDE.findall(sources.pop()):
            with suppress(InputError):
                file, source = read_included(folder, name, family)
                if file not in found:
                    found.append(file)
                    sources.append(source)
    return found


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
