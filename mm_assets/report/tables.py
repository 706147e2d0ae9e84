"""A version's Parquet tables, read a batch at a time so that memory does not grow with the dataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mm_assets.errors import DatasetError
from mm_assets.storage import Storage

_BATCH = 32_768


@dataclass(frozen=True)
class Table:
    storage: Storage
    path: str

    def columns(self) -> list[str]:
        with self._open(()) as file:
            return list(file.schema_arrow.names)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self._open(columns) as file:
            for group in range(file.num_row_groups):
                yield from file.iter_batches(_BATCH, [group], list(columns), use_threads=False)

    def take(self, positions: Iterable[int], columns: Sequence[str] | None = None) -> dict[int, dict[str, Any]]:
        """A few rows by position. Only their row groups are read."""
        wanted, first = np.unique(np.fromiter(positions, np.int64)), 0
        found: dict[int, dict[str, Any]] = {}
        with self._open(columns or ()) as file:
            for group in range(file.num_row_groups):
                end = first + file.metadata.row_group(group).num_rows
                if len(here := wanted[(wanted >= first) & (wanted < end)]):
                    rows = file.read_row_group(group, columns, use_threads=False).take(here - first)
                    found.update(zip(here.tolist(), rows.to_pylist(), strict=True))
                first = end
        return found

    def rows(self, positions: NDArray[np.int64], columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Any number of rows, in the order of `positions`."""
        for first in range(0, len(positions), _BATCH):
            some = positions[first : first + _BATCH].tolist()
            yield from map(self.take(some, columns).__getitem__, some)

    @contextmanager
    def _open(self, columns: Sequence[str]) -> Iterator[pq.ParquetFile]:
        try:
            with self.storage.open(self.path) as stream:
                file = pq.ParquetFile(stream, pre_buffer=False)
                if absent := [name for name in columns if name not in file.schema_arrow.names]:
                    raise self._damaged(f"it has no column {absent[0]}")
                yield file
        except FileNotFoundError:
            raise self._damaged("it is missing") from None
        except (OSError, pa.ArrowException) as error:
            raise self._damaged(str(error).strip().rstrip(".")) from None

    def _damaged(self, problem: str) -> DatasetError:
        place = self.storage.url(self.path)
        return DatasetError(f"{place} cannot be read: {problem}. `mm-assets build` repairs a dataset.")
