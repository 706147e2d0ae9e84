"""Which shard each row is in. Rows keep theirs; new rows fill the gaps, then new shards, in the order of a hash."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from mm_assets.engine.documents import read_table
from mm_assets.engine.plan import Plan, read_array
from mm_assets.engine.receipts import read_receipt
from mm_assets.engine.versions import version_manifest, version_numbers
from mm_assets.errors import DatasetError
from mm_assets.fingerprints import hash64
from mm_assets.planning.scanning import Scan
from mm_assets.shards.dataset import Dataset
from mm_assets.sources.keys import Hashes
from mm_assets.sources.splits import SPLITS
from mm_assets.storage import Storage, confirmed


@dataclass(frozen=True)
class Assignment:
    """Rows by the sorted hashes of their keys, each with its shard's position in `names`."""

    names: list[str]
    ids: Hashes
    shards: npt.NDArray[np.int32]


def last_assignment(storage: Storage, first_stage: str, previous: Plan | None, size: int) -> Assignment | None:
    """Where the rows were, in shards of this size: by the plan or, if that is lost, by what was built from it."""
    if previous and previous.samples_per_shard != size:
        return None
    if previous and confirmed(storage, previous.files["places"]):
        places = read_array(storage, previous.files["places"])
        return Assignment(list(previous.by_name), places["id"].copy(), places["shard"].copy())
    # After a rollback, `current` is older than the version that was built last.
    manifests = (version_manifest(storage, number) for number in reversed(version_numbers(storage)))
    latest = next(filter(None, manifests), None)
    if latest is None or latest.recipe.get("samples_per_shard") != size:
        return _of_keys(_read_keys(storage, first_stage)) if previous else None
    return _of_keys(_read_keys(storage, first_stage)) or _of_keys(_published_keys(storage, latest.version))


def _of_keys(places: Iterable[tuple[str, str]]) -> Assignment | None:
    """From pairs of a key and its shard."""
    positions: dict[str, int] = {}
    ids, shards = array("Q"), array("i")
    for key, shard in places:
        ids.append(hash64(key))
        shards.append(positions.setdefault(shard, len(positions)))
    if not ids:
        return None
    order = np.argsort(ids, kind="stable")
    return Assignment(list(positions), np.array(ids, np.uint64)[order], np.array(shards, np.int32)[order])


def _read_keys(storage: Storage, first_stage: str) -> Iterator[tuple[str, str]]:
    """Unlike the published index, the first stage also knows the shards of the rows that were set aside."""
    for shard in storage.names(f"work/{first_stage}"):
        receipt = read_receipt(storage, first_stage, shard)
        for role, file in receipt.files.items() if receipt else ():
            if role in ("rows", "rejects") and confirmed(storage, file):
                yield from ((record["key"], shard) for record in read_table(storage, file))


def _published_keys(storage: Storage, version: int) -> Iterator[tuple[str, str]]:
    try:
        index = Dataset(storage.url(f"versions/{version}")).index(["key", "shard"])
    except DatasetError:
        return
    for key, shard in zip(index["key"], index["shard"], strict=True):
        yield key.as_py(), shard.as_py().removesuffix(".tar")


def assign(scan: Scan, size: int, previous: Assignment | None) -> dict[str, npt.NDArray[np.intp]]:
    """Each shard's row numbers, in the order in which they are packed."""
    numbers = np.full(len(scan), -1, np.int32)
    sizes: dict[str, int] = {}
    if previous and len(previous.ids):
        sizes = dict(zip(previous.names, np.bincount(previous.shards).tolist(), strict=False))
        positions = np.searchsorted(previous.ids, scan.ids).clip(max=len(previous.ids) - 1)
        known, old = previous.ids[positions] == scan.ids, previous.shards[positions]
        del positions
        old_splits = np.array([SPLITS.index(name.partition("-")[0]) for name in previous.names], np.uint8)[old]
        old_numbers = np.array([int(name.rpartition("-")[2]) for name in previous.names], np.int32)[old]
        numbers = np.where(known & (old_splits == scan.splits), old_numbers, numbers)

    shards = {}
    for position, split in enumerate(SPLITS):
        rows = np.flatnonzero((scan.splits == position) & scan.usable)
        rows = rows[np.argsort(scan.ids[rows], kind="stable")]
        _place_new_rows(scan, rows[numbers[rows] < 0], numbers, _rooms(split, numbers[rows], sizes, size))
        rows = rows[np.argsort(numbers[rows], kind="stable")]
        for members in np.split(rows, np.flatnonzero(np.diff(numbers[rows])) + 1) if len(rows) else ():
            shards[_name(split, numbers[members[0]])] = members
    return shards


def _name(split: str, number: int) -> str:
    return f"{split}-{number:05d}"


def _rooms(split: str, placed: npt.NDArray[np.int32], before: dict[str, int], size: int) -> Iterator[tuple[int, int]]:
    """Without end, the shards to fill: each one's number, and the rows that it has room for.

    So that few shards are written, those come first that have just lost rows and are written anyway, then those with
    the most room. An empty shard is begun only when all others are full.
    """
    counts: list[int] = np.bincount(placed[placed >= 0]).tolist()

    def rank(number: int) -> tuple[bool, bool, int]:
        return not counts[number], counts[number] >= before.get(_name(split, number), 0), counts[number]

    gaps = sorted((number for number, count in enumerate(counts) if count < size), key=rank)
    yield from ((number, size - counts[number]) for number in gaps)
    yield from ((number, size) for number in itertools.count(len(counts)))


def _place_new_rows(
    scan: Scan, new: npt.NDArray[np.intp], numbers: npt.NDArray[np.int32], rooms: Iterator[tuple[int, int]]
) -> None:
    # Clips of one video stay together, even past the shard's size, so that their file is opened once.
    together = scan.files if len(scan.files) else scan.ids
    new = new[np.argsort(together[new], kind="stable")]
    ranked, start = together[new], 0
    while start < len(new):
        number, room = next(rooms)
        end = int(np.searchsorted(ranked, ranked[min(start + room, len(new)) - 1], "right"))
        numbers[new[start:end]] = number
        start = end
