"""What launches runs: the sensor that finishes a plan, and the schedule and sensors that ask for a new one."""

import json
import time
from collections.abc import Mapping
from typing import Any

import dagster as dg

from mm_assets.errors import MMAssetsError
from mm_assets.orchestration.jobs import Jobs
from mm_assets.orchestration.names import DRIVER_TAG, PLAN_TAG, RECIPE_TAG, Names
from mm_assets.orchestration.resources import encoder_keys, models_of
from mm_assets.orchestration.runs import SHARDS_PER_RUN, is_running, shard_ranges
from mm_assets.recipe import Recipe
from mm_assets.stages.dataset import is_published
from mm_assets.stages.ledger import NEW, Ledger, ShardState, pending_in
from mm_assets.stages.plans import read_plan
from mm_assets.stages.running import is_building, output_of
from mm_assets.stages.stage import RAW
from mm_assets.stages.status import source_has_changed

_RUNNING = dg.DefaultSensorStatus.RUNNING
_BUSY = dg.SkipReason("A build of this recipe is under way.")
# Each of the daemon's runs loads its models anew, which is worth passing over this many shards that are up to date.
_GAP = 32
_HANDOVER_SECONDS = 120
_STEPS = ("read", "encode", "publish", "done")


def recipe_sensors(recipe: Recipe, jobs: Jobs) -> list[dg.SensorDefinition]:
    watching = [_watch_sensor(recipe, jobs)] if recipe.watch else []
    upstream = [_upstream_sensor(recipe, jobs)] if recipe.source.asset else []
    return [_finish_sensor(recipe, jobs), *watching, *upstream]


