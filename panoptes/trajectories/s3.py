"""Objects on S3, or on any server that speaks it. Settings come from the usual `AWS_` variables."""

import os
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import file_digest, md5
from io import RawIOBase
from pathlib import Path
from shutil import copyfileobj
from typing import Any
from urllib.parse import quote, urlencode

from panoptes.core.errors import InputError, PanoptesError
from panoptes.study.env import environment, exported

SCHEME = "s3://"
ABSENT = "absent"  # the version of an object that does not exist

_SETTINGS = (
    "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL. "
    "If .env has the address, it needs the keys too."
)
_REFUSED = ("403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken")
_NO_TAGS = ("NotImplemented", "MethodNotAllowed", "InvalidArgument", "NoSuchTagSet", "AccessDenied")
_PROPERTIES = (
    "Metadata",
    "CacheControl",
    "ContentDisposition",
    "ContentLanguage",
    "ContentType",
    "StorageClass",
    "ServerSideEncryption",
    "SSEKMSKeyId",
    "BucketKeyEnabled",
)
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict")


class StaleError(Exception):
    """The object is no longer the version that a conditional write named."""


@contextmanager
def settings_from(folder: Path) -> Iterator[None]:
    """Export the S3 settings in `folder/.env`, since boto3 reads only the environment."""
    with exported(environment(folder), ("AWS_", "PANOPTES_")):
        yield


def objects(url: str) -> Iterator[tuple[str, str]]:
    """Yield the URL and ETag of the object at `url`, and of every one below it."""
    bucket, key = _split(url)
    below = f"{key}/" if key else ""
    with _client(url) as client:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
            for found in page.get("Contents", ()):
                if found["Key"] == key or found["Key"].startswith(below):
                    yield f"{SCHEME}{bucket}/{found['Key']}", found["ETag"].strip('"')


def download(url: str, path: Path) -> str:
    """Fetch an object, and return the ETag of exactly those bytes."""
    bucket, key = _split(url)
    with _client(url) as client, path.open("wb") as file:
        reply = client.get_object(Bucket=bucket, Key=key)
        copyfileobj(reply["Body"], file)
    return str(reply["ETag"]).strip('"')


def read_range(url: str, start: int, size: int) -> bytes:
    """Return up to `size` bytes of an object. There are none past its end."""
    bucket, key = _split(url)
    with _client(url) as client, _ignoring("InvalidRange"):
        reply = client.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{start + size - 1}")
        return bytes(reply["Body"].read(size))
    return b""


class ObjectFile(RawIOBase):
    """An object as a file that fetches only the parts that are read."""

    def __init__(self, url: str) -> None:
        bucket, key = _split(url)
        with _client(url) as client:
            self._size = int(client.head_object(Bucket=bucket, Key=key)["ContentLength"])
        self._url, self._at = url, 0

    def readable(self) -> bool:
        """Return true, since an object can be read."""
        return True

    def seekable(self) -> bool:
        """Return true, since any part of an object can be fetched."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to a position in the object without fetching anything, and return it."""
        self._at = max((0, self._at, self._size)[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        """Fetch the next bytes into `buffer`, and return how many there were."""
        size = min(len(buffer), self._size - self._at)
        content = read_range(self._url, self._at, size) if size > 0 else b""
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


def upload(path: Path, url: str, if_version: str | None) -> None:
    """Write an object in one PUT, so that readers see it whole. Tags and metadata are kept."""
    bucket, key = _split(url)
    condition = {}
    if if_version:
        condition = {"IfNoneMatch": "*"} if if_version == ABSENT else {"IfMatch": f'"{if_version}"'}
        # Some servers ignore the condition, so it is also checked here.
        if dict(objects(url)).get(url, ABSENT) != if_version:
            raise StaleError
    with _client(url) as client, path.open("rb") as file:
        kept = {} if if_version == ABSENT else _properties(client, bucket, key)
        checksum = b64encode(file_digest(file, lambda: md5(usedforsecurity=False)).digest())
        file.seek(0)
        client.put_object(
            Bucket=bucket, Key=key, Body=file, ContentMD5=checksum.decode(), **kept, **condition
        )


def _properties(client: Any, bucket: str, key: str) -> dict[str, Any]:
    """Return what a PUT would strip from the object, as arguments that put it back."""
    kept = {}
    with _ignoring("404"):
        head = client.head_object(Bucket=bucket, Key=key)
        kept = {name: head[name] for name in _PROPERTIES if head.get(name)}
        # Some stores have no tags. S3 counts an object's tags for those who may read them.
        with _ignoring(*() if head.get("TagCount") else _NO_TAGS):
            if tags := client.get_object_tagging(Bucket=bucket, Key=key).get("TagSet"):
                kept["Tagging"] = urlencode({t["Key"]: t["Value"] for t in tags}, quote_via=quote)
    return kept


@contextmanager
def _ignoring(*codes: str) -> Iterator[None]:
    """Leave the block quietly where the server answers with one of these errors."""
    from botocore.exceptions import ClientError

    try:
        yield
    except ClientError as error:
        if error.response.get("Error", {}).get("Code") not in codes:
            raise


def _split(url: str) -> tuple[str, str]:
    """Return the bucket and the key of an `s3://` URL."""
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    return bucket, key


@contextmanager
def _client(url: str) -> Iterator[Any]:
    """Yield an S3 client, and turn its errors into ours, which name `url` and a fix."""
    from botocore import exceptions

    try:
        yield _connect(tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code in _CONFLICTS:
            raise StaleError from None
        if code in ("NoSuchKey", "404"):
            raise FileNotFoundError("it is no longer there") from None
        if code == "NoSuchBucket":
            fix = "Check its name, or create it."
            raise InputError("there is no such bucket", where=url, fix=fix) from None
        if code in _REFUSED:
            raise InputError(f"S3 refused access ({code})", where=url, fix=_SETTINGS) from None
        raise PanoptesError(str(error), where=url) from None
    except exceptions.ParamValidationError:
        raise InputError(
            "this is not an S3 address", where=url, fix="Use s3://BUCKET/PATH."
        ) from None
    except (exceptions.NoCredentialsError, exceptions.ProfileNotFound, ValueError) as error:
        raise InputError(str(error), where=url, fix=_SETTINGS) from None
    except exceptions.BotoCoreError as error:
        raise PanoptesError(str(error), where=url, fix=_SETTINGS) from None


@lru_cache(maxsize=1)
def _connect(settings: tuple[tuple[str, str], ...]) -> Any:
    """Return a client, which is made again when the `settings` in the environment change."""
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=10,
        retries={"mode": "standard", "total_max_attempts": 3},
        # Many stores reject the CRC checksums that boto3 sends by default. All of them know MD5.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)
