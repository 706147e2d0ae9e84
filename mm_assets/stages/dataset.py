"""`dataset`: checks that every shard matches the plan, then publishes a version."""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint, hash64
from mm_assets.recipe import Recipe
from mm_assets.shards.manifest import Manifest
from mm_assets.shards.version import Reject, write_version
from mm_assets.shards.writing import WrittenShard
from mm_assets.stages.cleaning import remove_unused_parts
from mm_assets.stages.documents import across, read_document, write_document
from mm_assets.stages.ledger import Ledger, ShardState, pending_in, version_manifest
from mm_assets.stages.packed_shards import written_shard
from mm_assets.stages.parts import Part, fault_in
from mm_assets.stages.plan import REJECTS
from mm_assets.stages.plans import PLAN_LOCK, Plan, read_array, require_plan
from mm_assets.stages.receipts import read_rejects
from mm_assets.stages.reporting import add_report
from mm_assets.stages.running import output_of
from mm_assets.stages.stage import PACKED, RAW
from mm_assets.stages.text_embeddings import TEXT_EMBEDDINGS, read_text, text_fingerprints
from mm_assets.stages.versions import expired_versions, mend_versions, remove_old_versions, version_numbers
from mm_assets.storage import Stat, Storage, sha256_of

_RECEIPT = "work/dataset/receipt.json"

States = Mapping[str, ShardState]


class Incomplete(BuildError):
    """Some shards do not match the plan yet."""

    def __init__(self, shards: list[str]) -> None:
        more = f" and {len(shards) - 5:,} more" if len(shards) > 5 else ""
        super().__init__(f"Not published yet: {', '.join(shards[:5])}{more} must be built first.")


class Unfit(BuildError):
    """Every shard is built, but the result may not be published."""


@dataclass(frozen=True)
class Published:
    manifest: Manifest
    path: str
    is_new: bool
    seconds: float


@dataclass(frozen=True)
class _DatasetReceipt:
    fingerprint: str
    version: int
    files: dict[str, Stat | None]


def is_published(recipe: Recipe, storage: Storage, plan: Plan, states: States) -> bool:
    """Whether `publish` would have nothing to do."""
    receipt = read_document(storage, _RECEIPT, _DatasetReceipt)
    if receipt is None or pending_in(states) or storage.current() != receipt.version:
        return False
    packed = [state.fresh[PACKED] for state in states.values()]
    return (
        receipt.fingerprint == _inputs(recipe, plan, states)
        and all(shard.files["tar"].path.startswith("versions/") for shard in packed if shard.rows)
        and all(storage.stat(path) == stat for path, stat in receipt.files.items())
        and not expired_versions(storage, recipe.retention)
    )


def beyond_max_rejected(recipe: Recipe, plan: Plan, stage: str) -> bool:
    """Whether the rows that have been set aside up to `stage` are already too many to publish."""
    storage = output_of(recipe)
    ledger, counts = Ledger(storage, plan), Counter(plan.rejected)
    for state in across(storage, lambda shard: ledger.state(shard, until=stage), plan.by_name):
        for name in {RAW, stage}.intersection(state.fresh):
            counts.update(state.fresh[name].rejected)
    return counts.total() - counts["filtered"] > recipe.max_rejected * (plan.rows - counts["filtered"])


def publish(recipe: Recipe, storage: Storage) -> Published:
    """Make the built shards the current version. Raises `Incomplete` or `Unfit`, and then changes nothing."""
    start = time.perf_counter()
    with storage.lock(PLAN_LOCK):
        plan = require_plan(storage)
        states = Ledger(storage, plan).states()
        if behind := list(pending_in(states)):
            raise Incomplete(behind)
        rejects = _rejects(storage, plan, states)
        _require_fit(recipe, plan, states, rejects)
        shards = [written_shard(state.fresh[PACKED]) for state in states.values() if state.fresh[PACKED].rows]
        content = _content(plan, shards, rejects)

        before = storage.current()
        latest = next(filter(None, (version_manifest(storage, n) for n in version_numbers(storage)[::-1])), None)
        mend_versions(storage, shards)
        # The same content is there already if nothing changed, or if a build died just before it switched `current`.
        if latest and latest.fingerprint == content and _is_whole(storage, latest):
            manifest = latest
        else:
            version = max(latest.version if latest else 0, before or 0) + 1
            manifest = _write(recipe, storage, plan, states, version, content, shards, rejects)
        if before != manifest.version:
            storage.set_current(manifest.version)

        folder = f"versions/{manifest.version}"
        remove_unused_parts(storage, plan, manifest)
        remove_old_versions(storage, recipe.retention)
        files = {
            path: storage.stat(path) for path in (f"{folder}/{name}" for name in [*manifest.files, "manifest.json"])
        }
        write_document(storage, _RECEIPT, _DatasetReceipt(_inputs(recipe, plan, states), manifest.version, files))
    return Published(manifest, storage.url(folder), before != manifest.version, time.perf_counter() - start)