def recipe_schedules(recipe: Recipe, jobs: Jobs) -> list[dg.ScheduleDefinition]:
    if recipe.schedule is None:
        return []

    @dg.schedule(
        name=Names(recipe).of("schedule"),
        description="Plans again; the finishing sensor then builds whatever is out of date.",
        cron_schedule=recipe.schedule.cron,
        execution_timezone=recipe.schedule.timezone,
        job=jobs.plan,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def rebuild(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return _BUSY if _is_busy(context.instance, recipe) else dg.RunRequest()

    return [rebuild]


def _latest(instance: dg.DagsterInstance, asset: dg.AssetKey) -> dg.EventLogRecord | None:
    return next(iter(instance.fetch_materializations(asset, limit=1).records), None)


def _finish_sensor(recipe: Recipe, jobs: Jobs) -> dg.SensorDefinition:
    names = Names(recipe)

    @dg.sensor(
        name=names.of("finish"),
        description="After `plan` is materialized, builds the shards that are out of date and publishes, once.",
        jobs=[jobs.shards, jobs.publish],
        minimum_interval_seconds=5,
        default_status=_RUNNING,
    )
    def finish(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        instance, record = context.instance, _latest(context.instance, names.asset("plan"))
        if (
            record is None
            or record.asset_materialization is None
            or "token" not in record.asset_materialization.metadata
        ):
            return dg.SkipReason("No plan has been materialized.")
        token = str(record.asset_materialization.metadata["token"].value)
        step = json.loads(context.cursor or "{}").get(token, _STEPS[0])
        if step == "done":
            return dg.SkipReason("The latest plan has been dealt with.")
        if is_running(instance, names):
            return _BUSY
        planner = instance.get_run_by_id(record.run_id)
        runs = instance.get_runs(dg.RunsFilter(tags={PLAN_TAG: token}))
        requests: list[dg.RunRequest] = []
        if (planner and DRIVER_TAG in planner.tags) or not all(run.is_success for run in runs):
            step = "done"
        else:
            requests, step = _next_runs(instance, recipe, jobs, token, step)
        cursor = json.dumps({token: step})
        return dg.SensorResult(requests, None if requests else "Nothing is left to launch.", cursor)

    return finish


def _next_runs(
    instance: dg.DagsterInstance, recipe: Recipe, jobs: Jobs, token: str, step: str
) -> tuple[list[dg.RunRequest], str]:
    """The runs of the first step, from `step` on, that has any; and the step after it."""
    names, storage, tags = Names(recipe), output_of(recipe), {PLAN_TAG: token}
    plan = read_plan(storage)
    if plan is None or plan.token != token:
        return [], "done"
    states = Ledger(storage, plan).states()
    if not pending_in(states):
        if is_published(recipe, storage, plan, states):
            return [], "done"
        return [dg.RunRequest(f"{token}/publish", job_name=jobs.publish.name, tags=tags)], "done"
    if step == "publish":
        return [], "done"
    order = instance.get_dynamic_partitions(names.of("shards"))
    requests = [
        dg.RunRequest(
            f"{token}/{step}/{shards.first}",
            job_name=jobs.shards.name,
            asset_selection=shards.selection(names),
            tags=tags | shards.tags,
        )
        for shards in shard_ranges(order, _due(states, step), SHARDS_PER_RUN, _GAP)
    ]
    return requests, _STEPS[_STEPS.index(step) + 1]


def _due(states: Mapping[str, ShardState], step: str) -> dict[str, Any]:
    """Built shards have their files read first: if those were only touched, no encoding run is launched at all."""
    pending = pending_in(states)
    doubtful = {name: [RAW] for name, stale in pending.items() if stale.get(RAW, NEW) != NEW}
    return doubtful if step == "read" and doubtful else pending


def _is_busy(instance: dg.DagsterInstance, recipe: Recipe) -> bool:
    storage = output_of(recipe)
    if is_running(instance, Names(recipe)) or is_building(storage):
        return True
    # Between two runs of one build, none is under way until the finishing sensor's next tick.
    for record in instance.get_run_records(dg.RunsFilter(tags={RECIPE_TAG: recipe.name}), limit=1):
        run, plan = record.dagster_run, read_plan(storage)
        recent = time.time() - (record.end_time or 0) < _HANDOVER_SECONDS
        if plan and recent and run.is_success and DRIVER_TAG not in run.tags:
            return not is_published(recipe, storage, plan, Ledger(storage, plan).states())
    return False


def _watch_sensor(recipe: Recipe, jobs: Jobs) -> dg.SensorDefinition:
    @dg.sensor(
        name=Names(recipe).of("watch"),
        description="Plans again when the table, a media file or a model has changed.",
        job=jobs.plan,
        minimum_interval_seconds=30,
        default_status=_RUNNING,
        required_resource_keys=encoder_keys(recipe),
    )
    def watch(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if _is_busy(context.instance, recipe):
            return _BUSY
        try:
            changed = source_has_changed(recipe, models_of(recipe, context.resources))
        except MMAssetsError as error:
            return dg.SkipReason(str(error))
        return dg.RunRequest() if changed else dg.SkipReason("Nothing has changed.")

    return watch


def _upstream_sensor(recipe: Recipe, jobs: Jobs) -> dg.SensorDefinition:
    upstream = dg.AssetKey(list(recipe.source.asset or ()))

    @dg.sensor(
        name=Names(recipe).of("upstream"),
        description=f"Plans again when {upstream.to_user_string()} is materialized.",
        job=jobs.plan,
        minimum_interval_seconds=10,
        default_status=_RUNNING,
    )
    def on_upstream(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        table, plan = (_latest(context.instance, key) for key in (upstream, Names(recipe).asset("plan")))
        if table is None or context.cursor == str(table.storage_id):
            return dg.SkipReason("The table has not been materialized anew.")
        # The cursor stays, so a table that arrives during a build is built after it.
        if _is_busy(context.instance, recipe):
            return _BUSY
        context.update_cursor(str(table.storage_id))
        if plan and plan.run_id == table.run_id != "":
            return dg.SkipReason("The run that made the table has planned too.")
        return dg.RunRequest()

    return on_upstream
