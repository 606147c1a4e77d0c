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
from panoptes.study.files import named_file, read_text

MAX_BYTES = 10_000_000
MAX_STEPS = 1_000_000
WORK = "<work>"  # the context's entry for [steps, characters] so far; no template can spell it

_MAX_BITS = 10_000
_MAX_BUILT = 10 * MAX_BYTES
_PADDING = ("center", "ljust", "rjust", "zfill", "indent", "expandtabs", "batch", "slice")
_GROWING = (*_PADDING, "replace", "join", "format")
_WIDTH = re.compile(r"(?:%[-+ #0.]*|\{[^{}:]*:[^{}\d]*)(\d{1,18})")


class TooLargeError(Exception):
    """A template's text would have at least `size` bytes, which is over the limit."""

    def __init__(self, size: int) -> None:
        self.size = size


class TooLongError(Exception):
    """A template takes more than `MAX_STEPS` steps to render."""


class Fields:
    """A value whose `fields` a template reads as `value.name`, ahead of any attribute."""

    __slots__ = ()
    level: Level
    fields: Mapping[str, Any]

    def field(self, name: str) -> Any | None:
        """Return the field of this name, or `None` if there is none."""
        return self.fields.get(name)


class Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja environment with no randomness, which limits how much text a template can build."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            undefined=StrictUndefined,
            keep_trailing_newline=True,
            optimized=False,
            finalize=_printable,
        )
        # A prompt that differs from run to run would be bought again each time.
        del self.filters["random"], self.globals["lipsum"]
        self.filters |= {
            "_count_steps": _count_steps,
            "_count_text": _count_text,
            "_printable": _printable,
        }
        self.filters |= {n: _size_checked(n, f) for n, f in self.filters.items() if n in _GROWING}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up `obj.attribute`, preferring a field or key to a Python attribute."""
        if isinstance(obj, Fields):
            if (value := obj.field(attribute)) is not None:
                return value
            if not hasattr(obj, attribute):
                return self.undefined(f'the level "{obj.level}" has no "{attribute}"')
        elif isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function for a template, unless its result would be too long a string."""
        method = obj if isinstance(obj, Undefined) else getattr(obj, "__wrapped__", obj)
        if isinstance(method, BuiltinMethodType) and method.__name__ in _GROWING:
            args = _with_lists(args)
            _refuse_past_limit(_growth(method.__name__, method.__self__, *args))
        return super().call(context, obj, *args, **kwargs)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Look up `obj[argument]`, which for a field is the same as `obj.argument`."""
        if isinstance(obj, Fields) and isinstance(argument, str):
            return self.getattr(obj, argument)
        return super().getitem(obj, argument)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Raise `SecurityError` at once when a template reads a forbidden attribute."""
        raise SecurityError(f'a template cannot use "{attribute}"')

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Apply `+`, `*`, `**` or `%` for a template, refusing a result that would be too large."""
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_BITS:
                raise OverflowError("the number is too large")
        elif operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(times, int):
                    _refuse_past_limit(len(str(items)) * times)
        elif operator == "%":
            _refuse_past_limit(_growth("format", left))
        return _count_text(context, super().call_binop(context, operator, left, right))


class Meter(NodeTransformer):
    """Rewrites a template so that its loops, and the text that it builds, are counted."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        """Wrap each loop, call, filter and concatenation in a filter that counts its work."""
        call = getattr(node, "call", None)
        self.generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _in_filter("_count_steps", node.iter)
            case nodes.CallBlock() if call:
                node.call = call  # which must stay a bare call
            case nodes.Concat():
                node.nodes = [_in_filter("_printable", part) for part in node.nodes]
                return _in_filter("_count_text", node)
            case nodes.Call() | nodes.Filter():
                return _in_filter("_count_text", node)
        return node


def _in_filter(name: str, node: nodes.Node) -> nodes.Filter:
    """Return a Jinja node that passes `node` through the filter of this name."""
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _refuse_past_limit(size: int) -> None:
    """Raise `TooLargeError` if `size` is more than a template's text may have."""
    if size > MAX_BYTES:
        raise TooLargeError(size)


