"""Arrow files, as `datasets` saves them, and what they share with Parquet: cells, and columns kept in the metadata."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from mm_assets.errors import RecipeError
from mm_assets.sources.chunks import CHUNK_ROWS, GLIMPSE_ROWS, NAME_COLUMN, Chunk, Request


def read_arrow(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    import pyarrow as pa

    is_feather = stream.read(6) == b"ARROW1"
    stream.seek(0)
    try:
        file = pa.ipc.open_file(stream) if is_feather else pa.ipc.open_stream(stream)
        chunks = ArrowChunks(file.schema, request)
        yield Chunk(0, chunks.header, {})
        for batch in map(file.get_batch, range(file.num_record_batches)) if is_feather else file:
            for start in range(0, batch.num_rows, CHUNK_ROWS):
                rows = batch.slice(start, CHUNK_ROWS)
                chunk = chunks.of(rows.select(chunks.wanted))
                chunk.glimpse = [] if start else glimpse_of(rows)
                yield chunk
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise RecipeError(f"{label} is not a whole Arrow file ({error}). Copy or write it again.") from None


class ArrowChunks:
    """Turns one file's batches into chunks, in order."""

    def __init__(self, schema: Any, request: Request) -> None:
        self.wanted = [name for name in schema.names if name == NAME_COLUMN or request.wants(name)]
        self._request, self._rows = request, 0
        self._ranges: dict[str, range] = {}
        self._classes: dict[str, dict[int, str]] = {}
        metadata = schema.metadata or {}
        with suppress(ValueError, LookupError, TypeError):
            # pandas stores an index of evenly spaced numbers as its ends.
            for index in json.loads(metadata[b"pandas"])["index_columns"]:
                if isinstance(index, dict) and index["name"] and index["name"] not in schema.names:
                    self._ranges[str(index["name"])] = range(index["start"], index["stop"], index["step"])
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            for name, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and name in schema.names:
                    self._classes[name] = dict(enumerate(feature["names"]))
        self.header = [*schema.names, *self._ranges, *(f"{name}.name" for name in self._classes)]

    def fit(self, rows: int) -> None:
        """Drop an index that is not of this many rows: other programs copy pandas' metadata to parts of a table."""
        for name in [name for name, index in self._ranges.items() if len(index) != rows]:
            del self._ranges[name]
            self.header.remove(name)

    def of(self, batch: Any) -> Chunk:
        """`batch` has the `wanted` columns."""
        start, self._rows = self._rows, self._rows + batch.num_rows
        columns: dict[str, Sequence[Any]] = dict(zip(batch.schema.names, map(_cells, batch.columns), strict=True))
        for name, index in self._ranges.items():
            if self._request.expects(name) or not self._request.expected:
                columns[name] = [index.start + index.step * row for row in range(start, self._rows)]
        for name, classes in self._classes.items():
            if name in columns:
                columns[f"{name}.name"] = [classes.get(cell) for cell in columns[name]]
        return Chunk(batch.num_rows, self.header, columns)


def glimpse_of(batch: Any) -> list[dict[str, Any]]:
    first = batch.slice(0, GLIMPSE_ROWS)
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*map(_cells, first.columns), strict=True)]


def _cells(column: Any) -> list[Any]:
    import pyarrow as pa

    # pyarrow imports pandas to convert nanoseconds and time zones.
    if pa.types.is_temporal(column.type):
        column = column.cast(_without_dates(column.type), safe=False)
    try:
        cells: list[Any] = column.to_pylist()
    except (OverflowError, ValueError):
        # Python's dates end in the year 9999.
        cells = column.cast(_without_dates(column.type), safe=False).to_pylist()
    return cells


def _without_dates(kind: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_dates(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, _without_dates(kind.item_type))
    if hasattr(kind, "value_field"):
        return pa.large_list(_without_dates(kind.value_type))
    return pa.duration("us") if pa.types.is_duration(kind) else pa.string() if pa.types.is_temporal(kind) else kind
