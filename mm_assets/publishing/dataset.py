"""`dataset`: checks that every shard matches the plan, then publishes a version."""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from mm_assets.engine.cleaning import remove_unused_parts
from mm_assets.engine.documents import across, read_document, write_document
from mm_assets.engine.freshness import Freshness, ShardState, pending_in, version_manifest, version_numbers
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import PLAN_LOCK, Plan, require_plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import planned_alike
from mm_assets.engine.stage import Contribution
from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.publishing.accounting import each_reject, gather_rejects, require_fit
from mm_assets.publishing.versions import HISTORY, expired_versions, mend_versions, remove_old_versions
from mm_assets.recipe import Recipe
from mm_assets.report.page import REPORT, write_report
from mm_assets.shards.manifest import MANIFEST, Manifest
from mm_assets.shards.version import write_version
from mm_assets.shards.writing import WrittenShard
from mm_assets.storage import Stat, Storage, sha256_of

_RECEIPT = "work/dataset/receipt.json"
_MENDING = "work/mending"

States = Mapping[str, ShardState]


class Incomplete(BuildError):
    """Some shards do not match the plan yet."""

    def __init__(self, shards: list[str]) -> None:
        more = f" and {len(shards) - 5:,} more" if len(shards) > 5 else ""
        super().__init__(f"Not published yet: {', '.join(shards[:5])}{more} must be built first.")


@dataclass(frozen=True)
class Published:
    manifest: Manifest
    path: str
    seconds: float


@dataclass(frozen=True)
class _DatasetReceipt:
    fingerprint: str
    version: int
    content: str
    """The version's own fingerprint, which outlives its manifest here."""
    files: dict[str, Stat | None]


def is_published(pipeline: Pipeline, storage: Storage, plan: Plan, states: States) -> bool:
    """Whether `publish` would have nothing to do."""
    receipt = read_document(storage, _RECEIPT, _DatasetReceipt)
    if receipt is None or pending_in(states) or storage.current() != receipt.version:
        return False
    recipe, packed = pipeline.recipe, _receipts(states, pipeline.last)
    return (
        receipt.fingerprint == _inputs(recipe, plan, states)
        and all(shard.files["tar"].path.startswith("versions/") for shard in packed if shard.rows)
        and all(storage.stat(path) == stat for path, stat in receipt.files.items())
        and not expired_versions(storage, recipe.retention)
    )


def publish(pipeline: Pipeline, storage: Storage) -> Published:
    """Make the built shards the current version. Raises `Incomplete` or `Unfit`, and then changes nothing."""
    start, recipe = time.perf_counter(), pipeline.recipe
    with storage.lock(PLAN_LOCK):
        plan = require_plan(storage)
        if not planned_alike(pipeline, plan, pipeline.last):
            raise Incomplete(["plan"])
        states = Freshness(storage, pipeline, plan).states()
        if behind := list(pending_in(states)):
            raise Incomplete(behind)
        rejects, packed = gather_rejects(storage, plan, states), _receipts(states, pipeline.last)
        require_fit(recipe, plan, sum(receipt.rows for receipt in packed), rejects)
        added = [stage.conclude(storage, plan, _receipts(states, stage.name)) for stage in pipeline]
        shards = [_written_shard(receipt) for receipt in packed if receipt.rows]
        content = _Content(pipeline, storage, plan, states, shards, rejects, added)

        before = storage.current()
        mend_versions(storage, shards)
        manifest = _with_content(content, before)
        if before != manifest.version:
            storage.set_current(manifest.version)

        folder = f"versions/{manifest.version}"
        remove_unused_parts(storage, plan, {shard.sha256 for shard in manifest.shards})
        remove_old_versions(storage, recipe.retention)
        paths = [HISTORY, *(f"{folder}/{name}" for name in (*manifest.files, MANIFEST, REPORT))]
        files = dict(zip(paths, across(storage, storage.stat, paths), strict=True))
        inputs = _inputs(recipe, plan, states)
        write_document(storage, _RECEIPT, _DatasetReceipt(inputs, manifest.version, manifest.fingerprint, files))
    return Published(manifest, storage.url(folder), time.perf_counter() - start)


def _receipts(states: States, stage: str) -> list[Receipt]:
    return [state.fresh[stage] for state in states.values()]


def _written_shard(receipt: Receipt) -> WrittenShard:
    name, split, files = f"{receipt.shard}.tar", receipt.shard.partition("-")[0], receipt.files
    return WrittenShard(name, split, receipt.facts["samples"], receipt.rows, files["tar"], files["idx"], files["index"])


