"""The small JSON files and Parquet tables under `work/`."""

from __future__ import annotations

import functools
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from mm_assets.storage import Storage, StoredFile, recording
from mm_assets.urls import is_url

T = TypeVar("T")
R = TypeVar("R")

_ROWS_IN_GROUP = 10_000


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def read_document(storage: Storage, path: str, kind: type[T]) -> T | None:
    """None if the file is lost or damaged: all that a document says can be worked out again."""
    try:
        document: T = _adapter(kind).validate_json(storage.read(path))  # type: ignore[arg-type]
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None
    return document


def write_document(storage: Storage, path: str, document: object) -> None:
    storage.write(path, _adapter(type(document)).dump_json(document))  # type: ignore[arg-type]


def new_stem(folder: str) -> str:
    """A name that no file has had. Parts are immutable, so a repair or a rebuild never writes over one."""
    return f"{folder}/{secrets.token_hex(8)}"


def write_table(storage: Storage, path: str, schema: pa.Schema, records: Iterable[Mapping[str, Any]]) -> StoredFile:
    remaining = iter(records)
    with recording(storage, path) as stream, pq.ParquetWriter(stream, schema) as writer:
        while group := list(itertools.islice(remaining, _ROWS_IN_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))
    return stream.stored


def read_table(storage: Storage, file: StoredFile) -> Iterator[dict[str, Any]]:
    with storage.open(file.path) as stream:
        for batch in pq.ParquetFile(stream).iter_batches(_ROWS_IN_GROUP, use_threads=False):
            yield from batch.to_pylist()


def across(storage: Storage, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`function` of each item; many at a time where each call waits for object storage."""
    if not is_url(storage.root):
        return [function(item) for item in items]
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(function, items))
