"""The Jinja environment of templates: it runs no code, has no randomness, and bounds its work.

Jinja's own sandbox keeps a template from Python's insides. The limits here keep a mistake, such as
a loop in a loop, from filling the memory before the size of the prompt can be refused."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import wraps
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import StrictUndefined, Undefined, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from panoptes.core.calls import Level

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
