"""Requests to an fsspec file system: retried, and failing with messages that hold no credentials."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import unquote

from mm_assets.errors import MMAssetsError, UsageError
from mm_assets.urls import names_container, without_secrets

T = TypeVar("T")

RETRY_SECONDS = (0.5, 2.0, 8.0)

_URL = re.compile(
    r"(?P<protocol>[^/]+)://(?:(?P<user>[^/:@]+)(?::(?!\d+/)(?P<password>[^@]*))?@)?(?P<path>.*)", re.DOTALL
)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "CredentialRetrievalError")
_WHERE_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"

# By process too, and never dropped: a forked child that collected its parent's client would close their sockets.
_file_systems: dict[tuple[object, ...], Any] = {}
_connecting: dict[int, threading.Lock] = {}


class StorageError(MMAssetsError):
    """Remote storage cannot be reached or refuses a request."""


def error_code(error: BaseException) -> str:
    """S3's name for an error, which s3fs keeps in the cause of its own."""
    response = getattr(error.__cause__, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""


class Connection:
    """Connects on first use in each process."""

    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url)
        if parts is None or "::" in parts["protocol"] or re.search("[?#]", parts["path"]) or not parts["path"]:
            raise UsageError(
                "A dataset's URL should have the form s3://bucket/folder, with no query and no chain. "
                "Give the endpoint in AWS_ENDPOINT_URL, and other options in fsspec's configuration."
            )
        self.protocol: str = parts["protocol"]
        self.is_s3 = self.protocol in ("s3", "s3a")
        self._url = url.rstrip("/")
        if names_container(url):
            self.root, self._secrets = self._url, ("", "")
        else:
            self.root = f"{self.protocol}://{parts['path'].rstrip('/')}"
            self._secrets = unquote(parts["user"] or ""), unquote(parts["password"] or "")
        self._connected: tuple[int, Any] = (0, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._url,)

    def call(self, url: str, request: Callable[[Any, str], T]) -> T:
        """`request(file_system, url)` must be safe to repeat. Raises `FileNotFoundError` or `StorageError`."""
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return request(self._file_system(), url)
            except (MMAssetsError, MemoryError):
                raise
            except Exception as error:
                if isinstance(error, FileNotFoundError) and error_code(error) != "NoSuchBucket":
                    raise FileNotFoundError(2, "No such file", url) from None
                wait = next(waits, None) if _may_pass(error) else None
                if wait is None:
                    raise StorageError(self._explain(url, error)) from None
            time.sleep(wait)

    def _file_system(self) -> Any:
        pid = os.getpid()
        if self._connected[0] != pid:
            settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
            key = (pid, self.protocol if self.is_s3 else self._url, self._secrets, *settings)
            with _connecting.setdefault(pid, threading.Lock()):
                if key not in _file_systems:
                    _file_systems[key] = self._connect()
            self._connected = (pid, _file_systems[key])
        return self._connected[1]

    def _connect(self) -> Any:
        import fsspec

        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if self.is_s3 and all(self._secrets):
            options["key"], options["secret"] = self._secrets
        try:
            fsspec.get_filesystem_class(self.protocol)
        except ImportError as error:
            advice = "Run: pip install s3fs" if self.is_s3 else str(error)
            raise UsageError(f"{self.root} needs a package that is not installed. {advice}") from None
        except ValueError:
            raise UsageError(
                f"fsspec knows no file system for {self.root}. For S3, write s3://bucket/folder."
            ) from None
        return fsspec.core.url_to_fs(self.root if self.is_s3 else self._url, **options)[0]

    def _explain(self, url: str, error: Exception) -> str:
        if error_code(error) == "NoSuchBucket":
            bucket = self.root.split("/")[2]
            return f"There is no bucket {bucket!r} for {url}. Create it, or check its name and AWS_ENDPOINT_URL."
        if type(error).__name__ in _NO_CREDENTIALS:
            return f"There are no usable credentials for {url}. {_WHERE_CREDENTIALS}."
        detail = without_secrets(f"{type(error).__name__}: {error}").rstrip(".")
        for secret in filter(None, (*self._secrets, *map(os.environ.get, _SECRET_VARIABLES))):
            detail = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", detail)
        if isinstance(error, PermissionError):
            advice = f"{_WHERE_CREDENTIALS}, for an account that may use it" if self.is_s3 else "Check the credentials"
            return f"Access to {url} was refused ({detail}). {advice}."
        return f"A request for {url} failed ({detail}). Check the network and the endpoint, and run it again."


def _may_pass(error: Exception) -> bool:
    """Whether it is a fault of the network or the server, and not of the request."""
    response = getattr(error.__cause__, "response", None)
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    if status := status or getattr(error, "status", None):
        return bool(status >= 500 or status in (408, 429))
    # The clients' own classes cannot be imported here, since each is optional.
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    return re.search("Connection|Timeout|HTTPClientError|IncompleteRead|Payload", kinds) is not None
