"""The parts of a request that all three APIs share: cache marks, schemas, tools and images.

A cache mark asks the provider to keep the prompt up to that point. A write costs a quarter more
than plain input, and a read a tenth of it or less. The scheduler therefore marks only what will be
read again, and puts its choice in a request's `cache_marks`.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import blake2b
from io import BytesIO
from threading import Event, Lock
from typing import Any

import msgspec
from msgspec.structs import replace

from panoptes.core.calls import (
    Api,
    Image,
    Message,
    ModelSpec,
    Part,
    Reasoning,
    Request,
    Schema,
    Tool,
    images_in,
)
from panoptes.core.errors import InputError
from panoptes.providers.errors import NO_SCHEMA, CallError
from panoptes.providers.vendors import (
    claude_version,
    gpt_version,
    has_own_marks,
    is_claude,
    vendor_of,
)
from panoptes.providers.wire import Document

CLAUDE_MARK = {"cache_control": {"type": "ephemeral"}}
GPT_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
MIN_TOKENS = 512  # no model caches a shorter prefix

_CLAUDE_LIFE_S, _GPT_LIFE_S = 300.0, 1800.0  # from the last use
_WRITTEN_WITHIN_S = 15.0  # an entry can be read as soon as its writer's reply has begun
_PREFIXES_KEPT = 10_000

_NAMED_CHILDREN = ("properties", "$defs", "definitions")
_LISTED_CHILDREN = ("anyOf", "prefixItems")
_NEVER_STRICT = frozenset({"oneOf", "allOf", "not", "if", "patternProperties", "uniqueItems"})

_ORIENTATION = 0x0112  # the EXIF tag
# Claude refuses longer sides, in pixels, and is stricter with a request that has many images.
_MAX_SIDE, _MAX_SIDE_AMONG_MANY, _MANY = 8000, 3000, 20
_MB = 1 << 20


def cache_life_s(model: ModelSpec) -> float | None:
    """Return the seconds for which the model caches a prefix on request, or `None` if unused."""
    if model.cache is False:
        return None
    if takes_gpt_marks(model):
        return _GPT_LIFE_S
    can_mark = model.resolved_api == "messages" or vendor_of(model.provider).marks_cache
    is_too_old = (0, 0) < claude_version(model.model_id) < (3, 7)  # the clouds refuse their marks
    by_default = (is_claude(model) or model.provider == "sim") and not is_too_old
    by_default &= not has_own_marks(model)  # a request may have only four
    return _CLAUDE_LIFE_S if can_mark and (model.cache or by_default) else None


def takes_gpt_marks(model: ModelSpec) -> bool:
    """Return whether the model is a GPT that takes cache marks, and bills for cache writes.

    Earlier ones cache unasked, and for free. A deployment elsewhere than at OpenAI may refuse the
    marks, so its spec must ask for them.
    """
    is_wanted = model.provider == "openai" or model.cache is not None
    is_gpt = model.resolved_api != "messages" and gpt_version(model.model_id) >= (5, 6)
    return is_gpt and is_wanted


def marks_of(request: Request) -> tuple[int, ...]:
    """Return the numbers of the messages to mark for the cache, where 0 is the system prompt.

    If the scheduler planned none, `cache = true` marks the system prompt.
    """
    if request.cache_marks is None:
        return (0,) if request.model.cache else ()
    return request.cache_marks


def with_gpt_mode(options: Document, request: Request) -> Document:
    """Return `options`, with a GPT's automatic caching off if we have chosen what to cache."""
    is_decided = request.cache_marks is not None or request.model.cache is False
    if is_decided and takes_gpt_marks(request.model):
        return {"prompt_cache_options": {"mode": "explicit"}} | options
    return options


def prefix_keys(request: Request) -> list[bytes]:
    """Return a hash of each prefix of the request: with no messages, with one, and so on."""
    root = request.model.model, request.model.options, request.tools, request.schema, request.system
    digest, keys = blake2b(digest_size=16), []
    for piece in (root, *request.messages):
        digest.update(msgspec.json.encode(piece))
        keys.append(digest.digest())
    return keys


