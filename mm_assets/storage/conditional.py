"""Small objects that are replaced only if nobody else has replaced them."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from mm_assets.storage.connection import Connection, error_code

_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey", "412", "409")


@dataclass(frozen=True)
class Tagged:
    data: bytes
    tag: str
    age: float | None
    """Seconds since it was written, by the server's clock alone; None where the server does not say."""


def read_tagged(connection: Connection, url: str) -> Tagged | None:
    try:
        return connection.call(url, _get_s3 if connection.is_s3 else _get)
    except FileNotFoundError:
        return None


def swap(connection: Connection, url: str, data: bytes, tag: str | None) -> str | None:
    """Write `data` if the object still has `tag`, or with None is still absent. Gives the new tag, or None if not."""
    put = _put_s3 if connection.is_s3 else _put
    return connection.call(url, lambda files, _: put(files, url, data, tag))


def _get_s3(files: Any, url: str) -> Tagged:
    from fsspec.asyn import sync

    bucket, key, _ = files.split_path(url)
    response = files.call_s3("get_object", Bucket=bucket, Key=key)
    data = sync(files.loop, response["Body"].read)
    # A proxy may add a second date to the header.
    now = response["ResponseMetadata"]["HTTPHeaders"].get("date", "")[:29]
    age = (parsedate_to_datetime(now) - response["LastModified"]).total_seconds() if now else None
    return Tagged(data, response["ETag"], age)


def _put_s3(files: Any, url: str, data: bytes, tag: str | None) -> str | None:
    bucket, key, _ = files.split_path(url)
    condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
    try:
        return str(files.call_s3("put_object", Bucket=bucket, Key=key, Body=data, **condition)["ETag"])
    except OSError as error:
        if error_code(error) in _CONFLICTS:
            return None
        raise


def _get(files: Any, url: str) -> Tagged:
    data = files.cat_file(url)
    return Tagged(data, hashlib.sha256(data).hexdigest(), None)


def _put(files: Any, url: str, data: bytes, tag: str | None) -> str | None:
    """fsspec has only "create if absent", so elsewhere than on S3 a replacement is a look and then a write."""
    try:
        if tag is not None and _get(files, url).tag != tag:
            return None
        files.pipe_file(url, data, mode="create" if tag is None else "overwrite")
    except (FileExistsError, FileNotFoundError):
        return None
    return hashlib.sha256(data).hexdigest()
