"""A whole build in this process: the job that the UI and the schedule launch too."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import dagster as dg

from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import SILENT, Listener
from mm_assets.engine.running import BUILD_LOCK, output_of
from mm_assets.errors import BuildError, Damaged
from mm_assets.fingerprints import fingerprint
from mm_assets.orchestration.factory import with_other_resources
from mm_assets.orchestration.instance import open_instance
from mm_assets.orchestration.jobs import recipe_jobs
from mm_assets.orchestration.names import DRIVER_TAG, OUTPUT_TAG, PROCESS_TAG, Names
from mm_assets.orchestration.ops import Build, only_build
from mm_assets.orchestration.resources import models_of, recipe_resources
from mm_assets.orchestration.runs import close_dead_runs, minding_the_pool, this_process
from mm_assets.planning.refusals import check_recipe, leaving_no_output
from mm_assets.publishing.record import published_warnings
from mm_assets.recipe import Recipe, RecipeLike, as_recipe
from mm_assets.report.summary import BuildResult, Tally
from mm_assets.stages import graph
from mm_assets.storage import open_storage

_MOST_DAMAGE = 20
_QUIET: dict[str, Any] = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def build(
    recipe: RecipeLike,
    *,
    resources: Mapping[str, Any] | None = None,
    instance: dg.DagsterInstance | None = None,
    limit: int | None = None,
    listener: Listener = SILENT,
    retry: bool = False,
) -> BuildResult:
    """Bring the recipe's dataset up to date. Raises an `MMAssetsError` that names the cause and the fix.

    `resources` are those of `build_definitions`. The history goes to `instance`; by default to that in
    `$DAGSTER_HOME`, or else in `.dagster/`. `limit` makes a trial of so many rows, beside the output.
    `listener` hears of the progress. `retry` tries again every row that was set aside as faulty. The whole dataset is
    built whatever `RANK` says: only the command line makes a process a rank.
    """
    start, recipe, given = time.perf_counter(), as_recipe(recipe), resources or {}
    if limit is not None:
        recipe = recipe.trial(limit)
    pipeline, storage = graph.pipeline(recipe), output_of(recipe)
    tally, damage = Tally(pipeline), set[str]()
    listener = Listener(tally, listener)
    check_recipe(pipeline, models_of(pipeline, recipe_resources(pipeline, given).__getitem__))
    with ExitStack() as held:
        held.enter_context(leaving_no_output(recipe))
        held.enter_context(only_build(storage, BUILD_LOCK, f"of {storage.url()}", listener))
        if instance is None:
            instance = held.enter_context(open_instance())
        # Dagster knows a recipe's shards by its name, so two recipes of one name would delete each other's.
        shared = open_storage(Path(instance.root_directory, "mm-assets"))
        held.enter_context(only_build(shared, Names(recipe).group, f"of a recipe named {recipe.name}", listener))
        close_dead_runs(instance, locked=_output_tag(recipe))
        held.enter_context(minding_the_pool(instance, listener))
        while True:
            try:
                plan = _run_job(pipeline, given, instance, listener, retry)
                return tally.result(storage, time.perf_counter() - start, plan, published_warnings(storage))
            except Damaged as error:
                if str(error) in damage or len(damage) >= _MOST_DAMAGE:
                    raise
                damage.add(str(error))
                listener.note(f"{str(error).partition('. Build again')[0]}. Planning again, to have it made anew.")


def _run_job(
    pipeline: Pipeline, given: Mapping[str, Any], instance: dg.DagsterInstance, listener: Listener, retry: bool
) -> Plan:
    shared, recipe = Build(listener), pipeline.recipe
    job = recipe_jobs(pipeline, {}, "gpu", shared).build
    definitions = with_other_resources([dg.Definitions(jobs=[job], resources=recipe_resources(pipeline, given))], given)
    config = _QUIET | {"ops": {Names(recipe).asset("plan").to_python_identifier(): {"config": {"retry": retry}}}}
    tags = {DRIVER_TAG: "command line", PROCESS_TAG: this_process(), OUTPUT_TAG: _output_tag(recipe)}
    try:
        result = definitions.resolve_job_def(job.name).execute_in_process(config, instance, tags=tags)
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    if not result.success or shared.planned is None:
        raise BuildError(f"Dagster's run {result.run_id} was stopped. Build again to go on from where it was.")
    return shared.planned.plan


def _output_tag(recipe: Recipe) -> str:
    return fingerprint(output_of(recipe).url())
