"""The sensor that finishes what a run of single assets has left: a plan that is not built, or shards not published."""

from itertools import takewhile

import dagster as dg

from mm_assets.engine.freshness import Freshness, pending_in
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan, read_plan
from mm_assets.engine.running import is_building, output_of
from mm_assets.orchestration import internals
from mm_assets.orchestration.history import States, catch_up, register_shards
from mm_assets.orchestration.jobs import Jobs
from mm_assets.orchestration.names import PLAN_TAG, Names
from mm_assets.orchestration.runs import is_running, latest_runs, planner_of
from mm_assets.publishing.dataset import is_published
from mm_assets.recipe import Recipe

BUSY = dg.SkipReason("A build of this recipe is under way.")

# A tick is cut off after a minute.
_HISTORY_SECONDS = 15
_MOST_RUNS = 500


def is_under_way(instance: dg.DagsterInstance, pipeline: Pipeline) -> bool:
    """A run or backfill on this instance, or a whole build on any."""
    storage = output_of(pipeline.recipe)
    return is_running(instance, pipeline) or bool(storage.names("work") and is_building(storage))


def offer_first_shard(instance: dg.DagsterInstance, recipe: Recipe) -> None:
    """The UI refuses "Materialize all" until there is a partition to choose, and only `plan` knows the real ones."""
    partitions = Names(recipe).of("shards")
    if not instance.get_dynamic_partitions(partitions):
        instance.add_dynamic_partitions(partitions, ["val-00000" if recipe.validation == 1 else "train-00000"])


def finish_sensor(pipeline: Pipeline, jobs: Jobs) -> dg.SensorDefinition:
    """Its cursor is the last run after which it has looked at the output."""
    recipe = pipeline.recipe

    @dg.sensor(
        name=Names(recipe).of("finish"),
        description="Builds a plan that was materialized alone, and publishes once the last shard is materialized.",
        jobs=[jobs.finish, jobs.publish],
        # The daemon looks every five seconds, and at five would pass over every other turn.
        minimum_interval_seconds=3,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def finish(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        instance, storage = context.instance, output_of(recipe)
        if is_running(instance, pipeline):
            return BUSY
        offer_first_shard(instance, recipe)
        if all(record.dagster_run.run_id == context.cursor for record in latest_runs(instance, recipe, 1)):
            return dg.SkipReason("No run has ended since the last look.")
        if is_under_way(instance, pipeline):
            return BUSY
        last, *earlier = (record.dagster_run for record in latest_runs(instance, recipe, _MOST_RUNS))
        ended = [last, *takewhile(lambda run: run.run_id != context.cursor, earlier)]
        if (plan := read_plan(storage)) is None:
            return dg.SensorResult([], "There is no plan.", last.run_id)
        register_shards(instance, pipeline, plan)
        states = Freshness(storage, pipeline, plan).states()
        if request := _next_run(instance, pipeline, jobs, plan, states, ended):
            return dg.SensorResult([request], cursor=last.run_id)
        caught_up = catch_up(instance, last, pipeline, plan, states, _HISTORY_SECONDS)
        return dg.SensorResult([], "Nothing is left to launch.", last.run_id if caught_up else None)

    return finish


def _next_run(
    instance: dg.DagsterInstance, pipeline: Pipeline, jobs: Jobs, plan: Plan, states: States, ended: list[dg.DagsterRun]
) -> dg.RunRequest | None:
    """What the runs that have `ended` since the last look, the latest first, have left to do.

    No run follows one that the sensor has launched, so nothing can loop.
    """
    if is_published(pipeline, output_of(pipeline.recipe), plan, states):
        return None
    is_built, tags = not pending_in(states), {PLAN_TAG: plan.token}
    planner = planner_of(instance, pipeline.recipe, plan)
    if (
        planner
        and planner.job_name != jobs.build.name
        and any(run.run_id == planner.run_id or run.parent_run_id for run in ended)
        and not instance.get_run_ids(dg.RunsFilter(tags=tags))
        and _went_well(instance, planner)
    ):
        return dg.RunRequest(plan.token, job_name=(jobs.publish if is_built else jobs.finish).name, tags=tags)
    publishers = (jobs.build.name, jobs.finish.name, jobs.publish.name)
    for run in takewhile(lambda run: run.job_name not in publishers, ended):
        has_only_checks = run.asset_check_selection and not run.asset_selection
        if is_built and run.is_success and not has_only_checks:
            return dg.RunRequest(run.run_id, job_name=jobs.publish.name, tags=tags)
    return None


def _went_well(instance: dg.DagsterInstance, planner: dg.DagsterRun) -> bool:
    """Not if the run or its backfill failed or was cancelled, unless what failed was executed again with success."""
    runs = [planner]
    if backfill := planner.tags.get(internals.BACKFILL_TAG):
        if internals.was_cancelled(instance, backfill):
            return False
        runs += instance.get_runs(dg.RunsFilter(tags={internals.BACKFILL_TAG: backfill}))

    def was_repeated_well(run: dg.DagsterRun) -> bool:
        attempts = dg.RunsFilter(tags={internals.ROOT_RUN_TAG: run.root_run_id or run.run_id})
        return any(latest.is_success for latest in instance.get_runs(attempts, limit=1))

    return all(run.is_success or was_repeated_well(run) for run in runs)
