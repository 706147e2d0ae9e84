"""What a draft's shards would have to make, found as the stages would find it, but with nothing written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from mm_assets.engine.lookup import Places, ResultIndex, find_results, own_parts, part_path
from mm_assets.engine.parts import Directory
from mm_assets.engine.receipts import read_receipt
from mm_assets.engine.rows import rows_digest
from mm_assets.engine.stage import CachedStage, DryRun, Stage
from mm_assets.planning.drafting import Draft, standing_caches


@dataclass(frozen=True)
class ShardForecast:
    to_make: Counter[str]
    """Distinct results, by stage."""
    new_media: set[str]
    """Keys of the rows whose media would be encoded."""
    same_rows: bool
    """The first stage would give what it gave before: the shard's files were only touched."""
    same_parts: set[str]
    """The stages whose part holds just what the shard needs, and would stay."""


@dataclass
class Forecaster:
    draft: Draft
    _places: dict[str, Places] = field(default_factory=dict)
    _indexes: dict[str, ResultIndex] = field(default_factory=dict)

    def shard(self, name: str) -> ShardForecast:
        storage, pipeline, plan = self.draft.storage, self.draft.pipeline, self.draft.plan
        rows, to_make, same_rows = self.draft.rows(name), Counter[str](), False
        new_media, same_parts = set[str](), set[str]()
        for stage in pipeline:
            receipt, find = read_receipt(storage, stage.name, name), partial(self._find, stage, name)
            if isinstance(stage, CachedStage) and stage.counts_as:
                needs = dict(zip((row.key for row in rows), map(stage.results(plan), rows), strict=True))
                wanted = {result for results in needs.values() for result in results}
                found = find(wanted)
                missing, held = wanted.difference(*found.values()), found.get(part_path(receipt) or "", {})
                if receipt and len(wanted) == len(held) >= receipt.reused + receipt.encoded:
                    same_parts.add(stage.name)
                to_make[stage.name] = len(missing)
                if stage.counts_as == "media" or stage.has_own_file:
                    new_media |= {key for key, results in needs.items() if missing.intersection(results)}
            rows = stage.foresee(DryRun(storage, plan, find, self._built_before, name), rows)
            if stage.name == pipeline.first:
                same_rows = receipt is not None and receipt.digest == rows_digest(rows)
        return ShardForecast(to_make, new_media, same_rows, same_parts)

    def _built_before(self) -> bool:
        stages = (stage for stage in self.draft.pipeline if isinstance(stage, CachedStage))
        return bool(self.draft.previous or any(self._index(stage).parts for stage in stages))

    def _index(self, stage: CachedStage) -> ResultIndex:
        if stage.name not in self._indexes:
            storage, standing = self.draft.storage, standing_caches(self.draft)
            self._indexes[stage.name] = (
                ResultIndex.survey(storage, stage, stage.name == self.draft.pipeline.first)
                if standing is None
                else ResultIndex.load(storage, standing.get(stage.name))
            )
        return self._indexes[stage.name]

    def _find(self, stage: Stage, shard: str, wanted: Iterable[str]) -> dict[str, Directory]:
        assert isinstance(stage, CachedStage)
        storage = self.draft.storage
        own = own_parts(storage, stage.name, shard, read_receipt(storage, stage.name, shard))
        places = self._places.setdefault(stage.name, Places(storage, stage))
        return find_results(places, self.draft.plan, wanted, own, lambda: self._index(stage))
