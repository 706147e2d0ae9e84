"""64 bits in place of each value of a column, so that two tables can be compared without holding either.

Python's hash of a text differs between processes, so nothing that is shown may depend on the hashes' order.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mm_assets.report.tables import Table

Hashes = NDArray[np.uint64]
Positions = NDArray[np.int64]


def hashed(values: pa.Array) -> Hashes:
    """A null differs from a zero, and the integer 0 from the float."""
    if pa.types.is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
        return hashed_runs(hashed(values.flatten()), lengths)
    if not pa.types.is_integer(values.type) and not pa.types.is_float64(values.type):
        items = values.to_pylist() if pa.types.is_string(values.type) else map(repr, values.to_pylist())
        return np.fromiter(map(hash, items), np.int64, len(values)).view(np.uint64)
    numbers = values.fill_null(0).to_numpy()
    bits = ~numbers.view(np.uint64) if numbers.dtype.kind == "f" else numbers.astype(np.uint64)
    return np.where(values.is_null().to_numpy(zero_copy_only=False), np.uint64(hash(None) % 2**64), _mixed(bits))


def hashed_column(table: Table, column: str) -> Hashes:
    return np.concatenate([np.empty(0, np.uint64), *(hashed(batch[column]) for batch in table.batches([column]))])


def hashed_runs(hashes: Hashes, lengths: Positions) -> Hashes:
    """One hash for each run of so many hashes, whose order counts."""
    ends = np.cumsum(lengths)
    ranks = np.arange(len(hashes)) - np.repeat(ends - lengths, lengths)
    sums = np.insert(np.cumsum(_numbered(hashes, ranks)), 0, 0)
    return np.asarray(sums[ends] - sums[ends - lengths])


def made_distinct(hashes: Hashes) -> Hashes:
    """Each hash combined with the number of equal ones before it."""
    order = np.argsort(hashes, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return _numbered(hashes, ranks)


def matched(old: Hashes, new: Hashes) -> tuple[Positions, Positions]:
    """Where the hashes that both have are in each, in the order of `new`. Neither holds a hash twice."""
    _, in_old, in_new = np.intersect1d(old, new, assume_unique=True, return_indices=True)
    order = np.argsort(in_new)
    return in_old[order], in_new[order]


def _numbered(hashes: Hashes, ranks: Positions) -> Hashes:
    return _mixed(hashes + _mixed(ranks.astype(np.uint64)))


def _mixed(bits: Hashes) -> Hashes:
    """SplitMix64, which maps no two numbers to the same one."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def run_starts(hashes: Hashes) -> Positions:
    """Where each run of equal hashes begins. A row's samples are such a run in the index."""
    return np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)])
