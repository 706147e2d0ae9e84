"""What a draft's shards would have to encode, found as the stages would find it, but with nothing written."""

from __future__ import annotations

import functools
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from mm_assets.errors import BadSample
from mm_assets.recipe import Recipe
from mm_assets.sources.locator import Locator
from mm_assets.stages.cache import Holders, conditions_of, find_results, own_parts, part_path
from mm_assets.stages.filters import filters_media, screen_captions
from mm_assets.stages.parts import DamagedPart, Directory, Part, fault_in
from mm_assets.stages.plan import Draft, standing_caches
from mm_assets.stages.raw_parquet import local_digest, probe_media, rows_digest, screen_media, with_digests
from mm_assets.stages.receipts import read_receipt
from mm_assets.stages.rows import MediaRef, Row
from mm_assets.stages.stage import RAW, Stage, source_fingerprint
from mm_assets.stages.tasks import TASKS


@dataclass(frozen=True)
class ShardForecast:
    to_encode: Counter[str]
    """Distinct `texts` and `media`."""
    new_media: set[str]
    """Keys of the rows whose media would be encoded."""
    same_rows: bool
    """`raw_parquet` would give what it gave before: the shard's files were only touched."""
    same_parts: set[str]
    """The stages whose part holds just what the shard needs, and would stay."""


@dataclass
class Forecaster:
    recipe: Recipe
    draft: Draft
    _holders: dict[str, Holders] = field(default_factory=dict)

    def shard(self, name: str) -> ShardForecast:
        """Media that has not been read yet counts as good, and as unlike any other."""
        recipe, storage = self.recipe, self.draft.storage
        rows = self._accepted_rows(name)
        to_encode: Counter[str] = Counter()
        new_media: set[str] = set()
        same_parts = set()
        for stage in TASKS[recipe.task].values():
            if stage.caching and stage.caching.counts_as:
                names_of = stage.caching.inputs(recipe, self.draft.plan)
                needs = {row.key: names_of(row) for row in rows}
                wanted = {result for results in needs.values() for result in results}
                found, receipt = self._find(stage, name, wanted), read_receipt(storage, stage.name, name)
                missing = wanted.difference(*found.values())
                held = found.get(part_path(receipt) or "", {})
                if receipt and len(wanted) == len(held) >= receipt.reused + receipt.encoded:
                    same_parts.add(stage.name)
                to_encode[stage.caching.counts_as] += len(missing)
                if stage.caching.counts_as == "media":
                    new_media = {key for key, results in needs.items() if missing.intersection(results)}
        before = read_receipt(storage, RAW, name)
        same_rows = before is not None and before.digest == rows_digest(rows)
        return ShardForecast(to_encode, new_media, same_rows, same_parts)

    @functools.cached_property
    def _locator(self) -> Locator:
        return Locator(self.recipe)

    def _holders_of(self, stage: str) -> Holders:
        if stage not in self._holders:
            storage = self.draft.storage
            standing = standing_caches(storage, self.draft.plan, self.draft.previous)
            self._holders[stage] = (
                Holders.survey(storage, stage) if standing is None else Holders.load(storage, standing.get(stage))
            )
        return self._holders[stage]

    def _find(self, stage: Stage, shard: str, wanted: set[str]) -> dict[str, Directory]:
        assert stage.caching
        storage, stamp = self.draft.storage, conditions_of(self.recipe, stage.caching)
        own = own_parts(storage, stage.name, shard, read_receipt(storage, stage.name, shard))
        return find_results(storage, wanted, own, lambda: self._holders_of(stage.name), stamp)

    def _accepted_rows(self, shard: str) -> list[Row]:
        recipe = self.recipe
        rows = [row for row in (screen_captions(row, recipe) for row in self.draft.rows(shard)) if isinstance(row, Row)]
        refs = {source_fingerprint(recipe, ref): ref for row in rows for ref in row.media if ref.typed}
        found = self._find(TASKS[recipe.task][RAW], shard, set(refs))
        digests: dict[MediaRef, str | BadSample] = {
            refs[name]: fault_in(slots) or slots[0].meta["digest"]
            for directory in found.values()
            for name, slots in directory.items()
        }
        digests |= {ref: self._unread(name, ref) for name, ref in refs.items() if ref not in digests}
        rows = [row for row in (with_digests(row, digests) for row in rows) if isinstance(row, Row)]
        return self._filtered(rows, found) if filters_media(recipe.filters) else rows

    def _unread(self, name: str, ref: MediaRef) -> str | BadSample:
        # Only a digest shows a file to be an old one, touched or renamed. On a first build there is none to be.
        path = self._locator.local_path(ref.typed)
        worth_reading = ref.signature == "missing" or self._holders_of(RAW).parts or self.draft.previous
        return local_digest(path, ref) if path and worth_reading else name

    def _filtered(self, rows: list[Row], downloads: dict[str, Directory]) -> list[Row]:
        holder = {name: path for path, directory in downloads.items() for name in directory}
        with ExitStack() as opened, suppress(DamagedPart):
            parts = {path: opened.enter_context(Part(self.draft.storage, path)) for path in downloads}

            def at_hand(ref: MediaRef) -> bool:
                name = source_fingerprint(self.recipe, ref)
                return bool(ref.typed) and (name in holder or self._locator.local_path(ref.typed) is not None)

            def content(ref: MediaRef) -> Path | bytes:
                name = source_fingerprint(self.recipe, ref)
                return self._locator.local_path(ref.typed) or parts[holder[name]].only(name)[1]

            probes = probe_media(self.recipe, [row for row in rows if all(map(at_hand, row.media))], content)
            return [row for row in rows if isinstance(screen_media(row, probes, self.recipe), Row)]
        return rows
