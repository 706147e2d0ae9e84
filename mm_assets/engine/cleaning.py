"""Removing the files under `work/` that are damaged, or that neither the plan nor a receipt names."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from mm_assets.engine import frames
from mm_assets.engine.documents import FILE_NAME, across
from mm_assets.engine.freshness import Pending
from mm_assets.engine.parts import DamagedPart
from mm_assets.engine.plan import PLAN_FOLDER, PLAN_PATH, Plan
from mm_assets.engine.receipts import folder_of, lock_name, read_receipt, receipt_path
from mm_assets.storage import LockHeld, Storage

SHARD_NAME = re.compile(r"(train|val|test)-\d+")


@contextmanager
def discarding_damage(storage: Storage) -> Iterator[None]:
    """A damaged file's size and stamp may look right, so only its absence makes the next plan replace it."""
    try:
        yield
    except DamagedPart as damage:
        if damage.path.startswith("work/"):
            storage.remove(damage.path)
        else:
            # A part of the catalog, or its tar. Its stage runs again, and keeps all that is still whole.
            for stage in storage.names("work"):
                shards = filter(SHARD_NAME.fullmatch, storage.names(f"work/{stage}"))
                across(storage, partial(_disown, storage, damage.path, stage), shards)
        raise


def disown_tar(storage: Storage, shard: str, sha256: str) -> None:
    """Remove the shard's receipts that count on a tar."""
    for stage in storage.names("work"):
        _disown(storage, sha256, stage, shard)


def _disown(storage: Storage, path_or_sha256: str, stage: str, shard: str) -> None:
    receipt = read_receipt(storage, stage, shard)
    if receipt and any(path_or_sha256 in (file.path, file.sha256) for file in receipt.files.values()):
        storage.remove(receipt_path(stage, shard))


def remove_leftovers(storage: Storage, previous: Plan | None, pending: Pending) -> None:
    """What killed and failed builds wrote takes room from the next. Whole parts stay, since they can be reused.

    The caller holds the plan's lock.
    """

    def leftovers(stage: str, shard: str) -> list[str]:
        return [path for path in _unlisted(storage, stage, shard) if not path.endswith(".arrow")]

    remove_other_plans(storage, previous)
    for shard, stages in pending.items():
        for stage in stages:
            _remove(storage, stage, shard, leftovers)


def remove_unused_parts(storage: Storage, plan: Plan, published: Container[str]) -> None:
    """`published` has the SHA-256 of the files that a version now holds.

    The caller holds the plan's lock. A shard that a stage is working on is left for the next time.
    """

    def surplus(stage: str, shard: str) -> list[str]:
        if stage in plan.settings and shard in plan.by_name:
            return _unlisted(storage, stage, shard, published)
        return [folder_of(stage, shard)] if stage in plan.settings or is_ours(storage, stage, shard) else []

    listed = {name: storage.names(f"work/{name}") for name in storage.names("work")}
    places = [(stage, shard) for stage, names in listed.items() for shard in names if SHARD_NAME.fullmatch(shard)]
    across(storage, lambda place: _remove(storage, *place, surplus), places)
    ours = {stage for stage, _ in places}.union(filter(frames.FOLDER_NAME.fullmatch, listed))
    for stage in ours.difference(plan.settings):
        if not storage.names(f"work/{stage}"):
            storage.remove(f"work/{stage}")
            for name in storage.names("work/locks"):
                if name.startswith(lock_name(stage, "")):
                    storage.remove(f"work/locks/{name}")
    remove_other_plans(storage, plan)


def is_ours(storage: Storage, stage: str, shard: str) -> bool:
    """The user may have folders of their own in `work/`."""
    return all(map(FILE_NAME.fullmatch, storage.names(folder_of(stage, shard))))


def _unlisted(storage: Storage, stage: str, shard: str, published: Container[str] = ()) -> list[str]:
    """The shard's files that its receipt does not name, and those whose SHA-256 is among the `published`."""
    folder, receipt = folder_of(stage, shard), read_receipt(storage, stage, shard)
    files = receipt.files.values() if receipt else ()
    needed = {receipt_path(stage, shard), *(file.path for file in files if file.sha256 not in published)}
    return [path for name in storage.names(folder) if (path := f"{folder}/{name}") not in needed]


def _remove(storage: Storage, stage: str, shard: str, surplus: Callable[[str, str], list[str]]) -> None:
    if surplus(stage, shard):
        with suppress(LockHeld), storage.lock(lock_name(stage, shard), wait=False):
            for path in surplus(stage, shard):
                storage.remove(path)


def remove_other_plans(storage: Storage, plan: Plan | None) -> None:
    needed = {PLAN_PATH, *(file.path for file in (plan.stored_files() if plan else ()))}
    across(storage, storage.remove, sorted({f"{PLAN_FOLDER}/{name}" for name in storage.names(PLAN_FOLDER)} - needed))
