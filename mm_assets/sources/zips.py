"""A zip file as the source: its members are read as a folder's files are."""

from __future__ import annotations

import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from mm_assets.errors import RecipeError
from mm_assets.sources.files import SourceFile, is_hidden


class _Zip:
    """As much of an fsspec file system as a `SourceFile` uses."""

    def __init__(self, file: SourceFile) -> None:
        self._label, closing = file.label, ExitStack()
        weakref.finalize(self, closing.close)
        try:
            self.archive = zipfile.ZipFile(closing.enter_context(file.open()))
        except (zipfile.BadZipFile, OSError):
            raise RecipeError(f"{file.label} is cut short or is no zip file. Copy it again.") from None

    def unstrip_protocol(self, name: str) -> str:
        return f"{self._label}/{name}"

    @contextmanager
    def open(self, name: str, *_: Any, **__: Any) -> Iterator[IO[bytes]]:
        try:
            with self.archive.open(name) as stream:
                yield stream
        except (zipfile.BadZipFile, zlib.error, RuntimeError):
            raise RecipeError(
                f"{name} is damaged or encrypted in {self._label}. Unpack it, or copy it again."
            ) from None


def zip_members(file: SourceFile) -> list[SourceFile]:
    store = _Zip(file)
    files = [
        SourceFile(entry.filename, entry.filename.replace("\\", "/"), store, f"{entry.file_size}:{entry.CRC}")
        for entry in store.archive.infolist()
        if not entry.is_dir()
    ]
    return sorted((each for each in files if not any(map(is_hidden, each.name.split("/")))), key=lambda each: each.name)
