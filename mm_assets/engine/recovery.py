"""Results read straight from a version that the catalog does not list, as one of an earlier release."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.engine.parts import DamagedPart, Slot
from mm_assets.engine.versions import digest_once
from mm_assets.errors import DatasetError
from mm_assets.shards.contents import contents
from mm_assets.shards.manifest import Manifest, read_manifest
from mm_assets.shards.tar import sample_files
from mm_assets.shards.version import INDEX
from mm_assets.storage import Storage


@dataclass(frozen=True)
class PublishedSample:
    manifest: Manifest
    row: Mapping[str, Any]
    """Of the index."""
    files: Callable[[], Mapping[str, bytes]]
    """Reads its members."""
    beside: Callable[[str], bytes | None]
    """Reads another file of its version, if that is there and whole."""
    is_first: bool
    """Of its tar."""


@dataclass(frozen=True)
class Recovered:
    """A result that a sample holds."""

    fingerprint: str
    meta: Callable[[], dict[str, Any]]
    """Called only for a result that is wanted, since it may read the sample."""
    content: str | bytes
    """Which of the sample's `contents` is its data; or the data itself."""
    piece: int = 0


Recover = Callable[[PublishedSample], Iterable[Recovered]]


class RecoveredPart(ExitStack):
    """A published tar with the members of a `Part`. It has no digest for each result, so the whole tar is checked."""

    def __init__(self, storage: Storage, path: str, recover: Recover) -> None:
        super().__init__()
        self._storage, self.path = storage, path
        folder, _, name = path.rpartition("/")
        self._found: list[tuple[Recovered, Mapping[str, Any]]] = []
        self._pieces: dict[str, dict[int, int]] = {}
        try:
            manifest = read_manifest(storage, folder)
            self._sha256 = next(shard.sha256 for shard in manifest.shards if shard.name == name)
            if digest_once(storage, f"{folder}/{INDEX}") != manifest.files[INDEX]:
                raise DamagedPart(storage, path)
            with storage.open(f"{folder}/{INDEX}") as stream:
                rows = pq.read_table(stream, filters=[("shard", "==", name)], use_threads=False).to_pylist()
        except (DatasetError, StopIteration, KeyError, FileNotFoundError, pa.ArrowException):
            raise DamagedPart(storage, path) from None

        def beside(name: str) -> bytes | None:
            is_whole = name in manifest.files and digest_once(storage, f"{folder}/{name}") == manifest.files[name]
            return storage.read(f"{folder}/{name}") if is_whole else None

        for row in rows:
            sample = PublishedSample(manifest, row, functools.partial(self._files, row), beside, row is rows[0])
            for result in recover(sample):
                self._pieces.setdefault(result.fingerprint, {}).setdefault(result.piece, len(self._found))
                self._found.append((result, row))

    def fingerprints(self) -> list[str]:
        return list(self._pieces)

    def slots(self, fingerprint: str) -> list[Slot]:
        pieces = sorted(self._pieces.get(fingerprint, {}).items())
        return [
            Slot(number, piece, self._found[number][0].meta(), hashlib.sha256(self._data(number)).hexdigest())
            for piece, number in pieces
        ]

    def is_lost(self, slot: Slot) -> bool:
        return False

    def read(self, slot: Slot) -> bytes:
        return self._data(slot.batch)

    def _data(self, number: int) -> bytes:
        result, row = self._found[number]
        return contents(self._files(row))[result.content] if isinstance(result.content, str) else result.content

    @functools.cached_property
    def _stream(self) -> Any:
        if digest_once(self._storage, self.path) != self._sha256:
            raise DamagedPart(self._storage, self.path)
        return self.enter_context(self._storage.open(self.path))

    def _files(self, row: Mapping[str, Any]) -> dict[str, bytes]:
        self._stream.seek(row["offset"])
        return sample_files(self._stream.read(row["size"]))
