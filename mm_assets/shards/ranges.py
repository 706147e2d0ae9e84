"""Samples read out of tars by their byte ranges."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import secrets
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from mm_assets.errors import DatasetError
from mm_assets.shards.tar import BadTar, sample_files
from mm_assets.storage import Storage
from mm_assets.storage.local import LocalStorage

MAX_OPEN_FILES = 64

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TarFile:
    storage: Storage
    name: str
    size: int
    identity: str
    """Differs between any two tars whose content does."""

    @property
    def url(self) -> str:
        return self.storage.url(self.name)

    def damaged(self, problem: object) -> DatasetError:
        return DatasetError(f"The shard {self.url} cannot be read: {problem}. Copy or build it again.")

    def check_size(self) -> None:
        stat = self.storage.stat(self.name)
        if stat is None:
            raise self.damaged("it is missing")
        if stat.size != self.size:
            change = "truncated" if stat.size < self.size else "changed"
            raise self.damaged(f"it is {change}, with {stat.size:,} bytes in place of {self.size:,}")


class _OpenFile:
    """Closed when the last reference goes, so a thread that is reading is safe from the eviction of its file."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class RangeReader:
    """Picklable, and safe in threads and after a fork, because `pread` shares no position."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None = None) -> None:
        self._cache = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
        self._open = lru_cache(MAX_OPEN_FILES)(_OpenFile)

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeReader, (self._cache,)

    def files(self, shard: TarFile, offset: int, size: int) -> dict[str, bytes]:
        """One sample's members, by suffix without leading dots."""
        entry = None
        if self._cache is not None:
            entry = self._cache / hashlib.sha256(shard.identity.encode()).hexdigest()[:32] / f"{offset}-{size}"
            if (cached := read_cached(entry)) is not None:
                return sample_files(cached)
        try:
            data = self._read(shard, offset, size)
            if len(data) < size:
                raise BadTar("it is truncated")
            files = sample_files(data)
        except FileNotFoundError:
            raise shard.damaged("it is missing") from None
        except BadTar as error:
            raise shard.damaged(error) from None
        if entry is not None:
            write_cached(entry, data)
        return files

    def _read(self, shard: TarFile, offset: int, size: int) -> bytes:
        # One `pread` gives at most 2 GB.
        if isinstance(shard.storage, LocalStorage) and size < 2**30:
            file = self._open(shard.url)
            return os.pread(file.descriptor, size, offset)
        return shard.storage.read(shard.name, offset, size)


def read_cached(path: Path) -> bytes | None:
    """None for an entry that is absent or damaged. Entries are not synced, so a power cut can leave anything."""
    try:
        with path.open("rb") as stream:
            checksum, data = stream.read(4), stream.read()
    except OSError:
        return None
    return data if data and checksum == zlib.crc32(data).to_bytes(4) else None


def write_cached(path: Path, data: bytes) -> None:
    """Any number of processes may write one entry at once. A cache that is full or read-only costs only time."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(zlib.crc32(data).to_bytes(4) + data)
        temporary.replace(path)
    except OSError as error:
        _warn_once(f"Cannot write to the cache in {path.parent.parent} ({error.strerror}); going on without it.")
        with contextlib.suppress(OSError):
            temporary.unlink()


@lru_cache
def _warn_once(message: str) -> None:
    _log.warning(message)
