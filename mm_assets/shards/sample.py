"""A sample on its way into a shard."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNSAFE = re.compile(r"[^A-Za-z0-9]+")


@dataclass
class Sample:
    key: str
    clip: int = 0
    """0, or the window's number where a row gives several samples."""
    caption: str = ""
    info: dict[str, Any] = field(default_factory=dict)
    """The JSON's fields, apart from the key, caption, clip and kept columns."""
    facts: dict[str, Any] = field(default_factory=dict)
    """The index's columns, apart from those and the sample's place."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The media members by suffix, such as `jpg`."""
    tensors: dict[str, NDArray[Any]] = field(default_factory=dict)
    """By name. The layout decides which members hold them."""
    kept: dict[str, Any] = field(default_factory=dict)
    """The kept columns. None is a null."""

    def copy(self) -> Sample:
        """A sample with dicts of its own, which hold the same values."""
        dicts: dict[str, Any] = {name: dict(value) for name, value in vars(self).items() if isinstance(value, dict)}
        return replace(self, **dicts)


@dataclass(frozen=True)
class StoredText:
    caption: str
    states: NDArray[Any]
    """`[L, D]`, fp16 or bf16."""
    truncated: bool
    offsets: list[tuple[int, int]]
    beside: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The pipeline's pooled embedding and mask, by the names in `PROMPT_TENSORS`."""


def member_name(key: str, clip: int) -> str:
    """A sample's name in its tar: the end of its key for people, and 80 bits of a digest to make it unique."""
    hint = _UNSAFE.sub("_", key[-24:]).strip("_") or "sample"
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:20]
    return f"{hint}-{digest}-{clip}" if clip else f"{hint}-{digest}"
