"""One shard: its tar, Energon's offsets, and its rows of the index."""

from __future__ import annotations

import io
import json
import math
import struct
import sys
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.errors import DatasetError
from mm_assets.shards import tar
from mm_assets.shards.columns import (
    COMMON_TYPES,
    INDEX_TYPES,
    JSON_FIELDS,
    KEPT_TYPES,
    OPTIONAL_FIELDS,
    has_optional_fields,
    kept_names,
)
from mm_assets.shards.layouts import sample_members
from mm_assets.shards.sample import Sample, member_name
from mm_assets.storage import Storage, StoredFile, recording, store

_ZEROS = {"bool": False, "int": 0, "float": 0.0, "str": ""}
_WRITE_BYTES = 1024**2
_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True)
class WrittenShard:
    name: str
    """The tar's published name, such as `train-00000.tar`."""
    split: str
    samples: int
    rows: int
    tar: StoredFile
    idx: StoredFile
    index: StoredFile


def write_shard(
    storage: Storage,
    stem: str,
    name: str,
    split: str,
    samples: Iterable[Sample],
    column_types: Mapping[str, str],
    layout: str,
) -> WrittenShard:
    """Write `stem` + `.tar`, `.tar.idx` and `.parquet`. Equal samples give equal bytes.

    `column_types` names the kept columns, each as `bool`, `int`, `float` or `str`.
    """
    names = kept_names(column_types)
    zeros = {names[column]: _ZEROS[kind] for column, kind in column_types.items()}
    rows: list[dict[str, Any]] = []
    offsets, metadata = [0], None
    with recording(storage, f"{stem}.tar") as archive:
        pending: list[bytes] = []
        for sample in samples:
            member = member_name(sample.key, sample.clip)
            kept = {names[column]: _cell(sample.kept.get(column), kind) for column, kind in column_types.items()}
            own = {"key": sample.key, "caption": sample.caption, "clip": sample.clip}
            info = own | {field: sample.info[field] for field in JSON_FIELDS if field in sample.info} | sample.info
            for column, value in kept.items():
                info.setdefault(column, zeros[column] if value is None else value)
            if "conversation" in sample.info and has_optional_fields(sample.info["conversation"]):
                metadata = OPTIONAL_FIELDS
            size = 0
            for suffix, content in sample_members(sample, _to_json(info).encode(), layout).items():
                pending += tar.member_blocks(member + suffix, content)
                size += tar.BLOCK + len(content) + len(pending[-1])
            place = {"member": member, "split": split, "shard": name, "offset": offsets[-1], "size": size}
            rows.append(own | place | sample.facts | kept)
            offsets.append(offsets[-1] + size)
            if offsets[-1] - archive.tell() >= _WRITE_BYTES:
                archive.write(b"".join(pending))
                pending.clear()
        archive.write(b"".join((*pending, tar.END)))
    idx = store(storage, f"{stem}.tar.idx", struct.pack(f"<{len(offsets)}Q", *offsets))
    types = {column: kind for column, kind in INDEX_TYPES.items() if column in rows[0]} if rows else dict(COMMON_TYPES)
    types |= {names[column]: KEPT_TYPES[kind] for column, kind in column_types.items()}
    with recording(storage, f"{stem}.parquet") as index:
        pq.write_table(pa.Table.from_pylist(rows, pa.schema(types, metadata)), index, compression="zstd")
    return WrittenShard(name, split, len(rows), len({row["key"] for row in rows}), archive.stored, idx, index.stored)


def _cell(value: Any, kind: str) -> Any:
    """A float column holds only floats, and JSON has no NaN or infinity."""
    if kind != "float" or value is None:
        return value
    return float(value) if math.isfinite(value) else None


def count_samples(storage: Storage, path: str) -> int:
    """Read a tar back and count its samples.

    The reader is `webdataset` where torch is loaded already. Importing it imports torch, which a build of pictures
    never needs; there the headers are walked, checked and grouped by `webdataset`'s rule.
    """
    try:
        with storage.open(path) as stream:
            # Both readers take a tar that stops between two members for a whole one.
            size = stream.seek(0, io.SEEK_END)
            stream.seek(max(size - len(tar.END), 0))
            if size % tar.BLOCK or stream.read() != tar.END:
                raise tarfile.ReadError("it is cut short")
            stream.seek(0)
            names = _webdataset_names(stream, path) if "torch" in sys.modules else _walked_names(stream, size)
            return sum(1 for _ in groupby(names))
    except FileNotFoundError:
        raise DatasetError(f"The shard {storage.url(path)} is missing.") from None
    except (tarfile.TarError, ValueError) as error:
        raise DatasetError(f"The shard {storage.url(path)} cannot be read: {str(error).split(' @ ')[0]}.") from None


def _webdataset_names(stream: BinaryIO, path: str) -> Iterator[str]:
    from webdataset.tariterators import group_by_keys, tar_file_iterator

    members = (member | {"__url__": path} for member in tar_file_iterator(stream))
    return (sample["__key__"] for sample in group_by_keys(members))


def _walked_names(stream: BinaryIO, size: int) -> Iterator[str]:
    def read(offset: int, count: int) -> bytes:
        stream.seek(offset)
        return stream.read(count)

    return (tar.split_name(member.name)[0] for member in tar.walk(read, size, whole=True))
