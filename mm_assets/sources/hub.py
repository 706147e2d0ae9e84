"""The Hugging Face hub, which allows few calls of its API, and many more downloads."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from mm_assets.errors import BuildError
from mm_assets.sources.pace import retry_after

QUOTA_SECONDS = 330.0  # The hub counts requests over five minutes.
FIRST_WAIT_SECONDS = 1.0

_PATH = re.compile(
    r"(?:models/)?(?P<repository>(?:(?P<kind>datasets|spaces|kernels|buckets)/)?+[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?/(?P<file>.+)"
)


@dataclass(frozen=True, slots=True)
class HubFile:
    """A file to download over HTTP. Reading it through fsspec would list its whole folder first."""

    url: str
    name: str  # its hf:// URL
    headers: Mapping[str, str] = field(repr=False)


def hub_headers(store: Any) -> dict[str, str]:
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    return {name: value for name, value in build_hf_headers(token=store.token).items() if name == "authorization"}


def download_url(endpoint: str, path: str) -> str | None:
    """For a path such as `datasets/owner/name@revision/a.jpg`. None if it names no file."""
    parts = _PATH.fullmatch(path)
    if parts is None or ".." in path.split("/"):
        return None
    revision = "" if parts["kind"] == "buckets" else quote(unquote(parts["revision"] or "main"), safe="") + "/"
    repository, file = (quote(parts[name], errors="replace") for name in ("repository", "file"))
    return f"{endpoint}/{repository}/resolve/{revision}{file}"


def make_patient(store: Any) -> None:
    """Have a file system's calls of the API wait out a spent quota."""
    for name in ("resolve_path", "ls", "info", "find"):
        setattr(store, name, functools.partial(_patiently, getattr(store, name)))


def _patiently(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    waited = 0.0
    while True:
        try:
            return call(*arguments, **options)
        except Exception as error:
            response: Any = getattr(error, "response", None)
            if getattr(response, "status_code", None) not in (429, 503):
                raise
            wait = max(retry_after(response.headers), waited / 4, FIRST_WAIT_SECONDS)
            waited += wait
            if waited > 2 * QUOTA_SECONDS:
                raise BuildError(
                    f"The Hugging Face hub goes on answering {response.status_code}. "
                    "Try again later, or set HF_TOKEN: an account is allowed more requests."
                ) from None
        time.sleep(wait)
