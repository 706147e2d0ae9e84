"""Two versions set against each other, for `mm-assets diff` and for the report.

The indexes are compared one column at a time, by hashes. Samples are read only for the rows that are asked for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import ValidationError

from mm_assets.engine.documents import across
from mm_assets.errors import DatasetError
from mm_assets.recipe import Recipe
from mm_assets.report.hashes import Hashes, Positions, hashed_column, hashed_runs, made_distinct, matched, run_starts
from mm_assets.report.row_changes import Change, Clips, RowComparer, Version
from mm_assets.shards.manifest import Manifest
from mm_assets.urls import is_url

_PLACE = ("key", "clip", "member", "shard", "offset", "size")
_OF_THE_ROW = ("media", "media_digest", "split")
_AT_ONCE = 8192

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class ComparedRow:
    key: str
    changes: list[Change]
    complete: bool
    """False where the samples may hold further changes."""


@dataclass(frozen=True)
class RejectChanges:
    """Positions in the two tables of rejects. `changed` and `renumbered` have those in the old, then in the new."""

    added: Positions
    removed: Positions
    changed: tuple[Positions, Positions]
    """With another reason or detail."""
    renumbered: tuple[Positions, Positions]
    """Only at another row of the source."""


@dataclass(frozen=True)
class _Rows:
    """Some rows of an index: where each one's first clip is, and how many it has."""

    starts: Positions
    clips: Positions

    def __getitem__(self, chosen: Positions) -> _Rows:
        return _Rows(self.starts[chosen], self.clips[chosen])


