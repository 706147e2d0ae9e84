"""The published versions: which stay, and which are pinned."""

from __future__ import annotations

import time
from dataclasses import dataclass

from mm_assets.engine.documents import read_document, write_document
from mm_assets.engine.plan import PLAN_LOCK
from mm_assets.engine.versions import PINS, version_manifest, version_numbers
from mm_assets.errors import DatasetError
from mm_assets.recipe.model import Retention
from mm_assets.shards.dataset import Dataset
from mm_assets.storage import Storage, open_storage

HISTORY = "work/dataset/superseded.json"
_DAY = 24 * 3600


@dataclass(frozen=True)
class _History:
    superseded: dict[int, float]


def _superseded(storage: Storage) -> dict[int, float]:
    """When each old version stopped being current. One with no record counts from now."""
    history = read_document(storage, HISTORY, _History) or _History({})
    current, now = storage.current(), time.time()
    return {number: history.superseded.get(number, now) for number in version_numbers(storage) if number != current}


def expired_versions(storage: Storage, retention: Retention) -> list[int]:
    kept = {*version_numbers(storage)[-retention.versions :], *pinned_versions(storage)}
    superseded = _superseded(storage)
    deadline = time.time() - retention.days * _DAY
    return [number for number, since in superseded.items() if number not in kept and since <= deadline]


def remove_old_versions(storage: Storage, retention: Retention) -> None:
    """The caller holds the plan's lock."""
    write_document(storage, HISTORY, _History(_superseded(storage)))
    for number in expired_versions(storage, retention):
        # Readers refuse a version without its manifest, so none sees what a killed removal leaves.
        storage.remove(f"versions/{number}/manifest.json")
        storage.remove(f"versions/{number}")


def pinned_versions(storage: Storage) -> list[int]:
    return [int(name) for name in storage.names(PINS) if name.isdecimal()]


def output_holding(dataset: Dataset) -> Storage:
    root = dataset.path.removesuffix(f"/versions/{dataset.manifest.version}")
    if root == dataset.path:
        raise DatasetError(f"{dataset.path} is a copy outside a build's output, so no build will remove or replace it.")
    return open_storage(root)


def write_pin(storage: Storage, version: int) -> None:
    storage.write(f"{PINS}/{version}", b"Builds keep this version. `mm-assets unpin` lets it go.\n")


def set_pinned(path: str, pinned: bool = True) -> Dataset:
    """No build removes a version while it is pinned."""
    dataset = Dataset(path)
    storage, version = output_holding(dataset), dataset.manifest.version
    with storage.lock(PLAN_LOCK):
        if not pinned:
            storage.remove(f"{PINS}/{version}")
        elif version_manifest(storage, version) is None:
            raise DatasetError(f"{dataset.path} has just been removed. Pin a later version.")
        else:
            write_pin(storage, version)
    return dataset
