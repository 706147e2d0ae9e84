"""Making an earlier version current, until the source or the recipe changes."""

from __future__ import annotations

from dataclasses import dataclass

from mm_assets.engine.documents import read_document, write_document
from mm_assets.engine.plan import PLAN_LOCK, Plan, read_plan
from mm_assets.engine.versions import ROLLBACK, kept_manifests, version_numbers
from mm_assets.errors import DatasetError, UsageError
from mm_assets.fingerprints import fingerprint
from mm_assets.publishing.mending import lost_files
from mm_assets.publishing.versions import output_holding
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.provenance import read_provenance
from mm_assets.storage import Storage
from mm_assets.words import some


@dataclass(frozen=True)
class Rollback:
    version: int
    content: str
    inputs: str
    """Fingerprints of the version that was turned away from. The rollback stands while a build gives either."""


def inputs_of(plan: Plan) -> str:
    """Unlike a version's content, this stays when a download recovers or a row is forgotten."""
    sharding = plan.samples_per_shard, plan.recipe.get("validation")
    return fingerprint(plan.name, plan.reading.state, plan.settings, sharding)


def read_rollback(storage: Storage) -> Rollback | None:
    rollback = read_document(storage, ROLLBACK, Rollback)
    return rollback if rollback and rollback.version in version_numbers(storage) else None


def standing_rollback(storage: Storage, plan: Plan, content: str | None = None) -> Rollback | None:
    """`content` is the fingerprint of what the plan has given, if it is built."""
    rollback = read_rollback(storage)
    if rollback is None or (rollback.content != content and rollback.inputs != inputs_of(plan)):
        return None
    return Rollback(rollback.version, content or rollback.content, inputs_of(plan))


def write_rollback(storage: Storage, rollback: Rollback | None) -> None:
    if rollback:
        write_document(storage, ROLLBACK, rollback)
    elif storage.stat(ROLLBACK):
        storage.remove(ROLLBACK)


def roll_back(path: str, version: int) -> Dataset:
    """Make `version` current. Naming the latest version ends a rollback."""
    storage = output_holding(Dataset(path))
    with storage.lock(PLAN_LOCK):
        kept = dict(kept_manifests(storage))
        if version not in kept:
            raise UsageError(f"{storage.url()} has no version {version}. It has {some(list(kept), 20)}.")
        stats = {
            shard.name: (storage.stat(f"versions/{version}/{shard.name}"), shard.size) for shard in kept[version].shards
        }
        cut = [name for name, (stat, size) in stats.items() if stat and stat.size != size]
        if damaged := [*lost_files(storage, version, kept[version]), *cut]:
            raise DatasetError(f"Version {version} is not whole: {some(damaged)} is lost or cut. Nothing was changed.")
        latest, plan = max(kept), read_plan(storage)
        # Files may have been touched since the version was published, which the last plan has seen.
        provenance = read_provenance(storage, f"versions/{latest}")
        inputs = inputs_of(plan) if plan and plan.reading.state else provenance.inputs if provenance else ""
        rollback = Rollback(version, kept[latest].fingerprint, inputs)
        write_rollback(storage, None if version == latest else rollback)
        storage.set_current(version)
    return Dataset(storage.url(f"versions/{version}"))
