"""A whole build in this process: the jobs that the sensors would launch, one after another."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dagster as dg

from mm_assets.compute.choice import runner_for, width_of
from mm_assets.compute.driver import Driver
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import SILENT, Listener
from mm_assets.engine.running import BUILD_LOCK, output_of
from mm_assets.errors import BuildError, Damaged
from mm_assets.fingerprints import fingerprint
from mm_assets.orchestration.databases import kept_open
from mm_assets.orchestration.driving import Driving
from mm_assets.orchestration.factory import recipe_definitions, with_other_resources
from mm_assets.orchestration.instance import open_instance
from mm_assets.orchestration.jobs import whole_job
from mm_assets.orchestration.names import DRIVER_TAG, OUTPUT_TAG, PROCESS_TAG, Names
from mm_assets.orchestration.resources import compute_size, models_of, recipe_resources
from mm_assets.orchestration.runs import ShardRange, close_dead_runs, minding_the_pool, shard_ranges, this_process
from mm_assets.planning.refusals import check_recipe, leaving_no_output
from mm_assets.publishing.dataset import is_published
from mm_assets.publishing.record import published_warnings
from mm_assets.publishing.warnings import plan_warnings
from mm_assets.recipe import Recipe, RecipeLike, as_recipe
from mm_assets.recipe.model import Compute
from mm_assets.report.summary import BuildResult, Tally
from mm_assets.stages import graph
from mm_assets.storage import LockHeld, Storage, open_storage

# A run costs about as much as passing over this many shards that are up to date.
_GAP = 4
# Dagster writes an event for each shard and stage before a run starts, and nothing is encoded meanwhile. But the
# workers wait for one another at the end of each step, so a run has many shards for each.
_SHARDS_PER_RUN, _SHARDS_PER_WORKER = 128, 32
_MOST_DAMAGE = 20
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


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
    check_recipe(pipeline, models_of(pipeline, recipe_resources(pipeline, given).__getitem__))
    with ExitStack() as held:
        held.enter_context(leaving_no_output(recipe))
        held.enter_context(_only_build(storage, BUILD_LOCK, f"of {storage.url()}", listener))
        if instance is None:
            instance = held.enter_context(open_instance())
            held.enter_context(kept_open(instance))
        # Dagster knows a recipe's shards by its name, so two recipes of one name would delete each other's.
        shared = open_storage(Path(instance.root_directory, "mm-assets"))
        held.enter_context(_only_build(shared, Names(recipe).group, f"of a recipe named {recipe.name}", listener))
        close_dead_runs(instance, locked=_output_tag(recipe))
        held.enter_context(minding_the_pool(instance, listener))
        while True:
            try:
                plan = _run_jobs(pipeline, given, instance, Listener(tally, listener), retry)
                return tally.result(storage, time.perf_counter() - start, plan, published_warnings(storage))
            except Damaged as error:
                if str(error) in damage or len(damage) >= _MOST_DAMAGE:
                    raise
                damage.add(str(error))
                listener.note(f"{str(error).partition('. Build again')[0]}. Planning again, to have it made anew.")


def _run_jobs(
    pipeline: Pipeline, given: Mapping[str, Any], instance: dg.DagsterInstance, listener: Listener, retry: bool
) -> Plan:
    recipe, names, command = pipeline.recipe, Names(pipeline.recipe), Driving(retry=retry)
    definitions = with_other_resources([recipe_definitions(pipeline, given, {}, "gpu", command)], given)
    run = _Launcher(recipe, definitions, instance)

    run("build")
    assert command.planned
    plan, pending = command.planned.plan, command.planned.pending
    order = instance.get_dynamic_partitions(names.of("shards"))
    due = {shard: pending[shard] for shard in order if shard in pending}
    compute = compute_size(recipe, recipe_resources(pipeline, given)[names.of("compute")])
    warnings = plan_warnings(pipeline, plan) if due else []
    with Driver(pipeline, plan, due, listener) as command.driver:
        for phase in command.driver.phases(lambda: run(whole_job(pipeline))):
            while warnings:
                listener.note(f"Warning: {warnings.pop(0)}")
            # Dagster takes a while to set a run up. A compute resource of the caller's is ready only within one.
            if phase and not {"compute", names.of("compute")}.intersection(given):
                command.driver.start(runner_for(recipe.compute))
            for wave in command.driver.waves(width_of(compute)) if phase else ():
                for shards in shard_ranges(order, wave, _run_size(compute, len(wave)), _GAP):
                    run("build_shards", shards)
    unpublished = pending or not is_published(pipeline, output_of(recipe), plan, command.planned.states)
    if unpublished and not run("publish").get_asset_materialization_events():
        raise BuildError("The plan or a shard was changed by someone else during the build. Build again.")
    return plan


def _run_size(compute: Compute, shards: int) -> int:
    # On Ray, each step starts its workers and loads their models anew.
    if compute.kind == "ray" or shards <= _SHARDS_PER_RUN:
        return shards
    return max(_SHARDS_PER_RUN, _SHARDS_PER_WORKER * width_of(compute))


def _output_tag(recipe: Recipe) -> str:
    return fingerprint(output_of(recipe).url())


@contextmanager
def _only_build(storage: Storage, lock: str, whose: str, listener: Listener) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(storage.lock(lock, wait=False))
        except LockHeld:
            listener.note(f"Waiting for another build {whose} to finish.")
            held.enter_context(storage.lock(lock))
        yield


class _Launcher:
    def __init__(self, recipe: Recipe, definitions: dg.Definitions, instance: dg.DagsterInstance) -> None:
        self._names, self._definitions, self._instance = Names(recipe), definitions, instance

    def __call__(self, job: str, shards: ShardRange | None = None) -> dg.ExecuteInProcessResult:
        tags = {DRIVER_TAG: "command line", PROCESS_TAG: this_process(), OUTPUT_TAG: _output_tag(self._names.recipe)}
        tags |= shards.tags if shards else {}
        try:
            result = self._definitions.resolve_job_def(self._names.of(job)).execute_in_process(
                _QUIET, self._instance, tags=tags, asset_selection=shards.selection(self._names) if shards else None
            )
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
        if not result.success:
            raise BuildError(f"Dagster's run {result.run_id} was stopped. Build again to go on from where it was.")
        return result
