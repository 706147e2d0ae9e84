"""Dagster's runs of a recipe: which one made the plan, and which are still alive."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import dagster as dg
import psutil

from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import Listener
from mm_assets.orchestration import internals
from mm_assets.orchestration.names import DRIVER_TAG, OUTPUT_TAG, PROCESS_TAG, RECIPE_TAG, Names
from mm_assets.recipe import Recipe

_MINDING_SECONDS = 3
_UNFINISHED = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]


def planner_of(instance: dg.DagsterInstance, recipe: Recipe, plan: Plan) -> dg.DagsterRun | None:
    """The run that made this plan, if the instance has it."""
    record = internals.latest(instance, Names(recipe).asset("plan"))
    return instance.get_run_by_id(record.run_id) if record and internals.shown(record, "token") == plan.token else None


def this_process() -> str:
    process = psutil.Process()
    return f"{socket.gethostname()} {process.pid} {process.create_time():.0f}"


def mark_run(context: dg.AssetExecutionContext, recipe: Recipe) -> None:
    """Tag any job's run as the recipe's."""
    context.instance.add_run_tags(context.run.run_id, {RECIPE_TAG: recipe.name})
    if internals.is_in_one_process(context):
        mark_process(context.instance, context.run)


def mark_process(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    """Tag a run that is all in this process, so that its death is noticed."""
    instance.add_run_tags(run.run_id, {PROCESS_TAG: f"{this_process()} {run.run_id}"})


def latest_runs(instance: dg.DagsterInstance, recipe: Recipe, limit: int) -> Sequence[dg.RunRecord]:
    """The one that changed last comes first."""
    return instance.get_run_records(dg.RunsFilter(tags={RECIPE_TAG: recipe.name}), limit, "update_timestamp")


def is_command_line(run: dg.DagsterRun) -> bool:
    """Tags alone do not tell, since a run that is launched again from the UI inherits them."""
    return DRIVER_TAG in run.tags and not internals.was_launched(run)


def _has_died(run: dg.DagsterRun) -> bool:
    if PROCESS_TAG not in run.tags:
        return False
    host, pid, started, *owner = run.tags[PROCESS_TAG].split(" ")
    if host != socket.gethostname() or not (is_command_line(run) or owner == [run.run_id]):
        return False
    try:
        found = psutil.Process(int(pid))
        return found.status() == psutil.STATUS_ZOMBIE or abs(found.create_time() - float(started)) > 5
    except psutil.NoSuchProcess:
        return True


def close_dead_runs(instance: dg.DagsterInstance, locked: str | None = None) -> list[dg.DagsterRun]:
    """Fail our runs whose process was killed, and free the pool slots that they keep. Returns the unfinished runs.

    `locked` is the tag of an output whose build lock the caller has just got, which shows the earlier builds of that
    output to be dead, on whichever host they ran.
    """
    alive = []
    for run in instance.get_runs(dg.RunsFilter(statuses=_UNFINISHED)):
        superseded = locked and run.tags.get(OUTPUT_TAG) == locked and is_command_line(run)
        if not superseded and not _has_died(run):
            alive.append(run)
        # It may have ended, and its process with it, since the list was read.
        elif (dead := instance.get_run_by_id(run.run_id)) and not dead.is_finished:
            instance.report_run_failed(dead, "Its process was killed. The next build finishes its work.")
    if holders := internals.runs_in_pools(instance).difference(run.run_id for run in alive):
        for run in instance.get_runs(dg.RunsFilter(run_ids=list(holders))):
            if run.is_finished and RECIPE_TAG in run.tags:
                internals.free_slots(instance, run.run_id)
    return alive


@contextmanager
def minding_the_pool(instance: dg.DagsterInstance, listener: Listener) -> Iterator[None]:
    """While the caller's steps may wait for a pool: say whom for, and notice when that run is killed."""
    ended, own = threading.Event(), this_process()

    def mind() -> None:
        named: set[str] = set()
        while not ended.wait(_MINDING_SECONDS):
            holders = internals.runs_in_pools(instance)
            for run in close_dead_runs(instance) if len(holders) > 1 else ():
                if run.run_id in holders - named and run.tags.get(PROCESS_TAG) != own:
                    named.add(run.run_id)
                    listener.note(f"Encoding takes turns in the gpu pool with Dagster's run {run.run_id}.")

    thread = threading.Thread(target=mind, name="pool", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def is_running(instance: dg.DagsterInstance, pipeline: Pipeline) -> bool:
    """Whether any run or backfill of the recipe's assets is under way, whoever launched it."""
    runs, names = close_dead_runs(instance), Names(pipeline.recipe)
    assets = {names.asset(name) for name in ("plan", *pipeline.stages, "dataset")}
    if any(run.tags.get(RECIPE_TAG) == names.recipe.name or assets & set(run.asset_selection or ()) for run in runs):
        return True
    return bool(assets & internals.assets_in_backfills(instance))