def _inputs(recipe: Recipe, plan: Plan, states: States) -> str:
    receipts = [
        (receipt.digest, receipt.files["rejects"].sha256 if receipt.rejected else None)
        for state in states.values()
        for receipt in state.fresh.values()
    ]
    return fingerprint(plan.name, plan.listing, plan.settings, recipe.max_rejected, receipts)


def _rejects(storage: Storage, plan: Plan, states: States) -> pa.Table:
    """Every row that is not packed, once, under the first reason that it met, in the source's order."""
    batches = [pa.RecordBatch.from_pylist([], REJECTS)]
    with storage.open(plan.files["rejects"].path) as stream:
        batches += pq.ParquetFile(stream).iter_batches()
    places = read_array(storage, plan.files["places"])
    ids = places["id"].copy()
    for state in states.values():
        found: dict[str, dict[str, str]] = {}
        for receipt in state.fresh.values():
            for reject in read_rejects(storage, receipt):
                found.setdefault(reject["key"], reject)
        numbers = places["row"][np.searchsorted(ids, np.array([hash64(key) for key in found], np.uint64))]
        records = [{**reject, "row": number} for reject, number in zip(found.values(), numbers.tolist(), strict=True)]
        batches.append(pa.RecordBatch.from_pylist(records, REJECTS))
    return pa.Table.from_batches(batches).sort_by("row")


def _each(rejects: pa.Table) -> Iterator[Reject]:
    return (Reject(**record) for batch in rejects.to_batches(10_000) for record in batch.to_pylist())


def _require_fit(recipe: Recipe, plan: Plan, states: States, rejects: pa.Table) -> None:
    packed = [state.fresh[PACKED] for state in states.values()]
    kept = sum(shard.rows for shard in packed)
    if kept + len(rejects) != plan.rows:
        raise Unfit(f"{kept:,} rows are packed and {len(rejects):,} set aside, but the source has {plan.rows:,}.")
    for shard in packed:
        if shard.facts["read_back"] != shard.facts["samples"]:
            raise Unfit(f"{shard.shard} does not read back whole. Materialize its packed_shards with `force: true`.")

    counts: Counter[str] = Counter()
    examples: dict[str, Reject] = {}
    for reject in _each(rejects):
        counts[reject.reason] += 1
        examples.setdefault(reject.reason, reject)
    faulty = len(rejects) - counts["filtered"]
    if kept and faulty <= recipe.max_rejected * (kept + faulty):
        return
    if kept:
        verdict = (
            f"{faulty:,} of {kept + faulty:,} rows ({faulty / (kept + faulty):.0%}) are faulty, above max_rejected "
            f"({recipe.max_rejected:g}). Mend them or raise max_rejected; what was encoded is kept."
        )
    else:
        verdict = f"all {plan.rows:,} rows were set aside, so there is no sample to publish, whatever max_rejected is."
    lines = [
        f"\n  {count:,} {reason}, such as {examples[reason].key[:200]}: {examples[reason].detail}"
        for reason, count in counts.most_common()
    ]
    raise Unfit(f"Nothing was published: {verdict}{''.join(lines)}")


def _content(plan: Plan, shards: list[WrittenShard], rejects: pa.Table) -> str:
    listed = hashlib.sha256()
    for reject in _each(rejects):
        listed.update(fingerprint(reject.key, reject.row, reject.reason, reject.detail).encode())
    models = {role: plan.identity(role).fingerprint for role in plan.models}
    tars = [(shard.name, shard.tar.sha256, shard.index.sha256) for shard in shards]
    return fingerprint(plan.name, plan.task, plan.rows, models, tars, listed.hexdigest())


def _is_whole(storage: Storage, manifest: Manifest) -> bool:
    paths = {f"versions/{manifest.version}/{name}": digest for name, digest in manifest.files.items()}
    return all(storage.stat(path) and sha256_of(storage, path) == digest for path, digest in paths.items())


def _write(
    recipe: Recipe,
    storage: Storage,
    plan: Plan,
    states: States,
    version: int,
    content: str,
    shards: list[WrittenShard],
    rejects: pa.Table,
) -> Manifest:
    models = {str(role): plan.identity(role).public() for role in plan.models}
    with storage.staging(f"versions/{version}") as folder:
        manifest = write_version(
            storage,
            folder,
            version=version,
            fingerprint=content,
            recipe=recipe,
            models=models,
            shards=shards,
            rejects=_each(rejects),
            rows=plan.rows,
            empty_prompt=_empty_prompt(storage, plan, states),
        )
        add_report(recipe, storage, folder, manifest, states)
    return manifest


def _empty_prompt(storage: Storage, plan: Plan, states: States) -> npt.NDArray[np.float16] | None:
    if "text" not in plan.models:
        return None
    name = text_fingerprints(plan)("")
    with Part(storage, next(iter(states.values())).fresh[TEXT_EMBEDDINGS.name].files["part"].path) as part:
        return None if fault_in(part.require(name)) else read_text(part, name, "").states
