"""Parquet, read a few pages at a time so that embedded media never fill the memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO

from mm_assets.errors import RecipeError
from mm_assets.sources.arrow import ArrowChunks
from mm_assets.sources.chunks import CHUNK_BYTES, CHUNK_ROWS, Chunk, Request

# The stored size says little about cells that repeat, so binary columns also have a cap in rows.
_BINARY_ROWS = 256
_MOST_BYTES = 4 * CHUNK_BYTES


def read_parquet(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(stream, buffer_size=1024**2, pre_buffer=False)
        chunks = ArrowChunks(file.schema_arrow, request)
        chunks.fit(file.metadata.num_rows)
        wanted = chunks.wanted
        yield Chunk(0, chunks.header, {}, glimpse=_glimpse(file))
        for group in range(file.num_row_groups):
            rows, step = _batch_rows(file, group, wanted)
            batches = file.iter_batches(step, row_groups=[group], columns=wanted, use_threads=False)
            yield from map(chunks.of, batches if step == rows else _joined(batches, rows))
    except MemoryError:
        raise
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise RecipeError(f"{label} is not a whole Parquet file ({error}). Copy or write it again.") from None


def _batch_rows(file: Any, group: int, wanted: list[str]) -> tuple[int, int]:
    """The rows of a chunk, and how many of them are safe to decode at once if they all repeat one large cell."""
    metadata = file.metadata.row_group(group)
    size, most, repeatable = 1, CHUNK_ROWS, 1
    for number in range(metadata.num_columns):
        leaf = file.schema.column(number)
        if any(leaf.path == name or leaf.path.startswith(f"{name}.") for name in wanted):
            stored = metadata.column(number)
            size += stored.total_uncompressed_size
            if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE":
                most = _BINARY_ROWS
                if stored.has_dictionary_page:
                    share = (stored.data_page_offset - stored.dictionary_page_offset) / stored.total_compressed_size
                    repeatable += int(max(share, 0) * stored.total_uncompressed_size)
    rows = max(1, min(most, int(metadata.num_rows) * CHUNK_BYTES // size))
    return rows, next(step for step in range(max(1, min(rows, _MOST_BYTES // repeatable)), 0, -1) if rows % step == 0)


def _joined(batches: Iterator[Any], rows: int) -> Iterator[Any]:
    """Tables of `rows` rows, or of fewer where those are large."""
    import pyarrow as pa

    held, count, size = [], 0, 0
    for batch in batches:
        held.append(batch)
        count, size = count + batch.num_rows, size + batch.get_total_buffer_size()
        if count >= rows or size >= _MOST_BYTES:
            yield pa.Table.from_batches(held)
            held, count, size = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


def _glimpse(file: Any) -> list[dict[str, Any]]:
    """A made-up row that tells what each column holds, from the file's footer alone."""
    row: dict[str, Any] = {}
    names = file.schema_arrow.names
    for number in range(file.metadata.num_columns if file.num_row_groups else 0):
        leaf, statistics = file.schema.column(number), file.metadata.row_group(0).column(number).statistics
        name = next((name for name in names if f"{leaf.path}.".startswith(f"{name}.")), leaf.path)
        if leaf.physical_type == "BYTE_ARRAY" and name not in row and (statistics is None or statistics.num_values):
            if leaf.logical_type.type == "NONE":
                row[name] = {"bytes": name, "path": None} if leaf.name == "bytes" else name.encode()
            elif statistics is not None and statistics.has_min_max:
                row[name] = statistics.max_raw.decode(errors="replace")
    return [row]
