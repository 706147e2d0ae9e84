"""A whole build in this process: the jobs that the sensors would launch, one after another."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import dagster as dg

from mm_assets.compute.ahead import in_waves
from mm_assets.compute.choice import runner_for, width_of
from mm_assets.compute.session import one_command
from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.orchestration.databases import kept_open
from mm_assets.orchestration.factory import build_definitions
from mm_assets.orchestration.instance import open_instance
from mm_assets.orchestration.names import DRIVER_TAG, OUTPUT_TAG, PROCESS_TAG, Names
from mm_assets.orchestration.resources import as_model, compute_size, recipe_resources
from mm_assets.orchestration.runs import ShardRange, close_dead_runs, minding_the_pool, shard_ranges, this_process
from mm_assets.recipe import Recipe, RecipeLike, as_recipe
from mm_assets.recipe.model import Compute
from mm_assets.stages.dataset import is_published
from mm_assets.stages.ledger import Ledger
from mm_assets.stages.plan import recipe_models
from mm_assets.stages.plans import require_plan
from mm_assets.stages.progress import listeners, listening
from mm_assets.stages.refusals import check_recipe
from mm_assets.stages.running import BUILD_LOCK, StageCall, output_of
from mm_assets.stages.stage import RAW
from mm_assets.stages.summary import BuildResult, Tally
from mm_assets.storage import LockHeld, Storage

# A run costs about as much as passing over this many shards that are up to date.
_GAP = 4
# Dagster writes an event for each shard and stage before a run starts, and nothing is encoded meanwhile. But the
# workers wait for one another at the end of each step, so a run has many shards for each.
_SHARDS_PER_RUN, _SHARDS_PER_WORKER = 128, 32
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def build(
    recipe: RecipeLike,
    *,
    resources: Mapping[str, Any] | None = None,
    instance: dg.DagsterInstance | None = None,
    limit: int | None = None,
) -> BuildResult:
    """Bring the recipe's dataset up to date. Raises an `MMAssetsError` that names the cause and the fix.

    `resources` are those of `build_definitions`. The history goes to `instance`; by default to that in
    `$DAGSTER_HOME`, or else in `.dagster/`. `limit` makes a trial of so many rows, beside the output.
    It builds the whole dataset whatever `RANK` says: only the command line makes a process a rank.
    """
    start, recipe, tally = time.perf_counter(), as_recipe(recipe), Tally()
    if limit is not None:
        recipe = recipe.trial(limit)
    names, storage = Names(recipe), output_of(recipe)
    chosen = recipe_resources(recipe, resources or {})
    check_recipe(
        recipe, {role: as_model(recipe, chosen[names.of(f"{role}_encoder")]) for role in recipe_models(recipe)}
    )
    with ExitStack() as held:
        held.enter_context(listening(tally))
        held.enter_context(_only_build(storage))
        if instance is None:
            instance = held.enter_context(open_instance())
            held.enter_context(kept_open(instance))
        close_dead_runs(instance, locked=_output_tag(recipe))
        held.enter_context(minding_the_pool(instance))
        run = _Launcher(recipe, build_definitions(recipe, resources), instance)

        run("build")
        order = instance.get_dynamic_partitions(names.of("shards"))
        plan, compute = require_plan(storage), compute_size(recipe, chosen[names.of("compute")])
        with one_command(), in_waves(plan, order, tally.pending, lambda: width_of(compute)) as waves:
            # Dagster takes a while to set a run up. A compute resource of the caller's is ready only within one.
            if not {"compute", names.of("compute")}.intersection(resources or ()) and tally.pending:
                runner_for(recipe.compute).start(StageCall(recipe, plan, RAW))
            for wave in waves:
                for shards in shard_ranges(order, wave, _run_size(compute, len(wave)), _GAP):
                    run("build_shards", shards)
        due = tally.pending or not is_published(recipe, storage, plan, Ledger(storage, plan).states())
        if due and not run("publish").get_asset_materialization_events():
            raise BuildError("The plan or a shard was changed by someone else during the build. Build again.")
        return tally.result(storage, time.perf_counter() - start)


def _run_size(compute: Compute, shards: int) -> int:
    # On Ray, each step starts its workers and loads their models anew.
    if compute.kind == "ray" or shards <= _SHARDS_PER_RUN:
        return shards
    return max(_SHARDS_PER_RUN, _SHARDS_PER_WORKER * width_of(compute))


def _output_tag(recipe: Recipe) -> str:
    return fingerprint(output_of(recipe).url())


@contextmanager
def _only_build(storage: Storage) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(storage.lock(BUILD_LOCK, wait=False))
        except LockHeld:
            for listener in listeners():
                listener.note(f"Waiting for another build of {storage.url()} to finish.")
            held.enter_context(storage.lock(BUILD_LOCK))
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