@pass_context
def _count_steps(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    """Yield a template loop's items, and raise `TooLongError` once there have been too many."""
    work = context.parent[WORK]
    for item in items:
        work[0] += 1
        if work[0] > MAX_STEPS:
            raise TooLongError
        yield item


@pass_context
def _count_text(context: Context, value: Any) -> Any:
    """Return `value`, having counted it against the template's limits on steps and text."""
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
    """Wrap a Jinja filter so that it refuses a result that is too large before building it."""
    first = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        args = _with_lists(args)
        _refuse_past_limit(_growth(name, *args[first:], *kwargs.values()))
        return function(*args, **kwargs)

    return checked


def _with_lists(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments with each iterator turned into a list, so that it can be measured."""
    return tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)


def _growth(name: str, subject: Any, *args: Any) -> int:
    """Estimate how many characters the filter or string method `name` would add to `subject`."""
    match name, subject, args:
        case "replace", str(), (str(old), str(new), *_):
            return subject.count(old) * len(new)
        case "join", str(gap), (Sized() as items, *_):  # the method
            return len(items) * len(gap)
        case "join", Sized() as items, (str(gap), *_):  # the filter
            return len(items) * len(gap)
        case "format", str(), _:
            return sum(map(int, _WIDTH.findall(subject)))
        case _, _, (int(width), *_):
            return width * (1 + str(subject).count("\n") if name == "indent" else 1)
    return 0


def _printable(value: Any) -> Any:
    """Return `value`, or raise `TypeError` if it would print as an address in memory.

    That changes with every run, and so would the prompt.
    """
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
    """Return the nearest folder above a file that has a `study.toml`, or the file's own."""
    return next((each for each in family.parents if (each / "study.toml").is_file()), family.parent)


def require_text_file(file: Path, name: str, where: object) -> None:
    """Raise `InputError` unless the file that a spec calls `name` has a template's ending."""
    if file.resolve().suffix.lower() not in TEXT_FILES:
        fix = f"Its name must end in one of {', '.join(TEXT_FILES)}."
        raise InputError(f'"{name}" is not a template file', where=where, fix=fix)


def read_included(folder: Path, name: str, where: object) -> tuple[Path, str]:
    """Return the path and text of a file that a template includes from the study's folder.

    The last line break is dropped, so that the text can stand within a sentence.
    """
    file = named_file(folder, name)
    if not file.resolve().is_relative_to(folder.resolve()):
        fix = "Move it there: a study's folder holds all of its text."
        raise InputError(f'"{name}" is outside the study\'s folder', where=where, fix=fix)
    require_text_file(file, name, where)
    if not file.is_file():
        fix = "The path starts at the study's folder."
        raise InputError(f'there is no file "{name}" to include', where=where, fix=fix)
    return file, read_text(file, MAX_BYTES).removesuffix("\n")


def included_files(texts: Iterable[Text], family: Path) -> list[Path]:
    """Return the files that a family's texts include, at any depth, skipping any unreadable one."""
    folder, found, sources = study_folder(family), [], []
    for text in texts:
        with suppress(InputError):
            if isinstance(text, File):
                text = read_text(named_file(family.parent, text.file), MAX_BYTES)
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
            fix = None if "looking for" in cause else _RAW
            raise InputError(cause, where=where, fix=fix) from None
        except (RecursionError, SyntaxError):
            raise InputError("this is nested too deeply", where=where, fix="Flatten it.") from None

    def at(self, line: int | None) -> str:
        """Return the place of one of the template's lines, for an error message."""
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
        """Fill in the template. Raises `InputError` if that fails or gives more than 10 MB."""
        try:
            text = self.source if self.is_plain else self._run(values)
            if (size := len(text) if text.isascii() else len(text.encode())) > MAX_BYTES:
                raise TooLargeError(size)
        except Exception as error:  # whatever an expression raises is a fault in the template
            raise self._explain(error) from None
        return text

    def _is_plain(self) -> bool:
        """Return whether the source has no Jinja syntax, and so needs no rendering."""
        return not _SYNTAX.search(self.source)

    def _parse(self) -> nodes.Template:
        """Return the template's syntax tree, with each included file in the place of its tag."""
        tree = _SANDBOX.parse(self.source)
        if self._folder:
            _Includer(self, self._folder).visit(tree)
        return tree

    def _context(self, values: Mapping[str, Any]) -> Context:
        """Return a Jinja context with these values, and with its counts of work at zero."""
        scope = {**_SANDBOX.globals, **values, WORK: [0, 0]}
        return Context(_SANDBOX, scope, None, self._compiled.blocks)

    def _run(self, values: Mapping[str, Any]) -> str:
        """Render the compiled template, stopping as soon as its text is too large."""
        # `Template.render` would build any amount of text, and copies the values twice.
        parts, size = [], 0
        for part in self._compiled.root_render_func(self._context(values)):
            parts.append(part)
            if (size := size + len(part)) > MAX_BYTES:
                raise TooLargeError(size)
        return "".join(parts)

    def _check_tree(self) -> None:
        """Raise `InputError` for an unknown filter, or a tag that would load another file."""
        for use in self.tree.find_all(nodes.Filter):  # in a branch, Jinja waits until it is taken
            if use.name not in _SANDBOX.filters:
                cause, where = f'there is no filter "{use.name}"', self.at(use.lineno)
                near = did_you_mean(use.name, _SANDBOX.filters)
                raise InputError(
                    cause, where=where, fix=_NO_RANDOM if use.name == "random" else near
                )
        for node in self.tree.find_all(nodes.Stmt):
            if isinstance(node, nodes.Include | nodes.Import | nodes.FromImport | nodes.Extends):
                cause, fix = "a template cannot load another file", "Put the text in this template."
                if self._folder:
                    cause += " in this way"
                    fix = 'Write {% include "FILE.txt" %}, with nothing but the name.'
                raise InputError(cause, where=self.at(node.lineno), fix=fix)

    def _explain(self, error: Exception) -> InputError:
        """Turn an exception from rendering into an `InputError` that names the line and a fix."""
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
    """A Jinja expression, such as a `when`, which gives a value. The `{{` and `}}` are optional."""

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Return the expression's value, given these variables.

        Raises `InputError` if that fails.
        """
        context = self._context(values)
        try:
            list(self._compiled.root_render_func(context))
            if isinstance(result := context.vars[_RESULT], Undefined):
                str(result)  # which raises its error
        except Exception as error:
            raise self._explain(error) from None
        return result

    def _is_plain(self) -> bool:
        """Return false, since an expression is always evaluated."""
        return False

    def _parse(self) -> nodes.Template:
        """Return the syntax tree of a template that stores the expression's value."""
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
        """Return the parsed content of the file that an `include` tag names."""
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
