"""Reading a TOML file into a struct. Each fault is named by its file, its key and its fix."""

import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from panoptes.core.errors import InputError, ManyInputErrors, Problem, refuse_newer
from panoptes.core.specs import SPEC_FORMAT
from panoptes.core.text import choose_from, clipped, did_you_mean
from panoptes.study.files import lost_backslash, read_text

T = TypeVar("T")
Keys = tuple[str | int, ...]

_MAX_DEPTH = 64
_MAX_ERRORS = 20
_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)
_SECRET = re.compile(r"key|secret|password|authorization|token$", re.IGNORECASE)
_KINDS = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a [list]",
    "object": "a table",
}
# A pattern for the parser's message or the line at fault, and the usual fix.
_SYNTAX_FIXES = (
    (
        r"(?m)^<{7}",
        "Finish git's merge. Keep each side's tables whole: lines that both have are shown once.",
    ),
    (r"^Cannot (overwrite|declare)|^Duplicate", "This key or table appears twice: keep one."),
    (r"(?m)^```", "Delete the lines of ``` that came with the pasted text."),
    (r"[“”\u2018\u2019]", 'Type straight quotes ("), not curly ones.'),
    ("\u00a0", "The line has a non-breaking space: type a plain one."),
    (r"^Unescaped|hex value|scalar value", "Double each backslash, or use 'single quotes'."),
    (r"^Illegal character '\\n'|^Unterminated", 'Close the quotes. Text of many lines needs """.'),
    (r"\b(True|False|TRUE|FALSE)\b", "Write true and false in lower case."),
    (r"^Expected '='", 'Write key = value, with "quotes" around a key that has spaces.'),
    (r"^Unclosed array", "Put commas between the items, and ] after the last."),
    (r"inline table|^Invalid initial", "A { table } must fit on one line; or write a [table]."),
    (r"^Invalid value", 'Text needs "quotes"; a number is written as 1000 or 0.5.'),
    (r"^Expected newline", 'Text needs "quotes"; a number is written as 1000 or 0.5.'),
)


def read_toml(path: Path, kind: type[T], hints: Mapping[str, str] | None = None) -> T:
    """Read a TOML file into the struct `kind`, or raise `InputError` with all of its faults.

    `hints` gives the fix for keys that people put there by mistake.
    """
    data = _parse(path)
    if isinstance(data.get("format"), int):
        refuse_newer(data.pop("format"), SPEC_FORMAT, where=path)
    raise_all(list(_unusable(path, data)))
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise_all(list(_FaultFinder(path, kind, hints or {}).within(data, kind, ())))
        raise InputError(str(error), where=path) from None


def place(path: object, *keys: str | int) -> str:
    """Return a key's place in a file for an error message, such as `a.toml, exclude[2]`."""
    dotted = ""
    for key in keys:
        if isinstance(key, int):
            dotted += f"[{key + 1}]"
        else:
            dotted += f".{key}" if _BARE_KEY.fullmatch(key) else f'."{clipped(key)}"'
    return f"{path}, {dotted.removeprefix('.')}" if keys else str(path)


def raise_all(errors: Sequence[InputError]) -> None:
    """Raise the errors as one, if there are any."""
    if errors:
        raise errors[0] if len(errors) == 1 else ManyInputErrors(errors[:_MAX_ERRORS])


def lost_backslashes(path: Path, spec: object) -> Iterator[Problem]:
    """Yield a `Problem` for each text in a spec whose backslash TOML has read as an escape."""
    for keys, value in _leaves(path, msgspec.to_builtins(spec), ()):
        if isinstance(value, str) and (cause := lost_backslash(value)):
            fix = "Double each backslash, or use 'single quotes'."
            yield Problem("lost-backslash", place(path, *keys), cause, fix)


