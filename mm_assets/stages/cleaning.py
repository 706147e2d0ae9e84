"""Removing the files under `work/` that neither the plan nor a receipt names."""

from __future__ import annotations

from contextlib import suppress

from mm_assets.shards.manifest import Manifest
from mm_assets.stages.documents import across
from mm_assets.stages.ledger import Pending
from mm_assets.stages.plans import PLAN_FOLDER, PLAN_PATH, Plan
from mm_assets.stages.receipts import folder_of, lock_name, read_receipt, receipt_path
from mm_assets.stages.tasks import TASKS
from mm_assets.storage import LockHeld, Storage


def remove_unfinished_files(storage: Storage, pending: Pending) -> None:
    """What a killed build was writing takes room from the next. The caller holds the plan's lock."""

    def unfinished(folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in storage.names(folder) if name.endswith(".tmp")]

    for path in unfinished(PLAN_FOLDER):
        storage.remove(path)
    for place in ((stage, shard) for shard, stages in pending.items() for stage in stages):
        if unfinished(folder_of(*place)):
            with suppress(LockHeld), storage.lock(lock_name(*place), wait=False):
                for path in unfinished(folder_of(*place)):
                    storage.remove(path)


def remove_unused_parts(storage: Storage, plan: Plan, manifest: Manifest) -> None:
    """The caller holds the plan's lock. A shard that a stage is working on is left for the next time."""
    published = {shard.sha256 for shard in manifest.shards}

    def surplus(stage: str, shard: str) -> list[str]:
        folder = folder_of(stage, shard)
        if stage not in TASKS[plan.task] or shard not in plan.by_name:
            return [folder]
        receipt = read_receipt(storage, stage, shard)
        files = receipt.files.values() if receipt else ()
        needed = {receipt_path(stage, shard), *(file.path for file in files if file.sha256 not in published)}
        return [path for name in storage.names(folder) if (path := f"{folder}/{name}") not in needed]

    def clean(place: tuple[str, str]) -> None:
        if surplus(*place):
            with suppress(LockHeld), storage.lock(lock_name(*place), wait=False):
                for path in surplus(*place):
                    storage.remove(path)

    stages = sorted({stage for task in TASKS.values() for stage in task})
    across(storage, clean, [(stage, shard) for stage in stages for shard in storage.names(f"work/{stage}")])
    needed = {PLAN_PATH, *(file.path for file in plan.stored_files())}
    across(storage, storage.remove, sorted({f"{PLAN_FOLDER}/{name}" for name in storage.names(PLAN_FOLDER)} - needed))
