"""`dataset`: checks that every shard matches the plan, then publishes a version."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from mm_assets.engine.catalog import listing_path, remove_unlisted
from mm_assets.engine.cleaning import discarding_damage, remove_unused_parts
from mm_assets.engine.documents import across
from mm_assets.engine.freshness import Freshness, ShardState, pending_in
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import PLAN_LOCK, Plan, require_plan
from mm_assets.engine.receipt_copies import all_receipts, stage_folders
from mm_assets.engine.running import planned_alike
from mm_assets.engine.versions import ROLLBACK, version_manifest
from mm_assets.errors import BuildError, Unfit
from mm_assets.fingerprints import fingerprint
from mm_assets.publishing.cataloguing import catalogue, is_catalogued, keep_originals, shard_inputs
from mm_assets.publishing.content import Content, built_content, with_content, written_shards
from mm_assets.publishing.forgotten import read_forgotten
from mm_assets.publishing.mending import mend_versions, unmended_warnings
from mm_assets.publishing.record import Record, changed_versions, read_record, version_folders, write_record
from mm_assets.publishing.rollback import standing_rollback, write_rollback
from mm_assets.publishing.versions import HISTORY, expired_versions, remove_old_versions, write_pin
from mm_assets.publishing.warnings import (
    clips_removed,
    is_takeover,
    plan_warnings,
    removal_refusal,
    removal_warning,
    rollback_warning,
    rows_removed,
    split_warnings,
    takeover_warning,
)
from mm_assets.report.page import REPORT
from mm_assets.shards.manifest import MANIFEST, Manifest
from mm_assets.shards.provenance import read_provenance
from mm_assets.storage import Stat, Storage
from mm_assets.storage.listed import listed
from mm_assets.words import some

States = Mapping[str, ShardState]


class Incomplete(BuildError):
    """Some shards do not match the plan yet."""

    def __init__(self, shards: list[str]) -> None:
        super().__init__(f"Not published yet: {some(shards)} must be built first.")


@dataclass(frozen=True)
class Published:
    manifest: Manifest
    """Of the current version."""
    path: str
    plan: Plan
    states: States
    warnings: list[str]


def is_published(pipeline: Pipeline, storage: Storage, plan: Plan, states: States) -> bool:
    """Whether `publish` would have nothing to do."""
    record = read_record(storage)
    if record is None or pending_in(states) or storage.current() != record.current:
        return False
    recipe, packed = pipeline.recipe, (state.fresh[pipeline.last] for state in states.values())
    return (
        record.fingerprint == _inputs(pipeline, plan, states)
        and all(shard.files["tar"].path.startswith(f"versions/{record.version}/") for shard in packed if shard.rows)
        and all(is_catalogued(pipeline, state) for state in states.values())
        and _stats(storage, record.version, record.files) == record.files
        and not changed_versions(storage)
        and not expired_versions(storage, recipe.retention)
    )


def publish(pipeline: Pipeline, storage: Storage, run_id: str | None = None) -> Published:
    """Make the built shards the current version. Raises `Incomplete` or `Unfit`, and then changes nothing."""
    recipe = pipeline.recipe
    with storage.lock(PLAN_LOCK), discarding_damage(storage):
        plan = require_plan(storage)
        if (
            plan.withdrawn
            or read_forgotten(storage).unfinished is not None
            or not planned_alike(pipeline, plan, pipeline.last)
        ):
            raise Incomplete(["plan"])
        freshness = Freshness(storage, pipeline, plan)
        states = freshness.states()
        if behind := list(pending_in(states)):
            raise Incomplete(behind)
        content, before = (
            built_content(pipeline, storage, plan, states, run_id),
            version_manifest(storage, storage.current()),
        )
        rollback = standing_rollback(storage, plan, content.fingerprint)
        replaced = before if before and before.fingerprint != content.fingerprint else None
        succession = _succession(content, replaced) if replaced and not rollback and not recipe.is_trial else []

        inputs = {f"{shard}.tar": shard_inputs(freshness, state) for shard, state in states.items()}
        mended = mend_versions(storage, written_shards(pipeline, states), inputs)
        manifest = with_content(content, succession)
        catalogue(freshness, states, content.shards, manifest)
        keep_originals(storage, pipeline.first, manifest)
        if replaced and not rollback and is_takeover(storage, recipe, plan, replaced):
            write_pin(storage, replaced.version)
        current = rollback.version if rollback else manifest.version
        write_rollback(storage, rollback)
        if storage.current() != current:
            storage.set_current(current)

        remove_unused_parts(storage, plan, {shard.sha256 for shard in manifest.shards})
        remove_old_versions(storage, recipe.retention)
        remove_unlisted(storage)
        shown = version_manifest(storage, current) or manifest
        warnings = [*([rollback_warning(rollback)] if rollback else []), *_lasting_warnings(storage, shown)]
        warnings += [*content.warnings, *mended, *unmended_warnings(storage)]
        _record(content, manifest, current, warnings)
        all_receipts(listed(storage, stage_folders(plan)), plan, keep=True)
    return Published(shown, storage.url(f"versions/{current}"), plan, states, warnings)


def _succession(content: Content, before: Manifest) -> list[str]:
    """The warnings on replacing `before`. Raises `Unfit` if too many of its rows would go."""
    recipe, removed = content.pipeline.recipe, rows_removed(content.storage, before, content.shards, content.rejects)
    takeover = takeover_warning(content.storage, recipe, content.plan, before)
    has_shots = content.rejected_clips is not None and before.has_shots
    clips = clips_removed(content.storage, before, content.shards, content.rejects) if has_shots else 0
    if refusal := removal_refusal(recipe, before, removed) or removal_refusal(recipe, before, clips, of_clips=True):
        whose = f" That version is another recipe's, `{before.name}`: check `output`." if takeover else ""
        raise Unfit(f"Nothing was published: {refusal}{whose}")
    return list(
        filter(None, (takeover, removal_warning(before, removed) or removal_warning(before, clips, of_clips=True)))
    )


def _lasting_warnings(storage: Storage, manifest: Manifest) -> list[str]:
    folder = f"versions/{manifest.version}"
    provenance = read_provenance(storage, folder)
    return provenance.warnings if provenance else list(split_warnings(storage, folder, manifest))


def _record(content: Content, manifest: Manifest, current: int, warnings: list[str]) -> None:
    storage, folder = content.storage, f"versions/{manifest.version}"
    paths = [HISTORY, ROLLBACK, listing_path(manifest.fingerprint)]
    paths += [f"{folder}/{name}" for name in (*manifest.files, MANIFEST, REPORT)]
    files = _stats(storage, manifest.version, paths)
    inputs, folders = _inputs(content.pipeline, content.plan, content.states), version_folders(storage)
    write_record(storage, Record(inputs, manifest.version, manifest.fingerprint, files, current, folders, warnings))


def _stats(storage: Storage, version: int, paths: Collection[str]) -> dict[str, Stat | None]:
    """Most of `paths` are the version's."""
    return dict(zip(paths, across(storage, listed(storage, [f"versions/{version}"]).stat, paths), strict=True))


def _inputs(pipeline: Pipeline, plan: Plan, states: States) -> str:
    receipts = [
        (receipt.digest, receipt.files["rejects"].sha256 if receipt.rejected else None, receipt.retry_after is None)
        for state in states.values()
        for receipt in state.fresh.values()
    ]
    # Where the plan's files have been made anew, the old ones have to be removed.
    paths = [file.path for files in (plan.files, *(shard.files for shard in plan.shards)) for file in files.values()]
    said, recipe = plan_warnings(pipeline, plan), pipeline.recipe
    # The loaders go by the pipeline that a manifest names, though it may shape no stored result.
    named = [model["details"]["pipeline"] for model in plan.models.values() if "pipeline" in model["details"]]
    return fingerprint(plan.name, plan.listing, plan.settings, recipe.max_rejected, receipts, paths, said, *named)
