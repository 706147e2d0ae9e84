"""After publishing: each part moves to the catalog, without the data that its shard's tar now holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from mm_assets.engine.catalog import (
    ListedShard,
    Listing,
    Owners,
    read_listing,
    samples_in,
    write_catalogued,
    write_listing,
)
from mm_assets.engine.documents import across, read_table
from mm_assets.engine.freshness import Freshness, ShardState
from mm_assets.engine.lookup import own_parts, part_path
from mm_assets.engine.parts import DamagedPart, Part
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.receipts import Receipt, lock_name, read_receipt, write_receipt
from mm_assets.engine.running import StageCall, shard_run
from mm_assets.engine.stage import CachedStage
from mm_assets.engine.versions import kept_manifests
from mm_assets.errors import DatasetError
from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.report.tables import Table
from mm_assets.shards.manifest import Manifest
from mm_assets.shards.version import INDEX
from mm_assets.shards.writing import WrittenShard
from mm_assets.storage import LockHeld, Storage, StoredFile


def shard_inputs(freshness: Freshness, state: ShardState) -> str:
    """All that decides a tar's samples, apart from rounding."""
    first, last = (state.fresh[name] for name in (freshness.pipeline.first, freshness.pipeline.last))
    return fingerprint(freshness.plan.settings, first.digest, last.files["index"].sha256)


def is_catalogued(pipeline: Pipeline, state: ShardState) -> bool:
    return not any(_is_due(pipeline, state, stage) for stage in _moving(pipeline))


def owners_in(
    freshness: Freshness, stage: CachedStage, shard: str, fresh: Mapping[str, Receipt], by_clip: bool = True
) -> Owners:
    """Whose results the stage needs or keeps for a shard. `fresh` has the receipts of the stages before it.

    Without `by_clip`, a clip's results are its row's.
    """
    owners, names_of = defaultdict(list), stage.results(freshness.plan)
    with shard_run(StageCall(freshness.pipeline, freshness.plan, stage.name), freshness, shard, fresh) as run:
        for row in (*run.rows, *run.set_aside):
            for name in names_of(row):
                owners[name].append(hash64(row.key if by_clip else row.source_key))
    return dict(owners)


def catalogue(
    freshness: Freshness, states: Mapping[str, ShardState], shards: Sequence[WrittenShard], manifest: Manifest
) -> None:
    """The caller holds the plan's lock, and `manifest` is of the version that holds `shards`."""
    storage, pipeline = freshness.storage, freshness.pipeline
    tars = {shard.name: replace(shard.tar, path=f"versions/{manifest.version}/{shard.name}") for shard in shards}

    def moved(shard: str) -> list[Receipt]:
        state, tar = states[shard], tars.get(f"{shard}.tar")
        return [
            _moved(freshness, stage, state, tar) if _is_due(pipeline, state, stage) else state.fresh[stage.name]
            for stage in _moving(pipeline)
        ]

    receipts = dict(zip(states, across(storage, moved, states), strict=True))
    listed = {
        shard: ListedShard(
            tars[f"{shard}.tar"].sha256 if f"{shard}.tar" in tars else "",
            shard_inputs(freshness, states[shard]),
            {receipt.stage: receipt.files["part"].path for receipt in receipts[shard]},
        )
        for shard in states
    }
    before = read_listing(storage, manifest.fingerprint) or Listing()
    write_listing(storage, manifest.fingerprint, replace(before, shards=listed))

    def adopt(receipt: Receipt) -> None:
        stage, shard = receipt.stage, receipt.shard
        # A forced run may be at work on the shard. Its part is then left for the next time.
        with suppress(LockHeld), storage.lock(lock_name(stage, shard), wait=False):
            if part_path(read_receipt(storage, stage, shard)) == part_path(states[shard].fresh[stage]):
                write_receipt(storage, receipt)

    across(
        storage,
        adopt,
        (new for shard in states for new in receipts[shard] if new is not states[shard].fresh[new.stage]),
    )


def _moving(pipeline: Pipeline) -> list[CachedStage]:
    return [stage for stage in pipeline if isinstance(stage, CachedStage) and stage.afterwards != "work"]


