"""A whole build with the stages called directly: what Dagster's runs come to, without their history."""

from __future__ import annotations

import time

from mm_assets.compute.inline import InlineRunner
from mm_assets.compute.protocol import Runner
from mm_assets.recipe import RecipeLike, as_recipe
from mm_assets.stages.dataset import is_published, publish
from mm_assets.stages.plan import Models, recipe_models
from mm_assets.stages.running import output_of, stage_call
from mm_assets.stages.status import make_plan
from mm_assets.stages.summary import BuildResult, Tally
from mm_assets.stages.tasks import TASKS


def build_directly(recipe: RecipeLike, models: Models | None = None, runner: Runner | None = None) -> BuildResult:
    start, recipe, tally = time.perf_counter(), as_recipe(recipe), Tally()
    storage, models = output_of(recipe), {**recipe_models(recipe), **(models or {})}
    planned = make_plan(recipe, models)
    tally.planned(planned.plan, planned.pending)
    for stage in TASKS[recipe.task].values():
        if shards := [shard for shard, stale in tally.pending.items() if stage.name in stale]:
            call = stage_call(recipe, stage, models[stage.encoder] if stage.encoder else None)
            for receipt in (runner or InlineRunner()).run(call, shards):
                tally.finished(receipt)
    if not is_published(recipe, storage, planned.plan, planned.states):
        publish(recipe, storage)
    return tally.result(storage, time.perf_counter() - start)
