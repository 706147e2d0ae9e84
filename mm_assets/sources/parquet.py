"""Parquet, read a few pages at a time so that embedded media never fill the memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO

from mm_assets.errors import RecipeError
from mm_assets.sources.chunks import CHUNK_BYTES, CHUNK_ROWS, NAME_COLUMN, Chunk, Request

# The stored size says little about cells that repeat, so binary columns also have a cap in rows.
_BINARY_ROWS = 256


def read_parquet(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(stream, buffer_size=1024**2, pre_buffer=False)
        header = file.schema_arrow.names
        wanted = [name for name in header if name == NAME_COLUMN or request.wants(name)]
        yield Chunk(0, header, {})
        for group in range(file.num_row_groups):
            rows = _batch_rows(file, group, wanted)
            for batch in file.iter_batches(rows, row_groups=[group], columns=wanted, use_threads=False):
                cells = zip(batch.schema.names, map(_cells, batch.columns), strict=True)
                yield Chunk(batch.num_rows, header, dict(cells))
    except MemoryError:
        raise
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise RecipeError(f"{label} is not a whole Parquet file ({error}). Copy or write it again.") from None


def _batch_rows(file: Any, group: int, wanted: list[str]) -> int:
    metadata = file.metadata.row_group(group)
    size, most = 1, CHUNK_ROWS
    for number in range(metadata.num_columns):
        leaf = file.schema.column(number)
        if any(leaf.path == name or leaf.path.startswith(f"{name}.") for name in wanted):
            size += metadata.column(number).total_uncompressed_size
            if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE":
                most = _BINARY_ROWS
    return max(1, min(most, int(metadata.num_rows) * CHUNK_BYTES // size))


def _cells(column: Any) -> list[Any]:
    import pyarrow as pa

    # pyarrow imports pandas to convert nanoseconds and time zones.
    if pa.types.is_duration(column.type):
        column = column.cast(pa.duration("us"), safe=False)
    elif pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    cells: list[Any] = column.to_pylist()
    return cells