class FirstWrites:
    """Holds back calls that share a prompt prefix until the first has written it to the cache.

    Two hundred calls that were sent at once would each pay for a write.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._writers: OrderedDict[bytes, Event] = OrderedDict()

    @contextmanager
    def in_turn(self, request: Request) -> Iterator[None]:
        """Enter once no other call is writing one of this request's prefixes to the cache."""
        if not request.cache_marks:
            yield
            return
        keys, done = prefix_keys(request), Event()
        deadline = time.monotonic() + _WRITTEN_WITHIN_S
        try:
            for mark in request.cache_marks:  # the shortest first, so no two wait for each other
                with self._lock:
                    writer = self._writers.setdefault(keys[mark], done)
                    self._writers.move_to_end(keys[mark])
                    if len(self._writers) > _PREFIXES_KEPT:
                        self._writers.popitem(last=False)
                if writer is not done:
                    writer.wait(deadline - time.monotonic())
            yield
        finally:
            done.set()


def anthropic_format(schema: Schema, max_unions: int | None) -> Document:
    """Return the schema as Anthropic's output format, with its bounds moved into descriptions.

    Raises `CallError` if more than `max_unions` of its fields have several types.
    """
    if max_unions is not None and (found := _count_unions(schema)) > max_unions:
        cause = f"the schema has {found} fields of several types, and the provider allows"
        raise CallError("stop_model", "refused_option", f"{cause} {max_unions}", fix=NO_SCHEMA)
    return {"type": "json_schema", "schema": _anthropic_schema(msgspec.json.encode(schema))}


def openai_format(schema: Schema) -> Schema:
    """Return the schema as OpenAI's output format, strict if it can be enforced as written."""
    return _openai_format(msgspec.json.encode(schema))


def with_format(body: Document, option: str, form: Document, key: str | None = None) -> Document:
    """Return a copy of `body` with the output format `form` at `[option]` or `[option][key]`.

    Raises `CallError` if the model's options have already set that place.
    """
    if key is None and option not in body:
        return body | {option: form}
    given = body.get(option, {})
    if key is not None and isinstance(given, dict) and key not in given:
        return body | {option: {**given, key: form}}
    cause = f"the option `{option}` and the answer's schema both set the format"
    raise CallError("stop_model", "refused_option", cause, fix="Remove one of them.")


def _count_unions(node: object) -> int:
    """Count the fields in a JSON schema that allow several types."""
    if isinstance(node, dict):
        is_union = any(isinstance(node.get(key), list) for key in ("anyOf", "type"))
        return is_union + _count_unions(list(node.values()))
    return sum(map(_count_unions, node)) if isinstance(node, list) else 0


@lru_cache(maxsize=256)
def _anthropic_schema(encoded: bytes) -> Schema:
    """Return the JSON-encoded schema as Anthropic's SDK rewrites it, or as it is if that fails."""
    from anthropic import transform_schema

    schema: Schema = msgspec.json.decode(encoded)
    try:
        return transform_schema(schema)
    except (ValueError, TypeError, AttributeError, AssertionError):
        return schema  # the server says what is wrong with it, or takes it


@lru_cache(maxsize=256)
def _openai_format(encoded: bytes) -> Schema:
    """Do the work of `openai_format`, on a schema that is JSON-encoded so that it can be cached."""
    schema = msgspec.json.decode(encoded)
    strict = _make_strict(schema) and schema.get("type") == "object"
    return {
        "name": "answer",
        "schema": schema if strict else msgspec.json.decode(encoded),
        "strict": strict,
    }


