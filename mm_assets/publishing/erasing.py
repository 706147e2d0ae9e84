"""Erasing rows from `work/`. What cannot be shown to be another row's goes too."""

from __future__ import annotations

from collections.abc import Container
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from mm_assets.engine import frames
from mm_assets.engine.cleaning import SHARD_NAME, is_ours, remove_other_plans
from mm_assets.engine.documents import across, new_stem, write_document
from mm_assets.engine.freshness import Freshness
from mm_assets.engine.lookup import own_parts
from mm_assets.engine.parts import DamagedPart, Entry, Part, PartWriter
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import PLAN_FOLDER, PLAN_PATH, Plan, PlannedShard, read_array, read_plan
from mm_assets.engine.receipt_copies import COPIES
from mm_assets.engine.receipts import folder_of, lock_name, receipt_path
from mm_assets.engine.rows import load_rows, write_rows
from mm_assets.engine.stage import CachedStage
from mm_assets.engine.versions import kept_manifests
from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.publishing.cataloguing import owners_in, salvage
from mm_assets.publishing.record import RECORD
from mm_assets.storage import Storage, StoredFile


def erase_from_work(pipeline: Pipeline, storage: Storage, keys: set[str]) -> None:
    """`pipeline` is that of the stored plan, as far as that is known. The caller holds the plan's lock."""
    plan, rows = read_plan(storage), set(map(hash64, keys))
    places, first = _places(storage, plan), pipeline.first
    # After a build that was refused, the latest version has rows that the plan has not.
    if latest := next((manifest for _, manifest in kept_manifests(storage)), None):
        spared = rows.union(() if places is None else places["id"].tolist())
        parts = [path for shard in storage.names(f"work/{first}") for path in own_parts(storage, first, shard, None)]
        salvage(storage, parts, latest, lambda key, digest: hash64(key) not in spared)
    withdrawn = plan and _erase_planned(Freshness(storage, pipeline, plan), places, keys)
    for stage in storage.names("work"):
        for shard in filter(SHARD_NAME.fullmatch, storage.names(f"work/{stage}")):
            is_planned = stage in pipeline.stages and plan and shard in plan.by_name
            if not is_planned and (frames.FOLDER_NAME.fullmatch(stage) or is_ours(storage, stage, shard)):
                storage.remove(folder_of(stage, shard))
    for path in ("work/staging", "work/mending", RECORD, COPIES):
        storage.remove(path)
    remove_other_plans(storage, withdrawn)


def _places(storage: Storage, plan: Plan | None) -> npt.NDArray[np.void] | None:
    with suppress(DamagedPart):
        return read_array(storage, plan.files["places"]) if plan else None
    return None


def _erase_planned(freshness: Freshness, places: npt.NDArray[np.void] | None, keys: set[str]) -> Plan:
    """Returns the plan without the rows, which is stored first so that no further step starts on the old one."""
    storage, plan, rows = freshness.storage, freshness.plan, set(map(hash64, keys))
    affected = set(plan.by_name)
    if places is not None:
        affected = {plan.shards[at].name for at in places["shard"][np.isin(places["id"], np.fromiter(rows, np.uint64))]}
    shards = [_without(storage, shard, keys) if shard.name in affected else shard for shard in plan.shards]
    withdrawn = replace(plan, shards=shards, source=None, withdrawn=True)
    write_document(storage, PLAN_PATH, withdrawn)

    def erase(shard: str) -> None:
        with ExitStack() as locks:
            # A step that is at work on the rows ends first, and a later one finds its inputs gone.
            for stage in freshness.pipeline.stages if shard in affected else ():
                locks.enter_context(storage.lock(lock_name(stage, shard)))
            _erase_shard(freshness, shard, rows, shard in affected)
            for file in plan.by_name[shard].files.values() if shard in affected else ():
                storage.remove(file.path)

    across(storage, erase, plan.by_name)
    return withdrawn


def _erase_shard(freshness: Freshness, shard: str, rows: set[int], is_affected: bool) -> None:
    """A fresh receipt's files have only the shard's own rows. Any other file may be from when it had others."""
    storage, pipeline = freshness.storage, freshness.pipeline
    fresh = freshness.state(shard, retries=False).fresh
    # From the last stage on: a stage's results are told apart by the rows that the stages before it hand on.
    for stage in reversed(list(pipeline)):
        folder, stays = folder_of(stage.name, shard), stage.name in fresh and not is_affected
        kept = (
            {receipt_path(stage.name, shard), *(file.path for file in fresh[stage.name].files.values())}
            if stays
            else ()
        )
        paths = [path for name in storage.names(folder) if (path := f"{folder}/{name}") not in kept]
        is_known = stage.name in freshness.plan.settings and fresh.keys() >= set(pipeline.inputs[stage.name])
        with storage.lock(lock_name(stage.name, shard)) if paths and not is_affected else nullcontext():
            if paths and not stays and is_known and isinstance(stage, CachedStage):
                with suppress(DamagedPart):
                    owners = owners_in(freshness, stage, shard, fresh, by_clip=False)
                    others = {name for name, its_rows in owners.items() if not rows.issuperset(its_rows)}
                    for path in (path for path in paths if path.endswith(".arrow")):
                        _copy_only(storage, path, f"{new_stem(folder)}.arrow", others)
            for path in paths:
                storage.remove(path)


def _copy_only(storage: Storage, path: str, target: str, names: Container[str]) -> StoredFile | None:
    with suppress(DamagedPart), Part(storage, path) as part, PartWriter(storage, target) as writer:
        for name in (name for name in part.fingerprints() if name in names):
            for slot in part.slots(name):
                writer.add(Entry(name, slot.meta, part.read(slot), slot.piece, slot.sha256))
        return writer.finish()
    return None


def _without(storage: Storage, shard: PlannedShard, keys: set[str]) -> PlannedShard:
    """The plan's copy of the rows stays, since it says whose the remaining downloads are."""
    files, stem = {}, f"{new_stem(PLAN_FOLDER)}.{shard.name}"
    with suppress(DamagedPart):
        rows = [row for row in load_rows(storage, shard.files["rows"]) if row.key not in keys]
        files["rows"] = write_rows(storage, f"{stem}.parquet", rows)
        digests = {ref.digest for row in rows for ref in row.media}
        if "media" in shard.files and (
            media := _copy_only(storage, shard.files["media"].path, f"{stem}.arrow", digests)
        ):
            files["media"] = media
    return replace(shard, digest=fingerprint(shard.digest, sorted(keys)), files=files or shard.files)
