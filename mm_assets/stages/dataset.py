"""`dataset`: checks that every shard matches the plan, then publishes a version."""

from __future__ import annotations

import functools
import hashlib
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.report.page import REPORT
from mm_assets.shards.manifest import MANIFEST, Manifest
from mm_assets.shards.tensors import dump_tensors
from mm_assets.shards.version import EMPTY_PROMPT, write_version
from mm_assets.shards.writing import WrittenShard
from mm_assets.stages.accounting import Unfit, each_reject, gather_rejects, require_fit
from mm_assets.stages.cleaning import remove_unused_parts
from mm_assets.stages.documents import across, read_document, write_document
from mm_assets.stages.ledger import Ledger, ShardState, pending_in, version_manifest, version_numbers
from mm_assets.stages.packed_shards import written_shard
from mm_assets.stages.parts import Part, fault_in
from mm_assets.stages.plans import PLAN_LOCK, Plan, require_plan
from mm_assets.stages.reporting import add_report
from mm_assets.stages.running import output_of, planned_alike
from mm_assets.stages.stage import PACKED, RAW
from mm_assets.stages.tasks import TASKS
from mm_assets.stages.text_embeddings import TEXT_EMBEDDINGS, read_text, text_fingerprints
from mm_assets.stages.versions import HISTORY, expired_versions, mend_versions, remove_old_versions
from mm_assets.storage import Stat, Storage, sha256_of

__all__ = ["Incomplete", "Published", "Unfit", "beyond_max_rejected", "is_published", "publish"]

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
    is_new: bool
    seconds: float


@dataclass(frozen=True)
class _DatasetReceipt:
    fingerprint: str
    version: int
    content: str
    """The version's own fingerprint, which outlives its manifest here."""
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
    return (counts.total() - counts["filtered"]) / max(plan.rows - counts["filtered"], 1) > recipe.max_rejected


def publish(recipe: Recipe, storage: Storage) -> Published:
    """Make the built shards the current version. Raises `Incomplete` or `Unfit`, and then changes nothing."""
    start = time.perf_counter()
    with storage.lock(PLAN_LOCK):
        plan = require_plan(storage)
        if not all(planned_alike(recipe, plan, stage) for stage in TASKS[recipe.task].values()):
            raise Incomplete(["plan"])
        states = Ledger(storage, plan).states()
        if behind := list(pending_in(states)):
            raise Incomplete(behind)
        rejects = gather_rejects(storage, plan, states)
        require_fit(recipe, plan, states, rejects)
        shards = [written_shard(state.fresh[PACKED]) for state in states.values() if state.fresh[PACKED].rows]
        content = _Content(recipe, storage, plan, states, shards, rejects)

        before = storage.current()
        mend_versions(storage, shards)
        manifest = _with_content(content, before)
        if before != manifest.version:
            storage.set_current(manifest.version)

        folder = f"versions/{manifest.version}"
        remove_unused_parts(storage, plan, manifest)
        remove_old_versions(storage, recipe.retention)
        paths = [HISTORY, *(f"{folder}/{name}" for name in (*manifest.files, MANIFEST, REPORT))]
        files = dict(zip(paths, across(storage, storage.stat, paths), strict=True))
        inputs = _inputs(recipe, plan, states)
        write_document(storage, _RECEIPT, _DatasetReceipt(inputs, manifest.version, manifest.fingerprint, files))
    return Published(manifest, storage.url(folder), before != manifest.version, time.perf_counter() - start)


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

    recipe: Recipe
    storage: Storage
    plan: Plan
    states: States
    shards: list[WrittenShard]
    rejects: pa.Table

    @functools.cached_property
    def fingerprint(self) -> str:
        plan, listed = self.plan, hashlib.sha256()
        for reject in each_reject(self.rejects):
            listed.update(fingerprint(reject.key, reject.row, reject.reason, reject.detail).encode())
        models = {role: plan.identity(role).fingerprint for role in plan.models}
        tars = [(shard.name, shard.tar.sha256, shard.index.sha256) for shard in self.shards]
        return fingerprint(plan.name, plan.task, plan.rows, models, tars, listed.hexdigest())

    def write(self, folder: str, version: int) -> Manifest:
        plan = self.plan
        empty = _empty_prompt(self.storage, plan, self.states)
        manifest = write_version(
            self.storage,
            folder,
            version=version,
            fingerprint=self.fingerprint,
            recipe=self.recipe,
            models={str(role): plan.identity(role).public() for role in plan.models},
            shards=self.shards,
            rejects=each_reject(self.rejects),
            rows=plan.rows,
            layout=self.recipe.layout if plan.models else "plain",
            tensors={"text": "float16", "latent": "bfloat16"} if plan.models else {},
            files={} if empty is None else {EMPTY_PROMPT: dump_tensors({"text": empty.astype(np.float16)})},
        )
        add_report(self.recipe, self.storage, folder, manifest, self.states)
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
        new = content.write(_MENDING, version)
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


def _empty_prompt(storage: Storage, plan: Plan, states: States) -> npt.NDArray[np.float16] | None:
    if "text" not in plan.models:
        return None
    name = text_fingerprints(plan)("")
    with Part(storage, next(iter(states.values())).fresh[TEXT_EMBEDDINGS.name].files["part"].path) as part:
        return None if fault_in(part.require(name)) else read_text(part, name, "").states