def _mark(pipeline: Pipeline, state: ShardState, stage: CachedStage) -> str:
    return fingerprint(state.fresh[stage.name].fingerprint, state.fresh[pipeline.last].digest)


def _is_due(pipeline: Pipeline, state: ShardState, stage: CachedStage) -> bool:
    return state.fresh[stage.name].catalogued != _mark(pipeline, state, stage)


def _moved(freshness: Freshness, stage: CachedStage, state: ShardState, tar: StoredFile | None) -> Receipt:
    storage, receipt, packed = freshness.storage, state.fresh[stage.name], state.fresh[freshness.pipeline.last]
    owners, old = owners_in(freshness, stage, receipt.shard, state.fresh), receipt.files["part"]
    with Part(storage, old.path) as part:
        tar = tar if stage.is_packed and part.has_data else None
        index = read_table(storage, packed.files["index"], ["key", "clip", "offset", "size"]) if tar else None
        samples = None if index is None else samples_in(index, freshness.pipeline.cutter is not None)
        everything = {name: owners.get(name, []) for name in part.fingerprints()}
        new = write_catalogued(
            storage, part, everything, tar.sha256 if tar else "", samples, stage.afterwards == "let go"
        )
    files = {role: file for role, file in receipt.files.items() if role != "tar"} | {"part": new}
    return replace(
        receipt,
        files=files | ({"tar": tar} if tar else {}),
        catalogued=_mark(freshness.pipeline, state, stage),
        published_bytes=max(receipt.published_bytes + old.size - new.size, 0),
    )


def keep_originals(storage: Storage, stage: str, now: Manifest) -> None:
    """The downloads of the rows that `now` lacks stay while the version before it does: a link may die."""
    live, replaced = {shard.name.removesuffix(".tar") for shard in now.shards}, list[str]()
    for shard in storage.names(f"work/{stage}"):
        receipt = read_receipt(storage, stage, shard)
        paths = own_parts(storage, stage, shard, receipt)
        replaced += [path for path in paths if shard not in live or path != part_path(receipt)]
    # Opening a part costs less than comparing two indexes, and with local media none has data.
    replaced = [path for path in replaced if path.startswith("work/") and _has_data(storage, path)]
    earlier = (manifest for number, manifest in kept_manifests(storage) if number < now.version)
    with suppress(DatasetError):
        if replaced and (before := next(earlier, None)):
            batches = Table(storage, f"versions/{now.version}/{INDEX}").batches(["media_digest"])
            staying = {hash(digest) for batch in batches for digest in batch["media_digest"].to_pylist()}
            salvage(storage, replaced, before, lambda key, digest: hash(digest) not in staying)


def salvage(storage: Storage, parts: Sequence[str], version: Manifest, is_wanted: Callable[[str, str], bool]) -> None:
    """Add to a version's listing the downloads in `parts` of those of its rows whose key and digest are wanted."""
    wanted = defaultdict(list)
    for batch in Table(storage, f"versions/{version.version}/{INDEX}").batches(["key", "media_digest"]):
        for key, digest in zip(batch["key"].to_pylist(), batch["media_digest"].to_pylist(), strict=True):
            if is_wanted(key, digest):
                wanted[digest].append(hash64(key))
    if kept := list(
        filter(None, across(storage, lambda path: _salvaged(storage, path, wanted), parts if wanted else ()))
    ):
        listing = read_listing(storage, version.fingerprint) or Listing()
        write_listing(storage, version.fingerprint, replace(listing, originals=[*listing.originals, *kept]))


def _has_data(storage: Storage, path: str) -> bool:
    with suppress(DamagedPart), Part(storage, path) as part:
        return part.has_data
    return False


def _salvaged(storage: Storage, path: str, gone: Mapping[str, list[int]]) -> str | None:
    with suppress(DamagedPart), Part(storage, path) as part:
        slots = ((name, slot) for name in part.fingerprints() for slot in part.slots(name))
        if owners := {name: gone[slot.sha256] for name, slot in slots if slot.has_data and slot.sha256 in gone}:
            return write_catalogued(storage, part, owners).path
    return None
