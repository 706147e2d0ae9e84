"""Parts: the immutable Arrow files in which a stage keeps one shard's results, by fingerprint.

Each entry's data is a record batch of its own, so a part is written as a stream and read by range. The last batch
is the directory: a row for each entry, with the number of the batch that holds its data.

In a part of the catalog, an entry also names its rows, and may point at a sample of a published tar for its data.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pyarrow as pa

from mm_assets.engine.versions import KeptFiles, PublishedTar, Span
from mm_assets.errors import BadSample, Damaged
from mm_assets.fingerprints import fingerprint as digest_of
from mm_assets.storage import Storage, StoredFile, recording
from mm_assets.urls import is_url

_SCHEMA = pa.schema(
    [
        ("fingerprint", pa.string()),
        ("piece", pa.int32()),
        ("meta", pa.string()),
        ("sha256", pa.string()),
        ("batch", pa.int32()),
        ("data", pa.large_binary()),
    ]
)
_DATA = _SCHEMA.get_field_index("data")
_UNLISTED = [pa.nulls(1, kind) for kind in _SCHEMA.types[:_DATA]]
_NO_DATA = -1
_BUFFER_BYTES = 1024**2
_CATALOGUED = "catalogued"
"""The key under which the stored meta has an entry's `Origin`."""

_encode = json.JSONEncoder(sort_keys=True).encode


class DamagedPart(Damaged):
    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(f"{storage.url(path)} is lost or damaged. Build again: it will be made anew.")
        self.path = path

    def __reduce__(self) -> tuple[type[Damaged], tuple[str]]:
        return Damaged, (str(self),)


class Origin(NamedTuple):
    """Whose result an entry of the catalog is, and where its data lies."""

    rows: list[int]
    """The hashes of their keys."""
    sample: Span | None = None


@dataclass(frozen=True, slots=True)
class Entry:
    """One result. An input that gives several, such as a long video's windows, has an entry for each `piece`."""

    fingerprint: str
    meta: dict[str, Any] = field(default_factory=dict)
    data: bytes = b""
    piece: int = 0
    sha256: str = ""
    """Of `data`, where the caller has it already."""


@dataclass(frozen=True, slots=True)
class Slot:
    """An entry as the directory has it."""

    batch: int
    """Negative for an entry without data."""
    piece: int
    meta: dict[str, Any]
    sha256: str
    origin: Origin | None = None

    @property
    def has_data(self) -> bool:
        return self.batch != _NO_DATA or bool(self.origin and self.origin.sample)

    @property
    def position(self) -> int:
        """Reading in this order goes through the part or the tar from start to end."""
        return self.origin.sample[0] if self.origin and self.origin.sample else self.batch


Directory = dict[str, list[Slot]]


def refusal(fingerprint: str, fault: BadSample, piece: int = 0) -> Entry:
    """The entry that remembers why an input cannot be used."""
    return Entry(fingerprint, {"reason": fault.reason, "detail": fault.detail, "lasting": fault.lasting}, piece=piece)


def fault_in(slots: Sequence[Slot]) -> BadSample | None:
    meta = next((slot.meta for slot in slots if "reason" in slot.meta), None)
    return None if meta is None else BadSample(meta["reason"], meta["detail"], meta["lasting"])


class PartWriter:
    """Writes a part, which exists only once `finish` has returned."""

    def __init__(self, storage: Storage, path: str, tar: str | None = None) -> None:
        """`tar` is the SHA-256 of the tar that a part of the catalog points at, or empty if it needs none."""
        self._storage, self._path, self._tar = storage, path, tar
        self._open = ExitStack()
        self._writer: pa.ipc.RecordBatchFileWriter | None = None
        self._listed: list[tuple[str, int, str, str, int]] = []
        self._batches = 0
        self.directory: Directory = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        # Closing writes what is left. The part is given up anyway, so a failure must not hide the reason.
        if self._writer is not None:
            with suppress(Exception):
                self._buffered.close()
        self._open.__exit__(*error)

    def add(self, entry: Entry, origin: Origin | None = None) -> None:
        sha256, batch = entry.sha256 or hashlib.sha256(entry.data).hexdigest(), _NO_DATA
        if entry.data:
            # Built around the bytes as they are: `pa.array` would cost more than writing a small picture does.
            buffers = [None, pa.py_buffer(struct.pack("=qq", 0, len(entry.data))), pa.py_buffer(entry.data)]
            self._write([*_UNLISTED, pa.Array.from_buffers(pa.large_binary(), 1, buffers)])
            batch, self._batches = self._batches, self._batches + 1
        slots = self.directory.setdefault(entry.fingerprint, [])
        slots.append(Slot(batch, entry.piece, entry.meta, sha256))
        if len(slots) > 1:
            slots.sort(key=lambda slot: slot.piece)
        meta = entry.meta | {_CATALOGUED: origin} if origin else entry.meta
        self._listed.append((entry.fingerprint, entry.piece, _encode(meta), sha256, batch))

    def finish(self) -> StoredFile:
        columns = [[entry[column] for entry in self._listed] for column in range(_DATA)]
        arrays = [pa.array(values, kind) for values, kind in zip(columns, _SCHEMA.types, strict=False)]
        metadata = {"digest": digest_of(columns), "tar": self._tar or ""}
        self._write([*arrays, pa.nulls(len(self._listed), pa.large_binary())], metadata).close()
        self._buffered.close()
        self._open.close()
        return self._stream.stored

    def _write(self, columns: list[pa.Array], metadata: dict[str, str] | None = None) -> pa.ipc.RecordBatchFileWriter:
        if self._writer is None:
            self._stream = self._open.enter_context(recording(self._storage, self._path))
            # Arrow writes a batch in eight pieces, and each would be a call back into Python.
            self._buffered = pa.output_stream(self._stream, buffer_size=_BUFFER_BYTES)
            # Tensors and media do not compress. A part that is all or mostly directory does.
            codec = "zstd" if metadata or self._tar is not None else None
            options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
            self._writer = pa.ipc.new_file(self._buffered, _SCHEMA, options=options)
        self._writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=_SCHEMA), custom_metadata=metadata)
        return self._writer


