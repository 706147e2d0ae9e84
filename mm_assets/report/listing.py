"""Every difference between two versions, as the data of `mm-assets diff`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mm_assets.report.differences import Comparison
from mm_assets.report.hashes import Positions
from mm_assets.report.row_changes import Version
from mm_assets.shards.dataset import Dataset

_REJECT = ("key", "row", "reason", "detail")


def listing(old_path: str, new_path: str) -> dict[str, Any]:
    """The lists of rows are iterators, so that none is held. `moved` is right only once `changed` has been read."""
    old, new = (Version(dataset.storage, "", dataset.manifest) for dataset in (Dataset(old_path), Dataset(new_path)))
    comparison = Comparison(old, new)
    only_moved, rejects = comparison.moved.copy(), comparison.rejects

    def keys(version: Version, positions: Positions) -> Iterator[str]:
        return (row["key"] for row in version.index.rows(positions, ["key"]))

    def changed() -> Iterator[dict[str, Any]]:
        numbers = np.flatnonzero(comparison.explained | comparison.rewritten)
        for number, row in zip(numbers, comparison.rows(numbers), strict=True):
            if row.changes:
                only_moved[number] = False
                yield {"key": row.key, "changes": [vars(change) for change in row.changes]}

    def moved() -> Iterator[dict[str, str]]:
        for key, before, now in comparison.moves(np.flatnonzero(only_moved)):
            yield {"key": key, "old": before, "new": now}

    def pairs(in_old: Positions, in_new: Positions) -> Iterator[dict[str, Any]]:
        for before, now in zip(old.rejects.rows(in_old, _REJECT[1:]), new.rejects.rows(in_new, _REJECT), strict=True):
            yield {"key": now.pop("key"), "old": before, "new": now}

    return {
        "old": {"path": old.storage.url(), "version": old.manifest.version},
        "new": {"path": new.storage.url(), "version": new.manifest.version},
        "settings": [{"name": name, "old": before, "new": now} for name, before, now in comparison.settings],
        "added": keys(new, comparison.added),
        "came_back": keys(new, comparison.added[comparison.came_back]),
        "removed": keys(old, comparison.removed),
        "set_aside": keys(old, comparison.removed[comparison.set_aside]),
        "changed": changed(),
        "moved": moved(),
        "rejects": {
            "added": new.rejects.rows(rejects.added, _REJECT),
            "removed": old.rejects.rows(rejects.removed, _REJECT),
            "changed": pairs(*rejects.changed),
            "renumbered": pairs(*rejects.renumbered),
        },
        "shards": comparison.shards,
    }
