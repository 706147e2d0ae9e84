"""Object stores and the Hugging Face hub, through fsspec."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from mm_assets.errors import BadSample, BuildError, MMAssetsError, RecipeError
from mm_assets.sources.hub import make_patient
from mm_assets.urls import public_url, without_secrets

_INSTALL = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_INSTALL |= dict.fromkeys(("az", "abfs", "abfss"), "adlfs")
_VERSION_FIELDS = (
    "ETag",
    "etag",
    "blob_id",
    "xet_hash",
    "generation",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
)
_IMPOSSIBLE_NAME = ("NotADirectoryError", "ParamValidationError", "HFValidationError", "HfUriError")
_BAD_CREDENTIALS = re.compile(r"Credential|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|SSO")


def open_store(url: str) -> tuple[Any, str]:
    """A file system that has cached no listing yet, and the path of `url` in it."""
    import fsspec

    scheme = url.partition(":")[0].lower()
    options: dict[str, Any] = {"skip_instance_cache": True}
    if scheme == "hf" and os.environ.get("HF_ENDPOINT"):
        options["endpoint"] = os.environ["HF_ENDPOINT"].rstrip("/")
    try:
        store, path = fsspec.core.url_to_fs(scheme + url[len(scheme) :], **options)
    except ImportError as error:
        fix = f"pip install {_INSTALL[scheme]}" if scheme in _INSTALL else error
        raise RecipeError(f"Reading {scheme}:// URLs needs another package: {fix}") from None
    except (ValueError, OSError) as error:
        raise RecipeError(f"Cannot open {public_url(url)}: {without_secrets(str(error))}") from None
    if scheme == "hf":
        make_patient(store)
    return store, path


def stamp_of(info: Mapping[str, Any]) -> str:
    """What changes when the object does."""
    return f"{info.get('size')}:{next((info[name] for name in _VERSION_FIELDS if info.get(name)), '')}"


@contextmanager
def store_errors(url: str) -> Iterator[None]:
    """Each store has exceptions of its own. All but a missing object become one error that fails the step."""
    try:
        yield
    except (MMAssetsError, BadSample, MemoryError, FileNotFoundError):
        raise
    except Exception as error:
        if type(error).__name__ in _IMPOSSIBLE_NAME:
            raise FileNotFoundError(public_url(url)) from None
        if _bad_credentials(error) or isinstance(error, PermissionError):
            raise BuildError(
                f"Cannot read {public_url(url)}: the store's credentials are missing or were refused. Provide them as "
                "for its own tools, such as AWS_PROFILE, AWS_ACCESS_KEY_ID or HF_TOKEN; "
                "for a public S3 bucket, set FSSPEC_S3_ANON=true."
            ) from None
        cause = without_secrets(f"{type(error).__name__}: {error}")
        raise BuildError(f"Cannot read {public_url(url)}. Check the URL and the network. ({cause})") from None


def list_stamps(store: Any, folder: str, url: str) -> dict[str, str] | None:
    """The stamp of each object in a folder, by base name; None where listing is not allowed."""
    entries = []
    with suppress(FileNotFoundError), store_errors(url):
        try:
            entries = store.ls(folder, detail=True)
        except PermissionError as error:
            if _bad_credentials(error):
                raise
            return None
        store.invalidate_cache(folder)
    return {entry["name"].rpartition("/")[2]: stamp_of(entry) for entry in entries if entry["type"] == "file"}


def names_in_subfolders(store: Any, folder: str, url: str) -> set[str]:
    """The base names of the objects that lie deeper than `folder`; none where listing is not allowed."""
    top = folder.strip("/")
    with suppress(FileNotFoundError), store_errors(url), suppress(PermissionError):
        parts = (path.rpartition("/") for path in store.find(folder))
        return {name for parent, _, name in parts if parent.strip("/") != top}
    return set()


def object_stamp(store: Any, path: str, url: str) -> str | None:
    with suppress(FileNotFoundError), store_errors(url), suppress(PermissionError):
        return stamp_of(store.info(path))
    return None


def read_object(store: Any, path: str, url: str, most: int) -> bytes | BadSample:
    with suppress(FileNotFoundError), store_errors(url):
        try:
            info = _info(store, path)
            if info["size"] > most:
                return BadSample("download", f"{public_url(url)} is larger than limits.download_bytes ({most:,}).")
            if info["type"] == "file":
                return bytes(store.cat_file(path))
        except PermissionError as error:
            if _bad_credentials(error):
                raise
            return BadSample("download", f"Access to {public_url(url)} is denied.", lasting=False)
    return BadSample("missing", f"There is no object {public_url(url)}.")


def _info(store: Any, path: str) -> Any:
    try:
        return store.info(path)
    except PermissionError:
        # The answer to HEAD has no body, so only a GET tells wrong keys from one private object.
        store.cat_file(path, 0, 1)
        raise


def _bad_credentials(error: BaseException) -> bool:
    return any(_BAD_CREDENTIALS.search(repr(cause)) for cause in (error, error.__cause__))
