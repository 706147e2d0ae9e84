"""All that a careful person would want to know before training, in sentences. Each stage adds its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.engine.cuts import DAMAGED
from mm_assets.engine.documents import read_batches, read_table
from mm_assets.engine.freshness import ShardState
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.versions import version_manifest, version_numbers
from mm_assets.errors import CHOSEN, DatasetError
from mm_assets.fingerprints import fingerprint
from mm_assets.publishing.forgotten import read_forgotten
from mm_assets.publishing.rollback import Rollback, standing_rollback
from mm_assets.recipe import Recipe
from mm_assets.report.comparisons import duplicates, hashed_rows
from mm_assets.report.excerpts import excerpt
from mm_assets.report.tables import Table
from mm_assets.shards.manifest import Manifest
from mm_assets.shards.provenance import read_provenance
from mm_assets.shards.version import INDEX, REJECTED_CLIPS
from mm_assets.shards.writing import WrittenShard
from mm_assets.storage import Storage, open_storage
from mm_assets.words import counted, some

BOTH_SPLITS = "The same media is in both splits"

_MUCH_SMALLER = 0.25


def plan_warnings(pipeline: Pipeline, plan: Plan) -> list[str]:
    """Known as soon as the source is read."""
    recipe = pipeline.recipe
    named = (open_storage(root) for root in recipe.reused_outputs if not root.endswith("-trial"))
    empty = (output for output in named if not version_numbers(output) and not output.names("work"))
    return [
        *plan.reading.warnings,
        *(warning for stage in pipeline for warning in stage.plan_warnings(plan)),
        *(f"`reuse` names {output.url()}, where nothing is built. Check the path." for output in empty),
    ]


def shard_warnings(pipeline: Pipeline, states: Mapping[str, ShardState]) -> Iterator[str]:
    """Of the shards that are built."""
    for stage in pipeline:
        yield from stage.warnings([state.fresh[stage.name] for state in states.values() if stage.name in state.fresh])
    on_clips, faults = pipeline.after(pipeline.cutter), Counter[str]()
    for receipt in (state.fresh[name] for state in states.values() for name in on_clips if name in state.fresh):
        faults.update({reason: count for reason, count in receipt.rejected.items() if reason not in CHOSEN})
    cut = (state.fresh[pipeline.cutter] for state in states.values() if pipeline.cutter in state.fresh)
    if faults := faults + Counter(unreadable=sum(receipt.facts[DAMAGED] for receipt in cut)):
        yield (
            f"Left out as faulty: {counted(faults.total(), 'clip')} ({', '.join(sorted(faults))}). max_rejected counts "
            f"only the rows that have no clip left. {REJECTED_CLIPS} lists them."
        )
    if passing := sum(receipt.passing for state in states.values() for receipt in state.fresh.values()):
        yield f"Set aside for a fault that may pass: {counted(passing, 'row')}. The next build tries again."


def foreseen_warnings(pipeline: Pipeline, storage: Storage, plan: Plan, states: Mapping[str, ShardState]) -> list[str]:
    """For the dry run. Rows that a stage will set aside are not known yet."""
    recipe, before = pipeline.recipe, version_manifest(storage, storage.current())
    warnings = [*plan_warnings(pipeline, plan), *shard_warnings(pipeline, states)]
    if rollback := standing_rollback(storage, plan):
        return [*warnings, rollback_warning(rollback)]
    if before and not recipe.is_trial:
        excluded = plan.rejected.get("excluded", 0) - before.rejected_by_reason.get("excluded", 0)
        left = sum(shard.rows for shard in plan.shards)
        # The rows that the stages set aside last time are still among those that are left.
        removed = max(before.packed - left, min(before.rows - plan.rows + excluded, before.packed)) - max(excluded, 0)
        warnings += filter(None, (takeover_warning(storage, recipe, plan, before), removal_warning(before, removed)))
        if refusal := removal_refusal(recipe, before, removed):
            warnings.append(f"Nothing would be published: {refusal}")
    return warnings


def rollback_warning(rollback: Rollback) -> str:
    return (
        f"`current` is rolled back to version {rollback.version}, which is not what the source and the recipe give. "
        "It stays until one of them changes, or until `mm-assets rollback` names the latest version."
    )


def is_takeover(storage: Storage, recipe: Recipe, plan: Plan, before: Manifest) -> bool:
    """A recipe that was only renamed, or only given another source, is still the same dataset's."""
    if before.name == recipe.name:
        return False
    ours, provenance = recipe.public(), read_provenance(storage, f"versions/{before.version}")
    same_rows = provenance.source["rows"] == plan.reading.digests["rows"] if provenance else before.rows == plan.rows
    # An earlier release did not write the keys that have been added since.
    sections = ((before.recipe.get(name) or {}, ours[name]) for name in ("source", "media"))
    same_settings = all(value == now.get(key) for old, now in sections for key, value in old.items())
    return not (same_rows and same_settings and before.task == recipe.task)