def _make_strict(node: Any) -> bool:
    """Forbid unnamed properties throughout a schema, and say whether strict mode then takes it."""
    if not isinstance(node, dict) or not _NEVER_STRICT.isdisjoint(node):
        return False
    if "properties" in node or node.get("type") == "object":
        names = set(node.get("properties", ()))
        is_open = node.setdefault("additionalProperties", not names) is not False
        if is_open or names != set(node.get("required", ())):
            return False
    children = [node["items"]] if "items" in node else []
    children += [child for key in _NAMED_CHILDREN for child in node.get(key, {}).values()]
    children += [child for key in _LISTED_CHILDREN for child in node.get(key, ())]
    return all(map(_make_strict, children))


def kept_blocks(message: Message, api: Api) -> list[Document]:
    """Return the blocks, such as signed reasoning, that `api` wants sent back with this turn."""
    return [p.block for p in message.parts if isinstance(p, Reasoning) and p.api == api]


def with_mark(content: str | list[Document], mark: Document, kind: str = "text") -> list[Document]:
    """Return a message's content as a list of parts, with the cache mark on the last."""
    *before, last = [{"type": kind, "text": content}] if isinstance(content, str) else content
    return [*before, last | mark]


def parameters_of(tool: Tool) -> Schema:
    """Return the schema of a tool's arguments, which is an empty object if it takes none."""
    return tool.parameters or {"type": "object", "properties": {}}


def with_tools(body: Document, declared: list[Document]) -> Document:
    """Return `body` with the request's tools after any that its options name."""
    return body | {"tools": [*body.get("tools", ()), *declared]} if declared else body


def check_images(request: Request) -> None:
    """Raise `InputError`, naming the file, for an image that the request's model would refuse."""
    model, images = request.model, images_in(request)
    max_mb = vendor_of(model.provider).max_image_mb
    max_side = _MAX_SIDE_AMONG_MANY if len(images) > _MANY else _MAX_SIDE
    for image in images:
        if is_claude(model) and image.longest_side > max_side:
            among = f" in a request with over {_MANY} images" if len(images) > _MANY else ""
            raise InputError(
                f'"{image.name}" has a side of {image.longest_side:,} pixels, '
                f"and Claude takes {max_side:,}{among}",
                where=model.model,
                fix="Scale it down to 2,000 pixels. Each turn repeats the images before it.",
            )
        if max_mb and image.size * 4 / 3 > max_mb * _MB:
            raise InputError(
                f'"{image.name}" has {image.size / _MB:.1f} MB, and this provider takes '
                f"{max_mb * 3 / 4:g} MB, which is {max_mb} MB as base64",
                where=model.model,
                fix="Scale it down to 2,000 pixels, or save it as a JPEG.",
            )


def with_images_upright(request: Request) -> Request:
    """Return the request with its photos rotated as their EXIF tags say, which servers ignore."""

    def rotated(part: Part) -> Part:
        """Return an image the right way up, and any other part as it is."""
        return replace(part, data=upright(part.data)) if isinstance(part, Image) else part

    if not images_in(request):
        return request
    messages = (Message(each.role, tuple(map(rotated, each.parts))) for each in request.messages)
    return replace(request, messages=tuple(messages))


@lru_cache(maxsize=32)
def upright(data: bytes) -> bytes:
    """Return an image's bytes, rotated as its EXIF tag says, or unchanged if it needs no turn."""
    from PIL import Image as Pillow
    from PIL import ImageOps, JpegImagePlugin

    try:
        picture = Pillow.open(BytesIO(data))
        # The base class reads the header alone. A PNG's own method would decode the whole file.
        if Pillow.Image.getexif(picture).get(_ORIENTATION) not in range(2, 9):
            return data
        rotated, saved = ImageOps.exif_transpose(picture), BytesIO()
        if isinstance(picture, JpegImagePlugin.JpegImageFile):  # at its own quality and size
            sampling = JpegImagePlugin.get_sampling(picture)
            tables = picture.quantization
            rotated.save(saved, "JPEG", qtables=tables, subsampling=sampling, optimize=True)
        else:
            rotated.save(saved, picture.format, quality=95)
    except (OSError, ValueError, SyntaxError, Pillow.DecompressionBombError):
        return data  # the server says what is wrong with it
    return saved.getvalue()
