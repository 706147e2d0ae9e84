"""What a place for datasets must offer."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol


@dataclass(frozen=True)
class Stat:
    size: int
    stamp: int
    """Changes when the file is modified in place, and survives `link`. Always 0 where files cannot be modified."""


class LockHeld(Exception):
    """Someone else holds a lock that the caller would not wait for."""


class Storage(Protocol):
    """Files under one root, named by relative paths with `/`. Picklable, and safe to use after a fork."""

    root: str

    def url(self, path: str = "") -> str:
        """The absolute path or URL, without credentials."""

    def writer(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A stream that becomes `path`, durably and at once, when the block ends without an error."""

    def write(self, path: str, data: bytes) -> None:
        """Write a whole file as `writer` does."""

    def open(self, path: str) -> BinaryIO:
        """A seekable stream. Raises `FileNotFoundError`."""

    def read(self, path: str, offset: int = 0, size: int | None = None) -> bytes:
        """A range of a file, shorter than `size` only where the file ends. Raises `FileNotFoundError`."""

    def stat(self, path: str) -> Stat | None:
        """None where there is no such file."""

    def names(self, folder: str) -> list[str]:
        """The sorted names of a folder's files and folders; none if it is not there."""

    def link(self, source: str, target: str) -> None:
        """Give a file a second name, or copy it where that cannot be done. Replaces `target` at once."""

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all in it, if it is there."""

    def staging(self, folder: str) -> AbstractContextManager[str]:
        """An empty folder to fill, which is `folder` when the block ends. The caller holds a lock."""

    def replace_folder(self, staged: str, folder: str, kept: Collection[str], last: str) -> None:
        """Make `folder` the files of `staged` and its own that are `kept`, and remove `staged`.

        Where that cannot be done in one step, `folder` lacks the file `last` meanwhile, and a second call finishes it.
        """

    def lock(self, name: str, wait: bool = True) -> AbstractContextManager[None]:
        """Exclude other threads and processes. A holder's death frees it. Raises `LockHeld` unless it may `wait`."""

    def current(self) -> int | None:
        """The number of the published version."""

    def set_current(self, version: int) -> None:
        """Switch readers to `versions/<version>` at once."""

    def free_bytes(self) -> int | None:
        """None where there is no limit to know."""

    def scratch(self) -> Path:
        """A local folder for large temporary files."""
