"""All that goes into a version, and the version that holds it: the latest, mended if need be, or a new one."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa

from mm_assets.engine.documents import read_checked
from mm_assets.engine.freshness import Freshness, ShardState
from mm_assets.engine.parts import DamagedPart
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.stage import Contribution
from mm_assets.engine.versions import KeptFiles, is_meant, version_manifest, version_numbers
from mm_assets.fingerprints import fingerprint
from mm_assets.publishing.accounting import each_reject, gather_rejects, require_fit
from mm_assets.publishing.mending import sharing_tars
from mm_assets.publishing.record import Record, read_record
from mm_assets.publishing.rollback import inputs_of
from mm_assets.publishing.warnings import plan_warnings, returned_warnings, shard_warnings, split_warnings
from mm_assets.recipe.hooks import is_hook
from mm_assets.report.illustrations import pictures_for
from mm_assets.report.page import REPORT, write_report
from mm_assets.shards.manifest import MANIFEST, Manifest
from mm_assets.shards.provenance import Provenance, library_versions, now, read_provenance, write_provenance
from mm_assets.shards.version import write_version
from mm_assets.shards.writing import WrittenShard
from mm_assets.storage import Storage, sha256_of
from mm_assets.urls import is_url

MENDING = "work/mending"


@dataclass(frozen=True)
class Content:
    pipeline: Pipeline
    storage: Storage
    plan: Plan
    states: Mapping[str, ShardState]
    shards: list[WrittenShard]
    rejects: pa.Table
    rejected_clips: pa.Table | None
    added: list[Contribution]
    run_id: str | None

    @functools.cached_property
    def fingerprint(self) -> str:
        plan, listed = self.plan, hashlib.sha256()
        for reject in each_reject(self.rejects):
            listed.update(fingerprint(reject.key, reject.row, reject.reason, reject.detail).encode())
        for batch in () if self.rejected_clips is None else self.rejected_clips.to_batches(10_000):
            listed.update(fingerprint(batch.to_pylist()).encode())
        models = {role: model.fingerprint for added in self.added for role, model in added.models.items()}
        unpacked = [added.unpacked for added in self.added if added.unpacked]
        unpacked += [] if self.rejected_clips is None else ["clips"]
        tars = [(shard.name, shard.tar.sha256, shard.index.sha256) for shard in self.shards]
        return fingerprint(plan.name, plan.task, plan.rows, models, tars, listed.hexdigest(), *unpacked)

    @functools.cached_property
    def warnings(self) -> list[str]:
        """Those that each build works out anew."""
        return [
            *plan_warnings(self.pipeline, self.plan),
            *shard_warnings(self.pipeline, self.states),
            *returned_warnings(self.storage, self.shards),
        ]

    def write(self, folder: str, version: int, lasting: Sequence[str], old: Manifest | None = None) -> Manifest:
        """`lasting` are warnings that stay with the version. `old` is its manifest, if it is written a second time."""
        storage, recipe, states = self.storage, self.pipeline.recipe, self.states

        def describe(manifest: Manifest) -> None:
            warnings = list(dict.fromkeys((*lasting, *split_warnings(storage, folder, manifest))))
            write_provenance(storage, folder, self._provenance(warnings))
            packed = _receipts(states, self.pipeline.last)
            sections = [stage.report(storage, _receipts(states, stage.name), packed) for stage in self.pipeline]
            previous = max((number for number in version_numbers(storage) if number < version), default=None)
            pictures = pictures_for(sections, Freshness(storage, self.pipeline, self.plan), states)
            write_report(storage, folder, manifest, sections, previous, [*warnings, *self.warnings], pictures)

        return write_version(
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
            rejected_clips=self.rejected_clips,
            before_manifest=describe,
        )

    def _provenance(self, warnings: list[str]) -> Provenance:
        plan, source = self.plan, dict(self.plan.reading.digests)
        hooks = {"source.transform": source.pop("transform")} if "transform" in source else {}
        identities = {role: plan.identity(role) for role in plan.models}
        hooks |= {
            role: model.memo.get("code", model.fingerprint)
            for role, model in identities.items()
            if is_hook(model.model)
        }
        source["media"] = fingerprint([receipt.digest for receipt in _receipts(self.states, self.pipeline.first)])
        return Provenance(now(), self.run_id, library_versions(), source, hooks, inputs_of(plan), warnings)


def built_content(
    pipeline: Pipeline, storage: Storage, plan: Plan, states: Mapping[str, ShardState], run_id: str | None
) -> Content:
    """Of shards that all match the plan. Raises `Unfit` if they may not be published."""
    (rejects, clips), packed = gather_rejects(pipeline, storage, plan, states), _receipts(states, pipeline.last)
    require_fit(pipeline.recipe, plan, sum(receipt.rows for receipt in packed), rejects)
    added = [stage.conclude(storage, plan, _receipts(states, stage.name)) for stage in pipeline]
    shards = sharing_tars(storage, written_shards(pipeline, states))
    # Hashing lets other threads run.
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(functools.partial(_check, storage), shards))
    return Content(pipeline, storage, plan, states, shards, rejects, clips, added, run_id)


def _receipts(states: Mapping[str, ShardState], stage: str) -> list[Receipt]:
    return [state.fresh[stage] for state in states.values()]


def written_shards(pipeline: Pipeline, states: Mapping[str, ShardState]) -> list[WrittenShard]:
    return [_written_shard(receipt) for receipt in _receipts(states, pipeline.last) if receipt.rows]


def _written_shard(receipt: Receipt) -> WrittenShard:
    name, split, files = f"{receipt.shard}.tar", receipt.shard.partition("-")[0], receipt.files
    return WrittenShard(name, split, receipt.facts["samples"], receipt.rows, files["tar"], files["idx"], files["index"])


def _check(storage: Storage, shard: WrittenShard) -> None:
    """A new tar is about to be the only copy of its tensors. Object storage checks its files by itself."""
    read_checked(storage, shard.idx)
    read_checked(storage, shard.index)
    is_new = not shard.tar.path.startswith("versions/") and not is_url(storage.root)
    if is_new and sha256_of(storage, shard.tar.path) != shard.tar.sha256:
        raise DamagedPart(storage, shard.tar.path)


def with_content(content: Content, lasting: Sequence[str]) -> Manifest:
    """A whole version that holds `content`. A new one keeps the `lasting` warnings."""
    storage, record, current = content.storage, read_record(content.storage), content.storage.current()
    last = next((n for n in version_numbers(storage)[::-1] if version_manifest(storage, n) or is_meant(storage, n)), 0)
    manifest = version_manifest(storage, last)
    record = record if record and record.version == last else None
    held = manifest.fingerprint if manifest else record.content if record else None
    if manifest and {shard.sha256 for shard in manifest.shards} != {shard.tar.sha256 for shard in content.shards}:
        held = None
    # The same content is there already if nothing changed, or if a build died just before it switched `current`.
    if held == content.fingerprint and (whole := _mended(content, last, manifest, record)):
        return whole
    version = max(last, current or 0) + 1
    with storage.staging(f"versions/{version}") as folder:
        return content.write(folder, version, lasting)


def _mended(content: Content, version: int, old: Manifest | None, record: Record | None) -> Manifest | None:
    """Put back a version's lost files, so that its readers can go on. None if they would not be the same files."""
    storage, folder, is_whole = content.storage, f"versions/{version}", KeptFiles(content.storage).is_whole
    report, recorded = storage.stat(f"{folder}/{REPORT}"), record and record.files.get(f"{folder}/{REPORT}")
    has_report = report is not None and (not recorded or recorded.size == report.size)
    damaged = [name for name, digest in old.files.items() if not is_whole(f"{folder}/{name}", digest)] if old else []
    if old and has_report and not damaged:
        return old
    storage.remove(MENDING)
    try:
        provenance = read_provenance(storage, folder)
        new = content.write(MENDING, version, provenance.warnings if provenance else [], old)
        if old is None:
            rewritten = [shard.name for shard in content.shards if not shard.tar.path.startswith(f"{folder}/")]
            lost = (name for name, digest in new.files.items() if not is_whole(f"{folder}/{name}", digest))
            damaged = [*rewritten, *lost, MANIFEST]
        elif any(new.files.get(name) != old.files[name] for name in damaged):
            return None
        for name in damaged if has_report else [REPORT, *damaged]:
            storage.link(f"{MENDING}/{name}", f"{folder}/{name}")
    finally:
        storage.remove(MENDING)
    return old or new