def takeover_warning(storage: Storage, recipe: Recipe, plan: Plan, before: Manifest) -> str | None:
    if not is_takeover(storage, recipe, plan, before):
        return None
    return (
        f"This output held the dataset of another recipe, `{before.name}`, whose trainers now read `{recipe.name}` "
        f"from `current`. Its version {before.version} is kept, pinned. Give each recipe an `output` of its own."
    )


def rows_removed(storage: Storage, before: Manifest, shards: Sequence[WrittenShard], rejects: pa.Table) -> int:
    """How many of the rows that `before` packed are gone, and were not excluded.

    A row that has a new key and the same media is not gone, unless there are fewer rows than there were.
    """
    excluded = _excluded_keys(rejects)
    columns = ["key", "media_digest"]
    keys, media = _hashes((batch for shard in shards for batch in read_batches(storage, shard.index, columns)), columns)
    with suppress(DatasetError):
        old_keys, old_media = _hashes(Table(storage, f"versions/{before.version}/{INDEX}").batches(columns), columns)
        stays = np.isin(old_keys, keys) | np.isin(old_media, media)
        meant = np.isin(old_keys, excluded)
        fewer = len(np.unique(old_keys[~meant])) - sum(shard.rows for shard in shards)
        return max(len(np.unique(old_keys[~stays & ~meant])), fewer)
    return before.packed - sum(shard.rows for shard in shards) - len(excluded)


def _excluded_keys(rejects: pa.Table) -> npt.NDArray[np.int64]:
    return _hashes(rejects.filter(pc.equal(rejects["reason"], "excluded")).to_batches(), ["key"])[0]


def _hashes(batches: Iterable[pa.RecordBatch], columns: Sequence[str]) -> list[npt.NDArray[np.int64]]:
    found: list[list[npt.NDArray[np.int64]]] = [[np.empty(0, np.int64)] for _ in columns]
    for batch in batches:
        for arrays, name in zip(found, columns, strict=True):
            arrays.append(np.fromiter(map(hash, batch[name].to_pylist()), np.int64))
    return [np.concatenate(arrays) for arrays in found]


def clips_removed(storage: Storage, before: Manifest, shards: Sequence[WrittenShard], rejects: pa.Table) -> int:
    """By how many the clips of `before` have become fewer, apart from those of rows that were excluded."""
    meant = 0
    with suppress(DatasetError):
        (keys,) = _hashes(Table(storage, f"versions/{before.version}/{INDEX}").batches(["key"]), ["key"])
        meant = int(np.isin(keys, _excluded_keys(rejects)).sum())
    return before.samples - meant - sum(shard.samples for shard in shards)


def _gone(before: Manifest, removed: int, of_clips: bool) -> tuple[float, str]:
    total, unit = (before.samples, "clip") if of_clips else (before.packed, "row")
    share = removed / total if removed > 0 else 0.0
    return share, f"{removed:,} of the {counted(total, unit)} of version {before.version} ({share:.0%})"


def removal_warning(before: Manifest, removed: int, of_clips: bool = False) -> str | None:
    share, gone = _gone(before, removed, of_clips)
    if share <= _MUCH_SMALLER:
        return None
    return (
        f"{gone} are removed. If that is not meant, mend the source or the filters and build again: "
        "their tensors are kept. With max_removed, such a version is refused."
    )


def removal_refusal(recipe: Recipe, before: Manifest, removed: int, of_clips: bool = False) -> str | None:
    share, gone = _gone(before, removed, of_clips)
    if recipe.max_removed is None or share <= recipe.max_removed:
        return None
    return (
        f"{gone} would be removed, above max_removed ({recipe.max_removed:g}). "
        "Check that the source is whole. If it is, raise max_removed; what was encoded is kept."
    )


def returned_warnings(storage: Storage, shards: Sequence[WrittenShard]) -> Iterator[str]:
    """A forgotten row is kept out by its key, which can change."""
    media = read_forgotten(storage).media
    rows = (
        row for shard in (shards if media else ()) for row in read_table(storage, shard.index, ["key", "media_digest"])
    )
    if keys := {
        row["key"]: None for row in rows if row["key"] not in media.get(fingerprint(row["media_digest"]), [row["key"]])
    }:
        yield (
            f"The media of a forgotten row is packed again, under another key: {some([excerpt(key) for key in keys])}. "
            "Forget that key too, and take the row out of the source."
        )


def split_warnings(storage: Storage, folder: str, manifest: Manifest) -> Iterator[str]:
    if (
        len(manifest.splits) > 1
        and (found := duplicates(hashed_rows(Table(storage, f"{folder}/{INDEX}")))).files_in_both_splits
    ):
        held_out = " or ".join(sorted(manifest.splits.keys() - {"train"}, reverse=True))
        yield (
            f"{BOTH_SPLITS}, train and {held_out}: {counted(found.files_in_both_splits, 'file')}, in "
            f"{counted(found.rows_in_both_splits, 'row')}. The validation loss will look better than it is. "
            "The report lists the repeats. Set source.group to `media` if they are one file, or else exclude them."
        )
