"""A published version's shards, with the samples of some rows cut out."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator
from itertools import accumulate, groupby

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mm_assets.shards.tar import END
from mm_assets.shards.version import INDEX
from mm_assets.storage import Storage, StoredFile, recording, store


def shard_indexes(storage: Storage, folder: str) -> Iterator[tuple[str, pa.Table]]:
    """Each tar's name and its rows of the index."""
    with storage.open(f"{folder}/{INDEX}") as stream:
        file = pq.ParquetFile(stream, pre_buffer=False)

        def runs() -> Iterator[tuple[str, pa.RecordBatch]]:
            for batch in file.iter_batches(use_threads=False):
                for name in pc.unique(batch["shard"]).to_pylist():
                    yield name, batch.filter(pc.equal(batch["shard"], name))

        for name, group in groupby(runs(), lambda run: run[0]):
            yield name, pa.Table.from_batches([batch for _, batch in group], file.schema_arrow)


def without_keys(table: pa.Table, keys: Collection[str]) -> pa.Table:
    return table.filter(pc.invert(pc.is_in(table["key"], pa.array(list(keys), pa.string()))))


def closed_up(index: pa.Table) -> pa.Table:
    """Rows of one tar's index, with the offsets that they have once the other samples are gone."""
    offsets = list(accumulate(index["size"].to_pylist(), initial=0))[:-1]
    return index.set_column(index.column_names.index("offset"), "offset", pa.array(offsets, pa.int64()))


def write_offsets(storage: Storage, path: str, index: pa.Table) -> StoredFile:
    return store(storage, path, struct.pack(f"<{len(index) + 1}Q", *accumulate(index["size"].to_pylist(), initial=0)))


def write_tar(storage: Storage, source: str, target: str, index: pa.Table) -> StoredFile:
    """Copy the samples of `index`, byte for byte."""
    with storage.open(source) as old, recording(storage, target) as new:
        for offset, size in zip(index["offset"].to_pylist(), index["size"].to_pylist(), strict=True):
            old.seek(offset)
            new.write(old.read(size))
        new.write(END)
    return new.stored
