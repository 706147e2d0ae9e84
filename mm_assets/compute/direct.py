"""A whole build with the stages called directly: what Dagster's runs come to, without their history."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from mm_assets.compute.ahead import in_waves
from mm_assets.compute.choice import runner_for, width_of
from mm_assets.compute.protocol import Runner
from mm_assets.compute.session import one_command
from mm_assets.recipe import Recipe, RecipeLike, as_recipe
from mm_assets.stages.dataset import is_published, publish
from mm_assets.stages.ledger import Pending
from mm_assets.stages.plan import Models, recipe_models
from mm_assets.stages.planning import make_plan
from mm_assets.stages.progress import listeners, listening
from mm_assets.stages.running import StageCall, output_of, stage_call
from mm_assets.stages.stage import RAW
from mm_assets.stages.summary import BuildResult, Tally
from mm_assets.stages.tasks import TASKS


def build_directly(recipe: RecipeLike, models: Models | None = None, runner: Runner | None = None) -> BuildResult:
    start, recipe, tally = time.perf_counter(), as_recipe(recipe), Tally()
    storage, models = output_of(recipe), {**recipe_models(recipe), **(models or {})}
    planned, settings = make_plan(recipe, models), recipe.compute
    with listening(tally):
        run_stages(
            runner or runner_for(settings), stage_calls(recipe, models), planned.pending, lambda: width_of(settings)
        )
    if not is_published(recipe, storage, planned.plan, planned.states):
        publish(recipe, storage)
    return tally.result(storage, time.perf_counter() - start)


def stage_calls(recipe: Recipe, models: Models) -> dict[str, StageCall]:
    stages = TASKS[recipe.task].items()
    return {name: stage_call(recipe, stage, models[stage.encoder] if stage.encoder else None) for name, stage in stages}


def run_stages(runner: Runner, calls: Mapping[str, StageCall], pending: Pending, width: Callable[[], int]) -> None:
    """Build what is pending. The receipts go to the listeners."""
    plan = calls[RAW].plan
    for listener in listeners():
        listener.planned(plan, pending)
    with one_command(), in_waves(plan, list(plan.by_name), pending, width) as waves:
        for wave in waves:
            for stage, call in calls.items():
                if shards := [shard for shard, stale in wave.items() if stage in stale]:
                    for listener in listeners():
                        listener.started(stage)
                    for receipt in runner.run(call, shards):
                        for listener in listeners():
                            listener.finished(receipt)
