"""What is out of date and why; and planning, which asks the same before it stores anything."""

from __future__ import annotations

import time
from array import array
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from mm_assets.encoders.models import VideoModel
from mm_assets.errors import BuildError
from mm_assets.fingerprints import hash64
from mm_assets.recipe import Recipe, RecipeLike, as_recipe
from mm_assets.recipe.folders import check_output
from mm_assets.recipe.hooks import is_hook, load_hook
from mm_assets.sources.locator import Locator
from mm_assets.sources.rows import read_rows
from mm_assets.stages.changes import describe_changes
from mm_assets.stages.cleaning import remove_leftovers
from mm_assets.stages.dataset import is_published
from mm_assets.stages.forecast import Forecaster, ShardForecast
from mm_assets.stages.ledger import WAITING, Ledger, Pending, ShardState, pending_in
from mm_assets.stages.plan import Draft, Models, drafting, identify, recipe_models, store_plan
from mm_assets.stages.plans import PLAN_LOCK, Plan
from mm_assets.stages.running import output_of
from mm_assets.stages.sizes import bytes_per_row
from mm_assets.stages.stage import RAW
from mm_assets.stages.versions import require_own_folder
from mm_assets.words import readable_size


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


@dataclass(frozen=True)
class Planned:
    plan: Plan
    states: dict[str, ShardState]
    seconds: float

    @property
    def pending(self) -> Pending:
        return pending_in(self.states)


def status(recipe: RecipeLike, models: Models | None = None) -> Status:
    """What a build would do. Writes nothing and loads no model."""
    recipe = as_recipe(recipe)
    storage = output_of(recipe)
    with drafting(recipe, storage, recipe_models(recipe) if models is None else models, dry=True) as draft:
        plan, states = draft.plan, Ledger(storage, draft.plan).states()
        pending, forecaster = pending_in(states), Forecaster(recipe, draft)
        to_encode, new_media, rewritten = Counter[str](), array("Q"), {}
        for name in pending:
            forecast = forecaster.shard(name)
            to_encode += forecast.to_encode
            new_media.extend(map(hash64, forecast.new_media))
            rewritten[name] = _rewritten(draft, states[name], forecast)
        rates = bytes_per_row(recipe, draft, states) if pending else {}
        built = sum(receipt.bytes for state in states.values() for receipt in state.fresh.values())
        planned = sum(file.size for file in plan.stored_files()) + _plan_bytes(draft)
        up_to_date = is_published(recipe, storage, plan, states)
        reasons = describe_changes(draft, pending, np.frombuffer(new_media, np.uint64))
        return Status(
            rows=plan.rows,
            shards=len(plan.shards),
            texts_to_encode=to_encode["texts"],
            media_to_encode=to_encode["media"],
            estimated_bytes=built + planned + _stage_bytes(plan, pending, rates),
            bytes_to_write=_plan_bytes(draft) + _stage_bytes(plan, rewritten, rates),
            free_bytes=storage.free_bytes(),
            up_to_date=up_to_date,
            reasons=reasons or ([] if up_to_date else ["every shard is built, but publishing or tidying up is due"]),
            pending=pending,
        )


def check_recipe(recipe: Recipe, models: Models) -> None:
    """Refuse a wrong recipe before the output is touched."""
    check_output(recipe)
    storage = output_of(recipe)
    require_own_folder(storage)
    if not storage.names("work"):
        next(read_rows(recipe))
        Locator(recipe)
        identify(recipe, storage, models, None)
        if isinstance(video := models.get("video"), VideoModel) and is_hook(video.settings.model):
            load_hook(video.settings.model, video.folder)


def make_plan(recipe: Recipe, models: Models) -> Planned:
    """Read the source and store the plan, unless the build that it asks for cannot fit on the disk."""
    start, storage = time.perf_counter(), output_of(recipe)
    require_own_folder(storage)
    with storage.lock(PLAN_LOCK), drafting(recipe, storage, models) as draft:
        states = Ledger(storage, draft.plan, restamp=True).states()
        _require_room(recipe, draft, states)
        return Planned(store_plan(draft), states, time.perf_counter() - start)


def _rewritten(draft: Draft, state: ShardState, forecast: ShardForecast) -> set[str]:
    """The shard's stale stages that would write their result again."""
    same_settings = draft.previous is not None and draft.previous.settings == draft.plan.settings
    if forecast.same_rows and same_settings and all(name == RAW or why == WAITING for name, why in state.stale.items()):
        return set()
    return set(state.stale) - forecast.same_parts


def _plan_bytes(draft: Draft) -> int:
    scan, unwritten = draft.scan, sum(shard.rows for shard in draft.plan.shards if not shard.files)
    return round(scan.table_bytes * unwritten / len(scan)) if scan else 0


def _stage_bytes(plan: Plan, due: Mapping[str, Collection[str]], rates: Mapping[str, float]) -> int:
    return round(sum(plan.by_name[name].rows * rates[stage] for name, stages in due.items() for stage in stages))


def _require_room(recipe: Recipe, draft: Draft, states: Mapping[str, ShardState]) -> None:
    pending = pending_in(states)
    if not pending or draft.storage.free_bytes() is None:
        return
    remove_leftovers(draft.storage, draft.previous, pending)
    free = draft.storage.free_bytes() or 0
    rates = bytes_per_row(recipe, draft, states)
    if _plan_bytes(draft) + _stage_bytes(draft.plan, pending, rates) <= free:
        return
    # Only now is it worth reading files to learn which parts and shards would stay.
    forecaster = Forecaster(recipe, draft)
    rewritten = {name: _rewritten(draft, states[name], forecaster.shard(name)) for name in pending}
    needed = _plan_bytes(draft) + _stage_bytes(draft.plan, rewritten, rates)
    if needed > free:
        raise BuildError(
            f"Not enough disk space: the build needs about {readable_size(needed)}, and {draft.storage.url()} has "
            f"{readable_size(free)} free. Free some space, or set `output` to a larger disk. Nothing was changed."
        )