def _inputs(recipe: Recipe, plan: Plan, states: States) -> str:
    receipts = [
        (receipt.digest, receipt.files["rejects"].sha256 if receipt.rejected else None)
        for state in states.values()
        for receipt in state.fresh.values()
    ]
    # Where the plan's files have been made anew, the old ones have to be removed.
    paths = [file.path for files in (plan.files, *(shard.files for shard in plan.shards)) for file in files.values()]
    return fingerprint(plan.name, plan.listing, plan.settings, recipe.max_rejected, receipts, paths)


@dataclass(frozen=True)
class _Content:
    """All that goes into a version."""

    pipeline: Pipeline
    storage: Storage
    plan: Plan
    states: States
    shards: list[WrittenShard]
    rejects: pa.Table
    added: list[Contribution]

    @functools.cached_property
    def fingerprint(self) -> str:
        plan, listed = self.plan, hashlib.sha256()
        for reject in each_reject(self.rejects):
            listed.update(fingerprint(reject.key, reject.row, reject.reason, reject.detail).encode())
        models = {role: model.fingerprint for added in self.added for role, model in added.models.items()}
        unpacked = [added.unpacked for added in self.added if added.unpacked]
        tars = [(shard.name, shard.tar.sha256, shard.index.sha256) for shard in self.shards]
        return fingerprint(plan.name, plan.task, plan.rows, models, tars, listed.hexdigest(), *unpacked)

    def write(self, folder: str, version: int, old: Manifest | None = None) -> Manifest:
        """`old` is the manifest of the version whose lost files are to be written again as they were."""
        storage, recipe, states = self.storage, self.pipeline.recipe, self.states
        manifest = write_version(
            storage,
            folder,
            version=version,
            fingerprint=self.fingerprint,
            recipe=old.recipe if old else recipe.public(),
            layout=recipe.stored_layout,
            models={role: model.public() for added in self.added for role, model in added.models.items()},
            shards=self.shards,
            rejects=each_reject(self.rejects),
            rows=self.plan.rows,
            tensors={name: dtype for added in self.added for name, dtype in added.tensors.items()},
            files={name: content for added in self.added for name, content in added.files().items()},
        )
        packed = _receipts(states, self.pipeline.last)
        sections = [stage.report(storage, _receipts(states, stage.name), packed) for stage in self.pipeline]
        previous = max((number for number in version_numbers(storage) if number < version), default=None)
        write_report(storage, folder, manifest, sections, previous)
        return manifest


def _with_content(content: _Content, current: int | None) -> Manifest:
    """A whole version that holds `content`: the latest, mended if need be, or else a new one."""
    storage, receipt = content.storage, read_document(content.storage, _RECEIPT, _DatasetReceipt)
    last = next((n for n in version_numbers(storage)[::-1] if n == current or version_manifest(storage, n)), 0)
    manifest = version_manifest(storage, last)
    receipt = receipt if receipt and receipt.version == last else None
    held = manifest.fingerprint if manifest else receipt.content if receipt else None
    # The same content is there already if nothing changed, or if a build died just before it switched `current`.
    if held == content.fingerprint and (whole := _mended(content, last, manifest, receipt)):
        return whole
    version = max(last, current or 0) + 1
    with storage.staging(f"versions/{version}") as folder:
        return content.write(folder, version)


def _mended(content: _Content, version: int, old: Manifest | None, receipt: _DatasetReceipt | None) -> Manifest | None:
    """Put back a version's lost files, so that its readers can go on. None if they would not be the same files."""
    storage, folder = content.storage, f"versions/{version}"

    def is_whole(name: str, digest: str) -> bool:
        return storage.stat(f"{folder}/{name}") is not None and sha256_of(storage, f"{folder}/{name}") == digest

    report, recorded = storage.stat(f"{folder}/{REPORT}"), receipt and receipt.files.get(f"{folder}/{REPORT}")
    has_report = report is not None and (not recorded or recorded.size == report.size)
    damaged = [name for name, digest in old.files.items() if not is_whole(name, digest)] if old else []
    if old and has_report and not damaged:
        return old
    storage.remove(_MENDING)
    try:
        new = content.write(_MENDING, version, old)
        if old is None:
            rewritten = [shard.name for shard in content.shards if not shard.tar.path.startswith(f"{folder}/")]
            damaged = [*rewritten, *(name for name in new.files if not is_whole(name, new.files[name])), MANIFEST]
        elif any(new.files.get(name) != old.files[name] for name in damaged):
            return None
        for name in damaged if has_report or not storage.stat(f"{_MENDING}/{REPORT}") else [REPORT, *damaged]:
            storage.link(f"{_MENDING}/{name}", f"{folder}/{name}")
    finally:
        storage.remove(_MENDING)
    return old or new