class Part:
    """A part, open for reading. Raises `DamagedPart`, never hands out data that differs from what was written."""

    def __init__(self, storage: Storage, path: str, kept: KeptFiles | None = None) -> None:
        """Parts that are opened with one `kept` read the versions' manifests once between them."""
        self._storage, self.path, self._held, self._kept = storage, path, ExitStack(), kept or KeptFiles(storage)
        try:
            # Arrow's own file spares each read several calls back into Python.
            self._stream = storage.open(path) if is_url(storage.root) else pa.OSFile(os.fsencode(storage.url(path)))
        except FileNotFoundError:
            raise DamagedPart(storage, path) from None
        try:
            self._reader = pa.ipc.open_file(self._stream, options=pa.ipc.IpcReadOptions(use_threads=False))
            listing, metadata = self._reader.get_batch_with_custom_metadata(self._reader.num_record_batches - 1)
            listing.validate(full=True)
            self._listed = [column.to_pylist() for column in listing.columns[:_DATA]]
            if not metadata or metadata.get(b"digest") != digest_of(self._listed).encode():
                raise ValueError("the directory is not as it was written")
            self.tar = metadata.get(b"tar", b"").decode()
        except (ValueError, TypeError, OSError, pa.ArrowNotImplementedError) as error:
            self.close()
            raise self._damage(error) from None
        self._rows: dict[str, list[int]] = {}
        for row, fingerprint in enumerate(self._listed[0]):
            self._rows.setdefault(fingerprint, []).append(row)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._stream.close()
        self._held.close()

    @property
    def has_data(self) -> bool:
        return bool(self.tar) or self._reader.num_record_batches > 1

    def fingerprints(self) -> list[str]:
        return list(self._rows)

    def slots(self, fingerprint: str) -> list[Slot]:
        """The pieces of one result, in order; none if the part does not hold it."""
        _, pieces, metas, digests, batches = self._listed
        slots = []
        for row in self._rows.get(fingerprint, []):
            meta = json.loads(metas[row])
            origin = Origin(*meta.pop(_CATALOGUED)) if _CATALOGUED in meta else None
            slots.append(Slot(batches[row], pieces[row], meta, digests[row], origin))
        return sorted(slots, key=lambda slot: slot.piece)

    @functools.cached_property
    def _published(self) -> PublishedTar:
        return self._held.enter_context(PublishedTar(self._storage, self.tar, self._kept))

    def is_lost(self, slot: Slot) -> bool:
        """Whether the entry points at a tar that is gone, or cut short before it."""
        return bool(slot.origin and slot.origin.sample and not self._published.reaches(sum(slot.origin.sample)))

    def read(self, slot: Slot) -> bytes:
        if slot.origin and slot.origin.sample:
            if (held := self._published.result(slot.origin.sample, slot.sha256)) is None:
                raise DamagedPart(self._storage, self.path)
            return held
        if slot.batch == _NO_DATA:
            return b""
        try:
            column = self._reader.get_batch(slot.batch).column(_DATA)
            column.validate(full=True)
            data: bytes = column[0].as_py() or b""
        except (ValueError, OSError) as error:
            raise self._damage(error) from None
        if hashlib.sha256(data).hexdigest() != slot.sha256:
            raise DamagedPart(self._storage, self.path)
        return data

    def require(self, fingerprint: str) -> list[Slot]:
        """The pieces of a result that the part's receipt vouches for."""
        if slots := self.slots(fingerprint):
            return slots
        raise DamagedPart(self._storage, self.path)

    def only(self, fingerprint: str) -> tuple[dict[str, Any], bytes]:
        """The meta and data of a result that has one piece."""
        (slot,) = self.require(fingerprint)
        return slot.meta, self.read(slot)

    def _damage(self, error: Exception) -> Exception:
        # Arrow reports a malformed file as a bare OSError. Any other is the storage failing, and no damage.
        if isinstance(error, OSError) and (error.errno is not None or type(error) is not OSError):
            return error
        return DamagedPart(self._storage, self.path)
