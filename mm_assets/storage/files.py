"""Records of the files that a build wrote, by which it knows later that they are still whole."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from mm_assets.storage.protocol import Storage

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


@dataclass(frozen=True)
class StoredFile:
    path: str
    size: int
    sha256: str
    stamp: int


class RecordingStream(io.RawIOBase):
    """A write-only stream that hashes what passes. `stored` is there once the file is in place."""

    stored: StoredFile

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size = 0
        self.digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        view = memoryview(data)
        self._stream.write(view)
        self.digest.update(view)
        self._size += view.nbytes
        return view.nbytes

    def tell(self) -> int:
        return self._size


@contextmanager
def recording(storage: Storage, path: str) -> Iterator[RecordingStream]:
    """Write `path` atomically; after the block, the stream's `stored` describes it."""
    with storage.writer(path) as stream:
        recorder = RecordingStream(stream)
        yield recorder
    stat = storage.stat(path)
    if stat is None:
        raise FileNotFoundError(storage.url(path))
    recorder.stored = StoredFile(path, stat.size, recorder.digest.hexdigest(), stat.stamp)


def store(storage: Storage, path: str, data: bytes) -> StoredFile:
    with recording(storage, path) as stream:
        stream.write(data)
    return stream.stored


def sha256_of(storage: Storage, path: str) -> str:
    digest = hashlib.sha256()
    with storage.open(path) as stream:
        while chunk := stream.read(8 * 1024**2):
            digest.update(chunk)
    return digest.hexdigest()


def confirmed(storage: Storage, file: StoredFile) -> StoredFile | None:
    """The record with today's stamp, or None if the file is lost or changed.

    Only a file with the right size and another stamp is hashed, which is what a copied folder looks like.
    """
    stat = storage.stat(file.path)
    if stat is None or stat.size != file.size:
        return None
    if stat.stamp != file.stamp and sha256_of(storage, file.path) != file.sha256:
        return None
    return StoredFile(file.path, file.size, file.sha256, stat.stamp)
