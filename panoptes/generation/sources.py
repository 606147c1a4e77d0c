"""The texts and schemas of a family, whether they are written in its spec or in files."""

from pathlib import Path

import msgspec

from panoptes.core.calls import Schema
from panoptes.core.errors import InputError
from panoptes.core.families import Text
from panoptes.study.folder import named_file
from panoptes.study.sandbox import MOST_BYTES
from panoptes.study.templates import Template
from panoptes.study.text import MB, read_text
from panoptes.study.toml import place

# Only these, so that a spec from someone else cannot put a file of keys into a prompt.
_TEXT_FILES = (".jinja", ".jinja2", ".j2", ".txt", ".md")


def load_template(text: Text, path: Path, *keys: str | int) -> Template:
    """The template that the family at `path` gives under `keys`."""
    where = place(path, *keys)
    if isinstance(text, str):
        if text.endswith(_TEXT_FILES) and len(text.split()) == 1 and "://" not in text:
            cause = f'this would send the words "{text}" as the text'
            raise InputError(cause, where=where, fix=f'Write {{ file = "{text}" }}.')
        return Template(text, where)
    file = named_file(path.parent, text.file)
    if file.resolve().suffix.lower() not in _TEXT_FILES:
        fix = f"Its name must end in one of {', '.join(_TEXT_FILES)}."
        raise InputError(f'"{text.file}" is not a template file', where=where, fix=fix)
    return Template(read_text(file, MOST_BYTES), file)


def load_schema(schema: str | Schema | None, path: Path, *keys: str | int) -> Schema | None:
    where: object = place(path, *keys)
    if isinstance(schema, str):
        inline = schema.lstrip().startswith("{")
        where = where if inline else named_file(path.parent, schema)
        text = schema if inline else read_text(named_file(path.parent, schema), MB)
        try:
            schema = msgspec.json.decode(text, type=Schema)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"this is not a JSON object ({error})", where=where) from None
    if schema is None:
        return None
    if schema.get("type") != "object":
        fix = 'Give it type = "object", and put the answer under `properties`.'
        raise InputError("the APIs take only a schema of an object", where=where, fix=fix)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise InputError("`properties` must be a table, and `required` a list", where=where)
    for name in required:
        if str(name) not in properties:
            cause = f'"{name}" is required, and is not among the properties'
            raise InputError(cause, where=where, fix="Check its spelling.")
    return schema