def _parse(path: Path) -> dict[str, Any]:
    """Parse a TOML file, or raise `InputError` with the line at fault and the usual fix."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        cause, _, position = str(error).partition(" (at ")
        number = int(found[1]) if (found := re.match(r"line (\d+)", position)) else None
        # The line is searched and never shown, in case someone has put a key on it.
        evidence = cause + "\n" + (text.split("\n")[number - 1] if number else "")
        raise InputError(
            f"this is not valid TOML ({cause})",
            where=f"{path}, line {number}" if number else f"{path}, at the end",
            fix=next((fix for sign, fix in _SYNTAX_FIXES if re.search(sign, evidence)), None),
        ) from None


def _too_deep(path: Path) -> InputError:
    """Return the error for a file whose tables and lists are nested too deeply."""
    cause = f"tables and lists are nested more than {_MAX_DEPTH} deep"
    return InputError(cause, where=path, fix="Flatten them.")


def _leaves(path: Path, value: object, keys: Keys) -> Iterator[tuple[Keys, object]]:
    """Yield each value inside nested tables and lists, with the keys that lead to it."""
    if len(keys) > _MAX_DEPTH:
        raise _too_deep(path)
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _leaves(path, item, (*keys, key))
    else:
        yield keys, value


def _unusable(path: Path, data: object) -> Iterator[InputError]:
    """Yield an error for each date or out-of-range number, which no log or request could hold."""
    for keys, value in _leaves(path, data, ()):
        if not isinstance(value, str | int | float):
            cause, fix = "a date or time cannot be used here", f'Write it as text: "{value}".'
            yield InputError(cause, where=place(path, *keys), fix=fix)
        elif not isinstance(value, str) and (abs(value) >= 2**63 or math.isnan(value)):
            yield InputError("this number is out of range", where=place(path, *keys))


class _FaultFinder:
    """Finds every fault in a value. msgspec stops at the first, and leaves out a table's keys."""

    def __init__(self, path: Path, root: Any, hints: Mapping[str, str]) -> None:
        self.path = path
        self.hints = hints
        self.top_level = _fields(root)

    def within(self, value: Any, kind: Any, keys: Keys) -> Iterator[InputError]:
        """Yield an error for each part of `value` that does not fit the type `kind`."""
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            inner = list(self._inside(value, kind, keys))
            yield from inner or [self._type_error(value, kind, keys, str(error))]

    def _inside(self, value: Any, kind: Any, keys: Keys) -> Iterator[InputError]:
        """Yield the errors in the entries of a table, or in the items of a list."""
        shapes = _union_members(kind)
        structs = [shape for shape in shapes if _fields(shape)]
        if isinstance(value, dict) and structs:
            nearest = max(structs, key=lambda struct: len(_fields(struct).keys() & value.keys()))
            yield from self._in_struct(value, nearest, keys)
        for shape in shapes:
            origin, parts = get_origin(shape), get_args(shape)
            if isinstance(value, dict) and origin is dict:
                for key, item in value.items():
                    yield from self.within(item, parts[1], (*keys, key))
            elif isinstance(value, list) and (origin is list or ... in parts):
                for index, item in enumerate(value):
                    yield from self.within(item, parts[0], (*keys, index))

    def _in_struct(self, value: dict[str, Any], struct: Any, keys: Keys) -> Iterator[InputError]:
        """Yield an error for each key of a table that is wrong, unknown or missing for `struct`."""
        fields, config = _fields(struct), struct.__struct_config__
        unknown = [key for key in value if key not in fields and key != config.tag_field]
        for key, item in value.items():
            if key in fields:
                yield from self.within(item, fields[key].type, (*keys, key))
            elif key in unknown and config.forbid_unknown_fields:
                fix = self._fix_unknown(key, item, list(fields), keys)
                yield InputError("unknown key", where=place(self.path, *keys, key), fix=fix)
        for name, field in fields.items():
            if field.required and name not in value and not did_you_mean(name, unknown):
                where = place(self.path, *keys)
                yield InputError(f'"{name}" is missing', where=where, fix=f"Add {name} = ...")

    def _fix_unknown(self, key: str, value: object, known: list[str], keys: Keys) -> str:
        """Return the advice for an unknown key, such as where it belongs or what was meant."""
        if keys and key[:1].isdigit() and isinstance(value, dict):
            return f'A name with a dot needs quotes: "{keys[-1]}.{key}".'
        if key.casefold() in self.hints:
            return self.hints[key.casefold()]
        if keys and key in self.top_level:
            return "It belongs at the top of the file, above the first [table]."
        return choose_from(key, known)

    def _type_error(self, value: object, kind: Any, keys: Keys, message: str) -> InputError:
        """Reword msgspec's `message` about a value of the wrong type, in TOML's terms."""
        where = place(self.path, *keys)
        fix = self._fix_shape(value, keys, message)
        literals = [
            get_args(shape) for shape in _union_members(kind) if get_origin(shape) is Literal
        ]
        if literals and isinstance(value, str):
            known = [str(choice) for group in literals for choice in group]
            cause = f'"{clipped(value)}" is not a choice'
            return InputError(cause, where=where, fix=choose_from(value, known))
        if not (found := re.match(r"Expected `(.+?)`(.*?)(, got `\w+`)?$", message)):
            return InputError(message, where=where)
        if found[2] == " of length >= 1":
            return InputError("this is empty", where=where, fix="Fill it in.")
        kinds = [_KINDS.get(name, name) for name in found[1].split(" | ") if name != "null"]
        expected = " or ".join(filter(None, (", ".join(kinds[:-1]), kinds[-1]))) + found[2]
        if isinstance(value, dict | list) or _SECRET.search(str(keys[-1:])):
            return InputError(f"this must be {expected}", where=where, fix=fix)
        given = clipped(msgspec.json.encode(value).decode())
        if "array" in found[1] and not fix:
            fix = f"Write [{given}]."
        return InputError(f"this must be {expected}, not {given}", where=where, fix=fix)

    def _fix_shape(self, value: object, keys: Keys, message: str) -> str | None:
        """Return the advice for a value under the wrong kind of heading, if that is the fault."""
        if len(keys) > 1 and keys[-1] in self.top_level and "got" in message:
            return "If it is meant for the whole file, move it above the first [table]."
        dotted = ".".join(map(str, keys))
        if message.startswith("Expected `array`") and isinstance(value, dict):
            return f"Write its heading with double brackets: [[{dotted}]]."
        if message.startswith("Expected `object`"):
            named = ".NAME" if isinstance(value, list) else ""
            return f"Write its keys under a heading: [{dotted}{named}]."
        return None


def _union_members(kind: Any) -> list[Any]:
    """Return the types that a union allows, without `None` and without their constraints."""
    if get_origin(kind) is Annotated:
        return _union_members(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [shape for member in get_args(kind) for shape in _union_members(member)]
    return [] if kind is NoneType else [kind]


def _fields(kind: Any) -> dict[str, msgspec.structs.FieldInfo]:
    """Return a struct type's fields by their names in TOML, or none for any other type."""
    if get_origin(kind) or not (isinstance(kind, type) and issubclass(kind, msgspec.Struct)):
        return {}
    return {field.encode_name: field for field in msgspec.structs.fields(kind)}
