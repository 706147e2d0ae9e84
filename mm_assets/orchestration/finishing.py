"""The sensor that finishes a plan which someone has materialized: it builds what is out of date, and publishes."""

import json

import dagster as dg

from mm_assets.engine.freshness import NEW, Freshness, pending_in
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan, read_plan
from mm_assets.engine.progress import Due
from mm_assets.engine.running import is_building, output_of
from mm_assets.engine.whole import decision_of, is_whole_due, next_phase
from mm_assets.fingerprints import fingerprint
from mm_assets.orchestration import internals
from mm_assets.orchestration.history import States, catch_up, register_shards
from mm_assets.orchestration.jobs import Jobs
from mm_assets.orchestration.names import PLAN_TAG, Names
from mm_assets.orchestration.runs import close_dead_runs, is_command_line, is_running, shard_ranges
from mm_assets.publishing.dataset import is_published
from mm_assets.recipe import Recipe

BUSY = dg.SkipReason("A build of this recipe is under way.")

# Each of the daemon's runs loads its models anew, which is worth passing over this many shards that are up to date.
_GAP = 32
# A tick is cut off after a minute.
_HISTORY_SECONDS = 15
# The cursor holds the next of these for the latest plan. Each launches its runs once, so nothing can loop.
_STEPS = ("read", "encode", "publish", "record", "done")


def is_under_way(instance: dg.DagsterInstance, pipeline: Pipeline) -> bool:
    """A run or backfill on this instance, or `mm-assets build` on any."""
    storage = output_of(pipeline.recipe)
    return is_running(instance, pipeline) or bool(storage.names("work") and is_building(storage))


def offer_first_shard(instance: dg.DagsterInstance, recipe: Recipe) -> None:
    """The UI refuses "Materialize all" until there is a partition to choose, and only `plan` knows the real ones."""
    partitions = Names(recipe).of("shards")
    if not instance.get_dynamic_partitions(partitions):
        instance.add_dynamic_partitions(partitions, ["val-00000" if recipe.validation == 1 else "train-00000"])


def finish_sensor(pipeline: Pipeline, jobs: Jobs) -> dg.SensorDefinition:
    names = Names(pipeline.recipe)

    @dg.sensor(
        name=names.of("finish"),
        description="After `plan` is materialized, builds the shards that are out of date and publishes, once.",
        jobs=[jobs.shards, *jobs.whole, jobs.publish],
        # The daemon looks every five seconds, and at five would pass over every other turn.
        minimum_interval_seconds=3,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def finish(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        instance, record = context.instance, internals.latest(context.instance, names.asset("plan"))
        close_dead_runs(instance)
        if not (record and record.asset_materialization and "token" in record.asset_materialization.metadata):
            offer_first_shard(instance, pipeline.recipe)
            return dg.SkipReason("No plan has been materialized.")
        token = str(record.asset_materialization.metadata["token"].value)
        step = json.loads(context.cursor or "{}").get(token, _STEPS[0])
        if step == "done":
            return dg.SkipReason("The latest plan has been dealt with.")
        if is_under_way(instance, pipeline):
            return BUSY

        plan, planner = read_plan(output_of(pipeline.recipe)), instance.get_run_by_id(record.run_id)
        if plan is None or plan.token != token or planner is None:
            return dg.SensorResult([], "The plan has been replaced, or its run deleted.", json.dumps({token: "done"}))
        register_shards(instance, pipeline.recipe, plan)
        runs = [planner, *instance.get_runs(dg.RunsFilter(tags={PLAN_TAG: token}), ascending=True)]
        states, requests = Freshness(output_of(pipeline.recipe), pipeline, plan).states(), list[dg.RunRequest]()
        if step != "record" and _is_wanted(instance, runs):
            requests, step = _next_runs(instance, pipeline, jobs, plan, states, step)
        caught_up = catch_up(instance, runs[-1], pipeline, plan, states, _HISTORY_SECONDS)
        if not requests:
            step = "done" if caught_up else "record"
            return dg.SensorResult([], "Nothing is left to launch.", json.dumps({token: step}))
        return dg.SensorResult(requests, cursor=json.dumps({token: step}))

    return finish


def _is_wanted(instance: dg.DagsterInstance, runs: list[dg.DagsterRun]) -> bool:
    """Not where the command line builds by itself, nor after any run for this plan has failed or been cancelled."""
    planner = runs[0]
    if is_command_line(planner):
        return False
    if backfill := planner.tags.get(internals.BACKFILL_TAG):
        if internals.was_cancelled(instance, backfill):
            return False
        runs = [*runs, *instance.get_runs(dg.RunsFilter(tags={internals.BACKFILL_TAG: backfill}))]
    retried = {run.parent_run_id for run in runs}
    return all(run.is_success or run.run_id in retried for run in runs)


def _next_runs(
    instance: dg.DagsterInstance, pipeline: Pipeline, jobs: Jobs, plan: Plan, states: States, step: str
) -> tuple[list[dg.RunRequest], str]:
    """The runs of this step, and the step that follows them."""
    names, tags = Names(pipeline.recipe), {PLAN_TAG: plan.token}
    if is_published(pipeline, output_of(pipeline.recipe), plan, states):
        return [], step
    if not pending_in(states):
        return [dg.RunRequest(f"{plan.token}/publish", job_name=jobs.publish.name, tags=tags)], "record"
    due = next_phase(pipeline, _due(pipeline, states, step))
    mark = _phase_mark(pipeline, states, due) if pipeline.whole else step
    if step == "publish" or (pipeline.whole and mark == step):
        return [], step
    following = mark if pipeline.whole else _STEPS[_STEPS.index(step) + 1]
    if is_whole_due(pipeline, due):
        return [dg.RunRequest(f"{plan.token}/{mark}", job_name=jobs.whole[0].name, tags=tags)], following
    order = instance.get_dynamic_partitions(names.of("shards"))
    return [
        dg.RunRequest(
            f"{plan.token}/{mark}/{shards.first}",
            job_name=jobs.shards.name,
            asset_selection=shards.selection(names),
            tags=tags | shards.tags,
        )
        for shards in shard_ranges(order, due, jobs.shards_per_run, _GAP)
    ], following


def _phase_mark(pipeline: Pipeline, states: States, due: Due) -> str:
    """With a whole stage the steps cannot be counted. Each is known by its work, and is launched once."""
    return fingerprint([(shard, list(stages)) for shard, stages in due.items()], sorted(decision_of(pipeline, states)))


def _due(pipeline: Pipeline, states: States, step: str) -> Due:
    """Built shards have their files read first: if those were only touched, no encoding run is launched at all."""
    pending = pending_in(states)
    doubtful = {name: [pipeline.first] for name, stale in pending.items() if stale.get(pipeline.first, NEW) != NEW}
    return doubtful if step == "read" and doubtful else pending
