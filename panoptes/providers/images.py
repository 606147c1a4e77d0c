"""Images as providers want them: the right way up, and within their limits."""

from functools import lru_cache
from io import BytesIO

from msgspec.structs import replace

from panoptes.core.calls import Image, Message, Part, Request, images_in
from panoptes.core.errors import InputError
from panoptes.providers.vendors import is_claude, vendor_of

_ORIENTATION = 0x0112  # the EXIF tag
# Claude refuses longer sides, in pixels, and is stricter with a request that has many images.
_MAX_SIDE, _MAX_SIDE_AMONG_MANY, _MANY = 8000, 3000, 20
_MB = 1 << 20


def check_images(request: Request) -> None:
    """Raise `InputError`, naming the file, for an image that the request's model would refuse."""
    model, images = request.model, images_in(request)
    max_bytes = vendor_of(model.provider).max_image_bytes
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
        if max_bytes and image.size * 4 / 3 > max_bytes:
            raise InputError(
                f'"{image.name}" has {image.size / _MB:.1f} MB, and this provider takes '
                f"{max_bytes * 3 / 4 / _MB:g} MB, which is {max_bytes // _MB} MB as base64",
                where=model.model,
                fix="Scale it down to 2,000 pixels, or save it as a JPEG.",
            )


def with_images_upright(request: Request) -> Request:
    """Return the request with its photos turned as their EXIF tags say, which servers ignore."""

    def turned(part: Part) -> Part:
        return replace(part, data=upright(part.data)) if isinstance(part, Image) else part

    if not images_in(request):
        return request
    messages = (Message(each.role, tuple(map(turned, each.parts))) for each in request.messages)
    return replace(request, messages=tuple(messages))


@lru_cache(maxsize=32)
def upright(data: bytes) -> bytes:
    """Return an image's file as people see it. One that needs no turning is left byte for byte."""
    from PIL import Image as Pillow
    from PIL import ImageOps, JpegImagePlugin

    try:
        picture = Pillow.open(BytesIO(data))
        # The base class reads the header alone. A PNG's own method would decode the whole file.
        if Pillow.Image.getexif(picture).get(_ORIENTATION) not in range(2, 9):
            return data
        turned, saved = ImageOps.exif_transpose(picture), BytesIO()
        if isinstance(picture, JpegImagePlugin.JpegImageFile):  # at its own quality and size
            sampling = JpegImagePlugin.get_sampling(picture)
            tables = picture.quantization
            turned.save(saved, "JPEG", qtables=tables, subsampling=sampling, optimize=True)
        else:
            turned.save(saved, picture.format, quality=95)
    except (OSError, ValueError, SyntaxError, Pillow.DecompressionBombError):
        return data  # the server says what is wrong with it
    return saved.getvalue()
