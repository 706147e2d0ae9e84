"""Arrays with a number for each sample, in the narrowest unsigned type, and made a part at a time.

At ten million samples, each int64 array would take 80 MB in every rank. Widen a part before doing arithmetic on it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]

_PART = 1 << 16


def parts(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _PART, count)) for start in range(0, count, _PART))


def narrow(values: Ints) -> Ints:
    """Of numbers that are not negative."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))), copy=False)


def counting(count: int) -> Ints:
    return np.arange(count, dtype=np.min_scalar_type(count))


def running_totals(sizes: Ints) -> Ints:
    """From 0 to the sum, so one longer than `sizes`."""
    totals = np.zeros(len(sizes) + 1, np.min_scalar_type(int(sizes.sum())))
    totals[1:] = sizes
    return np.cumsum(totals, dtype=totals.dtype, out=totals)


def joined(pieces: Iterable[Ints], count: int) -> Ints:
    """`count` numbers, without holding the pieces and the whole at once."""
    whole = Filling(count)
    for piece in pieces:
        whole.add(piece)
    return whole.array


class Filling:
    """An array of a known length that widens as larger numbers are added."""

    def __init__(self, count: int) -> None:
        self.array: Ints = np.zeros(count, np.uint8)
        self._filled = 0

    def add(self, piece: Ints) -> None:
        if (piece := narrow(piece)).itemsize > self.array.itemsize:
            self.array = self.array.astype(piece.dtype)
        self.array[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)


def histogram(values: Ints) -> NDArray[np.int64]:
    """How often each number from 0 to the largest occurs."""
    counts = np.zeros(int(values.max(initial=0)) + 1, np.int64)
    for part in parts(len(values)):
        counts += np.bincount(values[part], minlength=len(counts))
    return counts


class Ranking:
    """Says of each number, given a piece at a time, how many equal ones came before it."""

    def __init__(self, limit: int) -> None:
        self._seen = np.zeros(limit, np.int64)

    def __call__(self, piece: Ints) -> NDArray[np.int64]:
        order, counts = np.argsort(piece, kind="stable"), np.bincount(piece, minlength=len(self._seen))
        ranks = np.empty(len(piece), np.int64)
        ranks[order] = np.arange(len(piece)) + (self._seen - (np.cumsum(counts) - counts))[piece[order]]
        self._seen += counts
        return ranks


class Numbering:
    """Gives equal rows, which come a piece at a time, equal numbers."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, ...], int] = {}

    @property
    def rows(self) -> list[tuple[int, ...]]:
        """The distinct rows, by their number."""
        return list(self._numbers)

    def __call__(self, piece: Ints) -> Ints:
        """`[N, k]` to `[N]`."""
        content = np.ascontiguousarray(piece, np.int32)
        kind = pa.binary(content.itemsize * content.shape[1])
        # Arrow hashes the rows. `np.unique` would sort them, which takes twenty times as long.
        coded = pa.Array.from_buffers(kind, len(content), [None, pa.py_buffer(content)]).dictionary_encode()
        distinct = (tuple(np.frombuffer(row, np.int32).tolist()) for row in coded.dictionary.to_pylist())
        numbers = np.array([self._numbers.setdefault(row, len(self._numbers)) for row in distinct], np.int64)
        own: Ints = narrow(numbers)[coded.indices.to_numpy()]
        return own
