"""Objects on S3, or on any server that speaks it. Settings come from the usual `AWS_` variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from shutil import copyfileobj
from typing import Any

from panoptes.core.errors import InputError, PanoptesError

SCHEME = "s3://"
ABSENT = "absent"  # the version of an object that does not exist

_SETTINGS = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
_REFUSED = ("403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken")
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict")


class StaleError(Exception):
    """The object is no longer the version that a conditional write named."""


def objects(url: str) -> Iterator[tuple[str, str]]:
    """The URL and ETag of the object at `url`, and of every one below it."""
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


def upload(path: Path, url: str, if_version: str | None) -> None:
    """One PUT, so that readers see the old object or the new one."""
    bucket, key = _split(url)
    condition = {}
    if if_version:
        condition = {"IfNoneMatch": "*"} if if_version == ABSENT else {"IfMatch": f'"{if_version}"'}
        # Some servers ignore the condition, so it is also checked here.
        if dict(objects(url)).get(url, ABSENT) != if_version:
            raise StaleError
    with _client(url) as client, path.open("rb") as file:
        client.put_object(Bucket=bucket, Key=key, Body=file, **condition)


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    return bucket, key


@contextmanager
def _client(url: str) -> Iterator[Any]:
    from botocore import exceptions

    try:
        yield _connect(tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code in _CONFLICTS:
            raise StaleError from None
        if code == "NoSuchKey":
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
    """A client, made again when the `settings` that it reads from the environment change."""
    import boto3
    from botocore.config import Config

    patience = Config(connect_timeout=10, retries={"mode": "standard", "total_max_attempts": 3})
    return boto3.Session().client("s3", config=patience)