class Comparison:
    """`added` and `removed` are positions in an index. The rows that both versions have are numbered from 0."""

    def __init__(self, old: Version, new: Version) -> None:
        self.old, self.new, self._comparer = old, new, RowComparer(old, new)
        self.settings = _changed_settings(old.manifest, new.manifest)
        self._has_shots = old.manifest.has_shots or new.manifest.has_shots
        self._all = _rows_of(old), _rows_of(new)
        self._common = self._match()
        self._old, self._new = (rows[common] for rows, common in zip(self._all, self._common, strict=True))

        self.patterns = np.zeros(len(self._new.starts), np.int64)
        """For each common row, the position in `foreseen` of what the indexes say has changed."""
        self.foreseen = [self._comparer.foreseen(columns) for columns in self._differing_columns()]
        self.explained: Flags = np.array([bool(changes) for changes in self.foreseen], bool)[self.patterns]

        tars = _tars(old)[self._old.starts], _tars(new)[self._new.starts]

        def other_tar(field: str) -> Flags:
            values = [getattr(shard, field) for side in (old, new) for shard in side.manifest.shards]
            numbers = np.unique(values, return_inverse=True)[1]
            return np.asarray(numbers[tars[0]] != numbers[len(old.manifest.shards) + tars[1]])

        self.moved, self.rewritten = other_tar("name"), other_tar("sha256")

    def rows(self, numbers: Positions, most: int | None = None) -> Iterator[ComparedRow]:
        """These common rows. With `most`, at most so many bytes of each are read, and a damaged tar is no error."""
        remote = self.old.storage if is_url(self.old.storage.root) else self.new.storage

        def compared(row: tuple[int, Clips, Clips]) -> ComparedRow:
            number, old, new = row
            known = self._comparer.by_index(self.foreseen[self.patterns[number]], old, new)
            found = None if self.rewritten[number] else known
            if found is None:
                pair = _with_equal_starts(old, new) if self._has_shots and len(old) != len(new) else (old, new)
                with suppress(*([DatasetError] if most else [])):
                    found = self._comparer.by_samples(known, *pair, most)
            return ComparedRow(new[0]["key"], known if found is None else found, found is not None)

        batches = np.cumsum(np.maximum(self._old.clips[numbers], self._new.clips[numbers])) // _AT_ONCE
        for some in np.split(numbers, np.flatnonzero(np.diff(batches)) + 1) if len(numbers) else ():
            old, new = _clips(self.old, self._old[some]), _clips(self.new, self._new[some])
            yield from across(remote, compared, zip(some.tolist(), old, new, strict=True))

    def moves(self, numbers: Positions) -> Iterator[tuple[str, str, str]]:
        """The key, old shard and new shard of these common rows."""
        old = self.old.index.rows(self._old.starts[numbers], ["shard"])
        new = self.new.index.rows(self._new.starts[numbers], ["key", "shard"])
        return ((now["key"], before["shard"], now["shard"]) for before, now in zip(old, new, strict=True))

    def told_by_index(self, larger_than: int) -> Flags:
        """The common rows above this size whose JSON and arrays can hold nothing that the index does not: those of
        latents, with one caption and no array column."""
        if not all(side.manifest.has_latents and not side.manifest.more_tensors for side in (self.old, self.new)):
            return np.zeros(len(self.patterns), bool)
        flags = [
            pc.and_(pc.greater(batch["size"], larger_than), pc.equal(pc.list_value_length(batch["caption_tokens"]), 1))
            for batch in self.new.index.batches(["size", "caption_tokens"])
        ]
        return np.asarray(pa.chunked_array(flags, pa.bool_()).to_numpy(), bool)[self._new.starts]

    @property
    def shards(self) -> dict[str, list[str]]:
        """The names of the tars that were `added`, `removed` and `changed`."""
        old, new = ({shard.name: shard.sha256 for shard in side.manifest.shards} for side in (self.old, self.new))
        return {
            "added": [name for name in new if name not in old],
            "removed": [name for name in old if name not in new],
            "changed": [name for name in new if old.get(name, new[name]) != new[name]],
        }

    def _match(self) -> tuple[Positions, Positions]:
        sides = self.old, self.new
        old, new = (hashed_column(side.index, "key")[rows.starts] for side, rows in zip(sides, self._all, strict=True))
        old_rejects, new_rejects = (hashed_column(side.rejects, "key") for side in sides)
        in_old, in_new = matched(old, new)
        self.added, self.removed = np.delete(self._all[1].starts, in_new), np.delete(self._all[0].starts, in_old)
        self.came_back = np.isin(np.delete(new, in_new), old_rejects)
        """Which of `added` the old version had set aside."""
        self.set_aside = np.isin(np.delete(old, in_old), new_rejects)
        """Which of `removed` the new version has set aside."""
        self.rejects = self._changed_rejects(old_rejects, new_rejects)
        return in_old, in_new

    def _changed_rejects(self, old: Hashes, new: Hashes) -> RejectChanges:
        # Several rejects can have one key.
        in_old, in_new = matched(made_distinct(old), made_distinct(new))
        reason, detail, row = (
            hashed_column(self.old.rejects, column)[in_old] != hashed_column(self.new.rejects, column)[in_new]
            for column in ("reason", "detail", "row")
        )
        changed = reason | detail
        return RejectChanges(
            np.delete(np.arange(len(new)), in_new),
            np.delete(np.arange(len(old)), in_old),
            (in_old[changed], in_new[changed]),
            (in_old[row & ~changed], in_new[row & ~changed]),
        )

    def _differing_columns(self) -> list[set[str]]:
        """The sets of columns in which some row differs. Each row's `patterns` becomes the position of its set."""
        sets: list[set[str]] = [set()]
        for column, differs in self._differences():
            if differs.any():
                found, self.patterns = np.unique(2 * self.patterns + differs, return_inverse=True)
                sets = [sets[number // 2] | ({column} if number % 2 else set()) for number in found.tolist()]
        return sets

    def _differences(self) -> Iterator[tuple[str, Flags]]:
        """For each column that both indexes have, the common rows that differ in it."""
        as_many = self._old.clips == self._new.clips
        yield "clip", ~as_many

        def hashes(version: Version, side: int, column: str) -> Hashes:
            """Of all a row's clips or, where their number has changed, of the first."""
            each, rows, common = hashed_column(version.index, column), self._all[side], self._common[side]
            if all(either.clips.max(initial=1) == 1 for either in self._all):
                return each[common]
            return np.where(as_many, hashed_runs(each, rows.clips)[common], each[rows.starts[common]])

        for column in self.new.columns:
            if column in self.old.columns and column not in _PLACE:
                differs = hashes(self.old, 0, column) != hashes(self.new, 1, column)
                # Once a shot has come or gone, the first clips need not be the same shot.
                yield column, differs & as_many if self._has_shots and column not in _OF_THE_ROW else differs


def _with_equal_starts(old: Clips, new: Clips) -> tuple[Clips, Clips]:
    starts = {clip["start"] for clip in old} & {clip["start"] for clip in new}
    return [clip for clip in old if clip["start"] in starts], [clip for clip in new if clip["start"] in starts]


def _rows_of(version: Version) -> _Rows:
    keys = hashed_column(version.index, "key")
    starts = run_starts(keys)
    return _Rows(starts, np.diff(starts, append=len(keys)))


def _tars(version: Version) -> NDArray[np.int32]:
    """For each sample, the position of its tar in the manifest."""
    names = pa.array([shard.name for shard in version.manifest.shards], pa.string())
    found = [pc.index_in(batch["shard"], names) for batch in version.index.batches(["shard"])]
    if any(part.null_count for part in found):
        place = version.storage.url(version.index.path)
        raise DatasetError(
            f"{place} names a shard that the manifest does not list. `mm-assets build` repairs a dataset."
        )
    return np.asarray(pa.chunked_array(found, pa.int32()).to_numpy())


def _clips(version: Version, rows: _Rows) -> list[Clips]:
    spans = [range(start, start + count) for start, count in zip(rows.starts, rows.clips, strict=True)]
    found = version.index.take(position for span in spans for position in span)
    return [[found[position] for position in span] for span in spans]


def _changed_settings(old: Manifest, new: Manifest) -> list[tuple[str, Any, Any]]:
    """The name, old value and new value of each recipe key, and of each model's fingerprint as `models.ROLE`."""

    def settings(manifest: Manifest) -> dict[str, Any]:
        recipe = manifest.recipe
        # A key that an earlier release did not have counts as its default.
        with suppress(ValidationError):
            recipe = Recipe.model_validate(recipe).model_dump(mode="json")
        return recipe | {"models": {role: model.get("fingerprint") for role, model in manifest.models.items()}}

    def differing(path: tuple[str, ...], before: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
        if isinstance(before, dict) and isinstance(now, dict):
            for name in now | before:
                yield from differing((*path, name), before.get(name), now.get(name))
        elif before != now:
            yield ".".join(path), before, now

    return list(differing((), settings(old), settings(new)))
