"""The dry run: what is out of date, and why."""

from __future__ import annotations

from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from mm_assets.engine.freshness import Freshness, Pending, pending_in
from mm_assets.engine.pipeline import Models
from mm_assets.engine.running import output_of
from mm_assets.engine.whole import is_whole_due
from mm_assets.fingerprints import hash64
from mm_assets.planning.changes import describe_changes
from mm_assets.planning.disk_space import plan_bytes, rewritten_stages, stage_bytes
from mm_assets.planning.drafting import drafting
from mm_assets.planning.forecast import Forecaster
from mm_assets.planning.refusals import require_own_output
from mm_assets.planning.sizes import bytes_per_row, lasting_bytes
from mm_assets.publishing.dataset import is_published
from mm_assets.publishing.record import published_warnings
from mm_assets.publishing.warnings import foreseen_warnings
from mm_assets.recipe import RecipeLike, as_recipe
from mm_assets.stages import graph
from mm_assets.words import counted


@dataclass(frozen=True)
class Status:
    rows: int
    shards: int
    texts_to_encode: int
    media_to_encode: int
    estimated_bytes: int
    """The new version, with its part of the catalog and `work/`, once published."""
    bytes_to_write: int
    """This much has to be free: until publishing, a new result is both in its part and in its tar."""
    free_bytes: int | None
    up_to_date: bool
    reasons: list[str]
    pending: Pending
    to_compute: dict[str, int] = field(default_factory=dict)
    """Values, for each of the recipe's columns and conditions."""
    at_most: bool = False
    """The counts are upper bounds: values that are not computed yet may drop rows, or turn out as they were."""
    warnings: list[str] = field(default_factory=list)
    """Those of the current version if that is up to date, and otherwise those that can be known before a build."""


def status(recipe: RecipeLike, models: Models | None = None) -> Status:
    """What a build would do. Writes nothing and loads no model."""
    pipeline = graph.pipeline(as_recipe(recipe))
    require_own_output(pipeline)
    storage = output_of(pipeline.recipe)
    with drafting(pipeline, storage, {**pipeline.models(), **(models or {})}, dry=True) as draft:
        plan, states = draft.plan, Freshness(storage, pipeline, draft.plan).states()
        pending, forecaster = pending_in(states), Forecaster(draft)
        to_make, new_media, rewritten = Counter[str](), array("Q"), {}
        for name in pending:
            forecast = forecaster.shard(name)
            to_make += forecast.to_make
            new_media.extend(map(hash64, forecast.new_media))
            rewritten[name] = rewritten_stages(draft, states[name], forecast)
        rates = bytes_per_row(draft, states) if pending else {}
        built = sum(receipt.bytes for state in states.values() for receipt in state.fresh.values())
        planned = sum(file.size for file in plan.stored_files()) + plan_bytes(draft)
        up_to_date = is_published(pipeline, storage, plan, states)
        reasons = describe_changes(draft, pending, np.frombuffer(new_media, np.uint64))
        to_compute = {name: to_make[name] for name in pipeline.counted_as("values")}
        uncut = to_make[pipeline.cutter or ""]
        if uncut:
            reasons.append(f"the shots of {counted(uncut, 'file')} are not known yet, and each file counts as one clip")
        if pipeline.whole and draft.previous and is_whole_due(pipeline, pending):
            reasons.append(f"{pipeline.whole.name} looks at all shards again, so rows of others may leave or return")
        return Status(
            rows=plan.rows,
            shards=len(plan.shards),
            texts_to_encode=sum(to_make[name] for name in pipeline.counted_as("texts")),
            media_to_encode=sum(to_make[name] for name in pipeline.counted_as("media")),
            estimated_bytes=built + planned + stage_bytes(plan, pending, lasting_bytes(pipeline, rates)),
            bytes_to_write=plan_bytes(draft) + stage_bytes(plan, rewritten, rates),
            free_bytes=storage.free_bytes(),
            up_to_date=up_to_date,
            reasons=reasons or ([] if up_to_date else ["every shard is built, but publishing or tidying up is due"]),
            pending=pending,
            to_compute=to_compute,
            at_most=not uncut and any(to_compute[name] for name in pipeline.recipe.columns),
            warnings=published_warnings(storage) if up_to_date else foreseen_warnings(pipeline, storage, plan, states),
        )
