"""What asks for a new plan: the recipe's schedule, its watch on the source, and its upstream asset."""

import time
from functools import partial

import dagster as dg

from mm_assets.engine.freshness import Freshness
from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.engine.plan import read_plan
from mm_assets.engine.running import output_of
from mm_assets.errors import MMAssetsError
from mm_assets.fingerprints import fingerprint
from mm_assets.orchestration import internals
from mm_assets.orchestration.finishing import BUSY, finish_sensor, is_under_way
from mm_assets.orchestration.jobs import Jobs
from mm_assets.orchestration.names import PLAN_TAG, RECIPE_TAG, Names
from mm_assets.orchestration.resources import encoder_keys, models_of
from mm_assets.orchestration.runs import is_command_line
from mm_assets.planning.drafting import drafting
from mm_assets.publishing.dataset import is_published
from mm_assets.recipe import Recipe

_RUNNING = dg.DefaultSensorStatus.RUNNING
_HANDOVER_SECONDS = 120


def recipe_sensors(pipeline: Pipeline, jobs: Jobs) -> list[dg.SensorDefinition]:
    watching = [_watch_sensor(pipeline, jobs)] if pipeline.recipe.watch else []
    upstream = [_upstream_sensor(pipeline, jobs)] if pipeline.recipe.source.asset else []
    return [finish_sensor(pipeline, jobs), *watching, *upstream]


def recipe_schedules(pipeline: Pipeline, jobs: Jobs) -> list[dg.ScheduleDefinition]:
    if pipeline.recipe.schedule is None:
        return []

    @dg.schedule(
        name=Names(pipeline.recipe).of("schedule"),
        description="Plans again; the finishing sensor then builds whatever is out of date.",
        cron_schedule=pipeline.recipe.schedule.cron,
        execution_timezone=pipeline.recipe.schedule.timezone,
        job=jobs.plan,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def rebuild(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return BUSY if _is_busy(context.instance, pipeline) else dg.RunRequest()

    return [rebuild]


def _is_busy(instance: dg.DagsterInstance, pipeline: Pipeline) -> bool:
    if is_under_way(instance, pipeline):
        return True
    # Between two runs of one build, none is under way until the finishing sensor's next tick.
    for record in instance.get_run_records(dg.RunsFilter(tags={RECIPE_TAG: pipeline.recipe.name}), limit=1):
        run, storage = record.dagster_run, output_of(pipeline.recipe)
        hands_over = (
            PLAN_TAG in run.tags or run.job_name == Names(pipeline.recipe).of("build")
        ) and not is_command_line(run)
        recent = time.time() - (record.end_time or 0) < _HANDOVER_SECONDS
        if hands_over and recent and run.is_success and (plan := read_plan(storage)):
            return not is_published(pipeline, storage, plan, Freshness(storage, pipeline, plan).states())
    return False


def _change(pipeline: Pipeline, models: Models) -> str:
    """A fingerprint of the plan that would be made now; empty if that is the stored one. Reads no media."""
    with drafting(pipeline, output_of(pipeline.recipe), models, dry=True) as draft:
        before, now = (plan and fingerprint(plan.work, plan.listing) for plan in (draft.previous, draft.plan))
    return "" if now == before else str(now)


def _watch_sensor(pipeline: Pipeline, jobs: Jobs) -> dg.SensorDefinition:
    @dg.sensor(
        name=Names(pipeline.recipe).of("watch"),
        description="Plans again when the table, a media file or a model has changed.",
        job=jobs.plan,
        minimum_interval_seconds=30,
        default_status=_RUNNING,
        required_resource_keys=set(encoder_keys(pipeline).values()),
    )
    def watch(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if _is_busy(context.instance, pipeline):
            return BUSY
        try:
            change = _change(pipeline, models_of(pipeline, partial(getattr, context.resources)))
        except MMAssetsError as error:
            return dg.SkipReason(str(error))
        # Once for each change: a plan that fails, or a recipe that was edited but not reloaded, must not loop.
        if change and change == context.cursor:
            return dg.SkipReason("A plan has been asked for since this change.")
        context.update_cursor(change or "unchanged")
        return dg.RunRequest() if change else dg.SkipReason("Nothing has changed.")

    return watch


def _upstream_sensor(pipeline: Pipeline, jobs: Jobs) -> dg.SensorDefinition:
    upstream = dg.AssetKey(list(pipeline.recipe.source.asset or ()))

    @dg.sensor(
        name=Names(pipeline.recipe).of("upstream"),
        description=f"Plans again when {upstream.to_user_string()} is materialized.",
        job=jobs.plan,
        minimum_interval_seconds=10,
        default_status=_RUNNING,
    )
    def on_upstream(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        table = internals.latest(context.instance, upstream)
        if table is None or context.cursor == str(table.storage_id):
            return dg.SkipReason("The table has not been materialized anew.")
        # The cursor stays, so a table that arrives during a build is built after it.
        if _is_busy(context.instance, pipeline):
            return BUSY
        context.update_cursor(str(table.storage_id))
        if _has_planned_since(context.instance, pipeline.recipe, table):
            return dg.SkipReason("The latest plan has read this table.")
        return dg.RunRequest()

    return on_upstream


def _has_planned_since(instance: dg.DagsterInstance, recipe: Recipe, table: dg.EventLogRecord) -> bool:
    plan = internals.latest(instance, Names(recipe).asset("plan"))
    planner = instance.get_run_record_by_id(plan.run_id) if plan else None
    if planner is None:
        return False
    return planner.dagster_run.run_id == table.run_id or (planner.start_time or 0) > table.timestamp
