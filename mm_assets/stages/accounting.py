"""Every row accounted for: the rejects of all stages in one table, and whether there are too many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets.errors import BuildError
from mm_assets.fingerprints import hash64
from mm_assets.recipe import Recipe
from mm_assets.shards.version import Reject
from mm_assets.stages.ledger import ShardState
from mm_assets.stages.plan import REJECTS
from mm_assets.stages.plans import Plan, read_array
from mm_assets.stages.receipts import read_rejects
from mm_assets.stages.stage import PACKED
from mm_assets.storage import Storage


class Unfit(BuildError):
    """Every shard is built, but the result may not be published."""


def gather_rejects(storage: Storage, plan: Plan, states: Mapping[str, ShardState]) -> pa.Table:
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


def each_reject(rejects: pa.Table) -> Iterator[Reject]:
    return (Reject(**record) for batch in rejects.to_batches(10_000) for record in batch.to_pylist())


def require_fit(recipe: Recipe, plan: Plan, states: Mapping[str, ShardState], rejects: pa.Table) -> None:
    packed = [state.fresh[PACKED] for state in states.values()]
    kept = sum(shard.rows for shard in packed)
    if kept + len(rejects) != plan.rows:
        raise Unfit(f"{kept:,} rows are packed and {len(rejects):,} set aside, but the source has {plan.rows:,}.")
    for shard in packed:
        if shard.facts["read_back"] != shard.facts["samples"]:
            raise Unfit(f"{shard.shard} does not read back whole. Materialize its packed_shards with `force: true`.")

    counts: Counter[str] = Counter()
    examples: dict[str, Reject] = {}
    for reject in each_reject(rejects):
        counts[reject.reason] += 1
        examples.setdefault(reject.reason, reject)
    faulty = len(rejects) - counts["filtered"]
    if kept and faulty / (kept + faulty) <= recipe.max_rejected:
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
