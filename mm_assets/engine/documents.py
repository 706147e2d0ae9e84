"""The build's own small JSON files and Parquet tables. Each is checked against its digest when it is read."""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from mm_assets.engine.parts import DamagedPart
from mm_assets.storage import Storage, StoredFile, recording
from mm_assets.urls import is_url

T = TypeVar("T")
R = TypeVar("R")

FILE_NAME = re.compile(r"receipt\.json|[0-9a-f]{16}\..+|\..+\.tmp")
"""Matches the names that a build gives to its own files."""

_ROWS_IN_GROUP = 10_000
_SEAL = re.compile(rb'\{"seal":"(.{16})",', re.DOTALL)
"""A document starts with a digest of the rest, unless an earlier release wrote it."""


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def read_document(storage: Storage, path: str, kind: type[T]) -> T | None:
    """None if the file is lost or damaged: all that a document says can be worked out again."""
    try:
        return parse_document(storage.read(path), kind)
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_document(content: bytes, kind: type[T]) -> T | None:
    try:
        document: T = _adapter(kind).validate_json(content)  # type: ignore[arg-type]
    except ValidationError:
        return None
    seal = _SEAL.match(content)
    return None if seal and seal[1] != _seal(content[seal.end() :]) else document


def write_document(storage: Storage, path: str, document: object) -> None:
    rest = _adapter(type(document)).dump_json(document)[1:]  # type: ignore[arg-type]
    storage.write(path, b'{"seal":"%s",%s' % (_seal(rest), rest))


def _seal(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:16].encode()


def read_checked(storage: Storage, file: StoredFile) -> bytes:
    try:
        content = storage.read(file.path)
    except FileNotFoundError:
        raise DamagedPart(storage, file.path) from None
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise DamagedPart(storage, file.path)
    return content


def new_stem(folder: str) -> str:
    """A name that no file has had. Parts are immutable, so a repair or a rebuild never writes over one."""
    return f"{folder}/{secrets.token_hex(8)}"


def write_table(storage: Storage, path: str, schema: pa.Schema, records: Iterable[Mapping[str, Any]]) -> StoredFile:
    remaining = iter(records)
    with recording(storage, path) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        while group := list(itertools.islice(remaining, _ROWS_IN_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))
    return stream.stored


def read_batches(storage: Storage, file: StoredFile, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    table = pq.ParquetFile(pa.BufferReader(read_checked(storage, file)))
    yield from table.iter_batches(_ROWS_IN_GROUP, columns=columns, use_threads=False)


def read_table(storage: Storage, file: StoredFile, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
    return (record for batch in read_batches(storage, file, columns) for record in batch.to_pylist())


def across(storage: Storage, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`function` of each item; many at a time where each call waits for object storage."""
    if not is_url(storage.root):
        return [function(item) for item in items]
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(function, items))
