"""The dry run: what is out of date, and why."""

from __future__ import annotations

from array import array
from collections import Counter
from dataclasses import dataclass

import numpy as np

from mm_assets.fingerprints import hash64
from mm_assets.recipe import RecipeLike, as_recipe
from mm_assets.stages.changes import describe_changes
from mm_assets.stages.dataset import is_published
from mm_assets.stages.forecast import Forecaster
from mm_assets.stages.ledger import Ledger, Pending, pending_in
from mm_assets.stages.plan import Models, drafting, recipe_models
from mm_assets.stages.refusals import require_own_output
from mm_assets.stages.room import plan_bytes, rewritten_stages, stage_bytes
from mm_assets.stages.running import output_of
from mm_assets.stages.sizes import bytes_per_row


@dataclass(frozen=True)
class Status:
    rows: int
    shards: int
    texts_to_encode: int
    media_to_encode: int
    estimated_bytes: int
    """The dataset and `work/`, once built."""
    bytes_to_write: int
    """Old files stay until the new version is published, so this much has to be free."""
    free_bytes: int | None
    up_to_date: bool
    reasons: list[str]
    pending: Pending


def status(recipe: RecipeLike, models: Models | None = None) -> Status:
    """What a build would do. Writes nothing and loads no model."""
    recipe = as_recipe(recipe)
    require_own_output(recipe)
    storage = output_of(recipe)
    with drafting(recipe, storage, recipe_models(recipe) if models is None else models, dry=True) as draft:
        plan, states = draft.plan, Ledger(storage, draft.plan).states()
        pending, forecaster = pending_in(states), Forecaster(recipe, draft)
        to_encode, new_media, rewritten = Counter[str](), array("Q"), {}
        for name in pending:
            forecast = forecaster.shard(name)
            to_encode += forecast.to_encode
            new_media.extend(map(hash64, forecast.new_media))
            rewritten[name] = rewritten_stages(draft, states[name], forecast)
        rates = bytes_per_row(recipe, draft, states) if pending else {}
        built = sum(receipt.bytes for state in states.values() for receipt in state.fresh.values())
        planned = sum(file.size for file in plan.stored_files()) + plan_bytes(draft)
        up_to_date = is_published(recipe, storage, plan, states)
        reasons = describe_changes(draft, pending, np.frombuffer(new_media, np.uint64))
        return Status(
            rows=plan.rows,
            shards=len(plan.shards),
            texts_to_encode=to_encode["texts"],
            media_to_encode=to_encode["media"],
            estimated_bytes=built + planned + stage_bytes(plan, pending, rates),
            bytes_to_write=plan_bytes(draft) + stage_bytes(plan, rewritten, rates),
            free_bytes=storage.free_bytes(),
            up_to_date=up_to_date,
            reasons=reasons or ([] if up_to_date else ["every shard is built, but publishing or tidying up is due"]),
            pending=pending,
        )
