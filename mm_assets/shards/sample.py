"""A sample on its way into a shard."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNSAFE = re.compile(r"[^A-Za-z0-9]+")


@dataclass
class Sample:
    key: str
    clip: int
    """0, or the window's number where a row gives several samples."""
    caption: str
    files: dict[str, bytes]
    """Content by suffix, which is what follows the name and one dot: `jpg`, or `.pth` for two dots. Not the JSON."""
    json_suffix: str
    info: dict[str, Any]
    """The JSON's fields, apart from the key, caption, clip and kept columns."""
    facts: dict[str, Any]
    """The index's columns, apart from those and the sample's place."""
    kept: dict[str, Any]
    """The source's kept columns. None is a null."""


@dataclass(frozen=True)
class Origin:
    """The row that a sample comes from."""

    key: str
    media: str
    """The public name of the source file."""
    media_digest: str
    media_fingerprint: str
    source_width: int
    source_height: int
    kept: dict[str, Any]


@dataclass(frozen=True)
class StoredText:
    caption: str
    states: NDArray[Any]
    """fp16 `[L, D]`."""
    truncated: bool
    offsets: list[tuple[int, int]]


def member_name(key: str, clip: int) -> str:
    """A sample's name in its tar: the end of its key for people, and 80 bits of a digest to make it unique."""
    hint = _UNSAFE.sub("_", key[-24:]).strip("_") or "sample"
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:20]
    return f"{hint}-{digest}-{clip}" if clip else f"{hint}-{digest}"
