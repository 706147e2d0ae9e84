"""Which shard each row is in. Rows keep theirs; new ones fill the last, then new ones, in the order of a hash."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from mm_assets.sources.keys import Hashes, validation_ranks
from mm_assets.stages.scanning import Scan

SPLITS = ("train", "val")


@dataclass(frozen=True)
class Assignment:
    """Rows by the sorted hashes of their keys, each with its shard's position in `names`."""

    names: list[str]
    ids: Hashes
    shards: npt.NDArray[np.int32]


def assign(scan: Scan, validation: float, size: int, previous: Assignment | None) -> dict[str, npt.NDArray[np.intp]]:
    """Each shard's row numbers, in the order in which they are packed."""
    numbers = np.full(len(scan), -1, np.int32)
    in_val = validation_ranks(scan.groups) < validation
    if previous and len(previous.ids):
        positions = np.searchsorted(previous.ids, scan.ids).clip(max=len(previous.ids) - 1)
        known, old = previous.ids[positions] == scan.ids, previous.shards[positions]
        del positions
        was_val = np.array([name.startswith("val-") for name in previous.names])[old]
        old_numbers = np.array([int(name.rpartition("-")[2]) for name in previous.names], np.int32)[old]
        numbers = np.where(known & (was_val == in_val), old_numbers, numbers)

    shards = {}
    for split, wanted in zip(SPLITS, (~in_val, in_val), strict=True):
        rows = np.flatnonzero(wanted & scan.usable)
        rows = rows[np.argsort(scan.ids[rows], kind="stable")]
        _place_new_rows(scan, rows, numbers, size)
        rows = rows[np.argsort(numbers[rows], kind="stable")]
        for members in np.split(rows, np.flatnonzero(np.diff(numbers[rows])) + 1) if len(rows) else ():
            shards[f"{split}-{numbers[members[0]]:05d}"] = members
    return shards


def _place_new_rows(scan: Scan, rows: npt.NDArray[np.intp], numbers: npt.NDArray[np.int32], size: int) -> None:
    placed = numbers[rows]
    last = int(placed.max(initial=0))
    room = size - int(np.count_nonzero(placed == last))
    new = rows[placed < 0]
    # Clips of one video stay together, even past the shard's size, so that their file is opened once.
    together = scan.files if len(scan.files) else scan.ids
    new = new[np.argsort(together[new], kind="stable")]
    ranked, start = together[new], 0
    while start < len(new):
        if room > 0:
            end = int(np.searchsorted(ranked, ranked[min(start + room, len(new)) - 1], "right"))
            numbers[new[start:end]] = last
            start = end
        last, room = last + 1, size
