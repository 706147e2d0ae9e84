"""What launches a build: the recipe's schedule, its watch on the source, and its upstream asset."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import dagster as dg

from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.engine.running import output_of
from mm_assets.errors import MMAssetsError
from mm_assets.fingerprints import fingerprint
from mm_assets.orchestration import internals
from mm_assets.orchestration.finishing import BUSY, finish_sensor, is_under_way
from mm_assets.orchestration.jobs import Jobs
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.resources import encoder_keys, models_of
from mm_assets.orchestration.runs import latest_runs
from mm_assets.planning.drafting import drafting
from mm_assets.recipe import Recipe

_RUNNING = dg.DefaultSensorStatus.RUNNING
# Dagster cuts a tick off after a minute. A source that takes longer than this to read is left to a run.
_LOOK_SECONDS = 20.0
# After such a run, the sensor waits so many times as long as the reading takes.
_PAUSE = 10
_LAUNCHED = "launched at "


def recipe_sensors(pipeline: Pipeline, jobs: Jobs) -> list[dg.SensorDefinition]:
    watching = [_watch_sensor(pipeline, jobs)] if pipeline.recipe.watch else []
    upstream = [_upstream_sensor(pipeline, jobs)] if pipeline.recipe.source.asset else []
    return [finish_sensor(pipeline, jobs), *watching, *upstream]


def recipe_schedules(pipeline: Pipeline, jobs: Jobs) -> list[dg.ScheduleDefinition]:
    if pipeline.recipe.schedule is None:
        return []

    @dg.schedule(
        name=Names(pipeline.recipe).of("schedule"),
        description="Builds whatever is out of date, and publishes.",
        cron_schedule=pipeline.recipe.schedule.cron,
        execution_timezone=pipeline.recipe.schedule.timezone,
        job=jobs.build,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def rebuild(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return BUSY if is_under_way(context.instance, pipeline) else dg.RunRequest()

    return [rebuild]


def _change(pipeline: Pipeline, models: Models) -> str:
    """A fingerprint of the plan that would be made now; empty if that is the stored one. Reads no media."""
    with drafting(pipeline, output_of(pipeline.recipe), models, dry=True) as draft:
        before, now = (plan and fingerprint(plan.work, plan.listing) for plan in (draft.previous, draft.plan))
    return "" if now == before else str(now)


def _planning_seconds(instance: dg.DagsterInstance, recipe: Recipe) -> float:
    seconds = internals.shown(internals.latest(instance, Names(recipe).asset("plan")), "seconds")
    return seconds if isinstance(seconds, float) else 0.0


def _within(seconds: float, look: Callable[[], str]) -> str | None:
    """None if it takes longer. The thread is then left to end by itself, and keeps no process alive."""
    result = Future[str]()

    def run() -> None:
        try:
            result.set_result(look())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="watch", daemon=True)
    thread.start()
    thread.join(seconds)
    return result.result() if result.done() else None


def _watch_sensor(pipeline: Pipeline, jobs: Jobs) -> dg.SensorDefinition:
    @dg.sensor(
        name=Names(pipeline.recipe).of("watch"),
        description="Builds when the table, a media file or a model has changed.",
        job=jobs.build,
        minimum_interval_seconds=30,
        default_status=_RUNNING,
        required_resource_keys=set(encoder_keys(pipeline).values()),
    )
    def watch(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if is_under_way(context.instance, pipeline):
            return BUSY
        took, cursor = _planning_seconds(context.instance, pipeline.recipe), context.cursor or ""
        if cursor.startswith(_LAUNCHED):
            ends = (run.end_time or 0 for run in latest_runs(context.instance, pipeline.recipe, 1))
            since = max([float(cursor.removeprefix(_LAUNCHED)), *ends])
            wait = since + _PAUSE * max(took, _LOOK_SECONDS) - time.time()
            if wait > 0:
                return dg.SkipReason(f"The source is large, so it is read again in {wait / 60:.0f} min.")
        try:
            look = partial(_change, pipeline, models_of(pipeline, partial(getattr, context.resources)))
            change = None if took > _LOOK_SECONDS else _within(_LOOK_SECONDS, look)
        except MMAssetsError as error:
            return dg.SkipReason(str(error))
        if change is None:
            context.update_cursor(f"{_LAUNCHED}{time.time()}")
            return dg.RunRequest()
        # Once for each change: a plan that fails, or a recipe that was edited but not reloaded, must not loop.
        if change and change == context.cursor:
            return dg.SkipReason("A build has been launched since this change.")
        context.update_cursor(change or "unchanged")
        return dg.RunRequest() if change else dg.SkipReason("Nothing has changed.")

    return watch


def _upstream_sensor(pipeline: Pipeline, jobs: Jobs) -> dg.SensorDefinition:
    upstream = dg.AssetKey(list(pipeline.recipe.source.asset or ()))

    @dg.sensor(
        name=Names(pipeline.recipe).of("upstream"),
        description=f"Builds when {upstream.to_user_string()} is materialized.",
        job=jobs.build,
        minimum_interval_seconds=10,
        default_status=_RUNNING,
    )
    def on_upstream(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        table = internals.latest(context.instance, upstream)
        if table is None or context.cursor == str(table.storage_id):
            return dg.SkipReason("The table has not been materialized anew.")
        # The cursor stays, so a table that arrives during a build is built after it.
        if is_under_way(context.instance, pipeline):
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
