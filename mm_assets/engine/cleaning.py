"""Removing the files under `work/` that neither the plan nor a receipt names."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from contextlib import suppress

from mm_assets.engine import frames
from mm_assets.engine.documents import across
from mm_assets.engine.freshness import Pending
from mm_assets.engine.plan import PLAN_FOLDER, PLAN_PATH, Plan
from mm_assets.engine.receipts import folder_of, lock_name, read_receipt, receipt_path
from mm_assets.storage import LockHeld, Storage

SHARD_NAME = re.compile(r"(train|val)-\d+")
FILE_NAME = re.compile(r"receipt\.json|[0-9a-f]{16}\..+|\..+\.tmp")


def remove_leftovers(storage: Storage, previous: Plan | None, pending: Pending) -> None:
    """What killed and failed builds wrote takes room from the next. Whole parts stay, since they can be reused.

    The caller holds the plan's lock.
    """

    def leftovers(stage: str, shard: str) -> list[str]:
        return [path for path in _unlisted(storage, stage, shard) if not path.endswith(".arrow")]

    _remove_other_plans(storage, previous)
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
        # The user may have folders of their own in `work/`.
        is_ours = stage in plan.settings or all(map(FILE_NAME.fullmatch, storage.names(folder_of(stage, shard))))
        return [folder_of(stage, shard)] if is_ours else []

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
    _remove_other_plans(storage, plan)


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


def _remove_other_plans(storage: Storage, plan: Plan | None) -> None:
    needed = {PLAN_PATH, *(file.path for file in (plan.stored_files() if plan else ()))}
    across(storage, storage.remove, sorted({f"{PLAN_FOLDER}/{name}" for name in storage.names(PLAN_FOLDER)} - needed))
