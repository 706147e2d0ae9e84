"""Every row accounted for: the rejects of all stages in one table, and whether there are too many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from mm_assets.engine.cuts import fates, read_clips
from mm_assets.engine.documents import across, read_batches
from mm_assets.engine.freshness import Freshness, ShardState
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan, read_array
from mm_assets.engine.receipts import read_rejects
from mm_assets.engine.running import output_of
from mm_assets.errors import CHOSEN, Unfit
from mm_assets.fingerprints import hash64
from mm_assets.recipe import Recipe
from mm_assets.shards.columns import CLIPS, REJECTS
from mm_assets.shards.version import Reject
from mm_assets.storage import Storage


def gather_rejects(
    pipeline: Pipeline, storage: Storage, plan: Plan, states: Mapping[str, ShardState]
) -> tuple[pa.Table, pa.Table | None]:
    """Every row that is not packed, once, under the first reason that it met, in the source's order.

    Where rows are cut into clips, the second table has the clips that are not packed.
    """
    batches, clips = [pa.RecordBatch.from_pylist([], REJECTS)], [pa.RecordBatch.from_pylist([], CLIPS)]
    batches += read_batches(storage, plan.files["rejects"])
    places = read_array(storage, plan.files["places"])
    ids, on_clips = places["id"].copy(), pipeline.after(pipeline.cutter)
    for state in states.values():
        found: dict[str, dict[str, str]] = {}
        of_clips: dict[str, dict[str, str]] = {}
        for receipt in state.fresh.values():
            for reject in read_rejects(storage, receipt):
                (of_clips if receipt.stage in on_clips else found).setdefault(reject["key"], reject)
        if pipeline.cutter:
            left_out, emptied = fates(read_clips(storage, state.fresh[pipeline.cutter]), of_clips)
            clips.append(pa.RecordBatch.from_pylist(left_out, CLIPS))
            found |= {reject["key"]: reject for reject in emptied}
        numbers = places["row"][np.searchsorted(ids, np.array([hash64(key) for key in found], np.uint64))]
        records = [{**reject, "row": number} for reject, number in zip(found.values(), numbers.tolist(), strict=True)]
        batches.append(pa.RecordBatch.from_pylist(records, REJECTS))
    in_order = pa.Table.from_batches(clips).sort_by([("key", "ascending"), ("clip", "ascending")]).combine_chunks()
    return pa.Table.from_batches(batches).sort_by("row"), in_order if pipeline.cutter else None


def each_reject(rejects: pa.Table) -> Iterator[Reject]:
    return (Reject(**record) for batch in rejects.to_batches(10_000) for record in batch.to_pylist())


def beyond_max_rejected(pipeline: Pipeline, plan: Plan, stage: str) -> bool:
    """Whether the rows that `stage` and those before it have set aside are already too many to publish."""
    storage = output_of(pipeline.recipe)
    freshness, counts = Freshness(storage, pipeline, plan), Counter(plan.rejected)
    on_clips = pipeline.after(pipeline.cutter)
    for state in across(storage, lambda shard: freshness.state(shard, until=stage), plan.by_name):
        for name in {*pipeline.inputs[stage], stage}.intersection(state.fresh).difference(on_clips):
            counts.update(state.fresh[name].rejected)
    chosen = sum(counts[reason] for reason in CHOSEN)
    return (counts.total() - chosen) / max(plan.rows - chosen, 1) > pipeline.recipe.max_rejected


def require_fit(recipe: Recipe, plan: Plan, kept: int, rejects: pa.Table) -> None:
    """`kept` rows are packed."""
    if kept + len(rejects) != plan.rows:
        raise Unfit(f"{kept:,} rows are packed and {len(rejects):,} set aside, but the source has {plan.rows:,}.")

    counts: Counter[str] = Counter()
    examples: dict[str, Reject] = {}
    for reject in each_reject(rejects):
        counts[reject.reason] += 1
        examples.setdefault(reject.reason, reject)
    faulty = len(rejects) - sum(counts[reason] for reason in CHOSEN)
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
