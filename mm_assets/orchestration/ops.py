"""A whole build as one run: plan, build what is out of date, publish.

Dagster wants to know a run's partitions before it starts, and only the plan knows them. So these are ops, not assets,
and they record the assets' materializations and checks themselves.
"""

# No `from __future__ import annotations`: Dagster reads the annotations of `context` and `config`.
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from mm_assets.compute.choice import width_of
from mm_assets.compute.driver import Driver
from mm_assets.engine.freshness import Freshness
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import require_plan
from mm_assets.engine.progress import SILENT, Listener, spending
from mm_assets.engine.running import BUILD_LOCK, output_of
from mm_assets.engine.whole import run_whole
from mm_assets.orchestration.driving import as_runner
from mm_assets.orchestration.history import (
    catch_up,
    plan_materialization,
    register_shards,
    shard_events,
    whole_materialization,
)
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.publication import Events, failure_of, publication
from mm_assets.orchestration.resources import compute_size, encoder_keys, models_of
from mm_assets.orchestration.runs import mark_process
from mm_assets.planning.plan import Planned, make_plan
from mm_assets.planning.refusals import require_own_output
from mm_assets.publishing.dataset import is_published
from mm_assets.publishing.warnings import plan_warnings
from mm_assets.storage import LockHeld, Storage

# No build waits longer for Dagster's history. The finishing sensor writes the rest.
_HISTORY_SECONDS = 3


class PlanConfig(dg.Config):
    retry: bool = Field(False, description="Try again every row that was set aside as faulty, and fetch its URL again.")


@dataclass
class Build:
    """What the ops of one run share."""

    listener: Listener
    planned: Planned | None = None
    """None in a run that has no plan step."""


class _Log(Listener):
    def __init__(self, log: Any) -> None:
        self._log = log

    def note(self, message: str) -> None:
        self._log.warning(message) if message.startswith("Warning") else self._log.info(message)


@contextmanager
def only_build(storage: Storage, lock: str, whose: str, listener: Listener) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(storage.lock(lock, wait=False))
        except LockHeld:
            listener.note(f"Waiting for another build {whose} to finish.")
            with spending(listener, "wait"):
                held.enter_context(storage.lock(lock))
        yield


def build_resource(pipeline: Pipeline) -> dg.ResourceDefinition:
    """The lock is taken before any step has the pool, since the build that holds the lock may need the pool."""

    @dg.resource(description="Holds the output's build lock for the run.")
    def build(context: dg.InitResourceContext) -> Iterator[Build]:
        if context.instance and context.run:
            mark_process(context.instance, context.run)
        require_own_output(pipeline)
        storage, listener = output_of(pipeline.recipe), _Log(context.log)
        with only_build(storage, BUILD_LOCK, f"of {storage.url()}", listener):
            yield Build(listener)

    return build


def plan_in_run(
    context: dg.OpExecutionContext, pipeline: Pipeline, retry: bool, listener: Listener = SILENT
) -> Planned:
    """Make the plan, and have Dagster show its shards and which of them are out of date."""
    planned = make_plan(pipeline, models_of(pipeline, partial(getattr, context.resources)), retry, listener)
    register_shards(context.instance, pipeline, planned.plan, context.run)
    catch_up(context.instance, context.run, pipeline, planned.plan, planned.states, _HISTORY_SECONDS)
    return planned


def build_ops(pipeline: Pipeline, pool: str | None) -> tuple[dg.OpDefinition, dg.OpDefinition, dg.OpDefinition]:
    """Those that plan, build the shards and publish. With nothing due the second is skipped, and takes no pool."""
    recipe, names = pipeline.recipe, Names(pipeline.recipe)
    shared, encoders, compute = names.private("build"), set(encoder_keys(pipeline).values()), names.of("compute")
    after = {"after": dg.In(dg.Nothing)}

    def step(context: dg.OpExecutionContext, events: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from events
        except Exception as error:
            yield failure_of(context.instance, pipeline, error)
            raise

    def planning(context: dg.OpExecutionContext, retry: bool) -> Iterator[Any]:
        build: Build = getattr(context.resources, shared)
        planned = build.planned = plan_in_run(context, pipeline, retry, build.listener)
        yield plan_materialization(context.instance, pipeline, planned)
        yield dg.Output(None, "planned")
        if planned.pending:
            yield dg.Output(None, "due")

    @dg.op(
        name=names.private("make_plan"),
        description="Reads the source, and finds the shards that are out of date.",
        out={"planned": dg.Out(dg.Nothing), "due": dg.Out(dg.Nothing, is_required=False)},
        required_resource_keys={shared, *encoders},
    )
    def plan(context: dg.OpExecutionContext, config: PlanConfig) -> Iterator[Any]:
        yield from step(context, planning(context, config.retry))

    @dg.op(
        name=names.private("build_shards"),
        description="Takes the shards that are out of date through all stages, which overlap.",
        ins=after,
        out=dg.Out(dg.Nothing),
        required_resource_keys={shared, compute, *encoders},
        pool=pool if any(stage.takes_gpu for stage in pipeline) else None,
    )
    def shards(context: dg.OpExecutionContext) -> Iterator[Any]:
        yield from step(context, _building(context, pipeline, getattr(context.resources, shared)))
        yield dg.Output(None)

    @dg.op(
        name=names.private("publish"),
        description="Publishes a version, unless the current one is that of the plan.",
        ins=after,
        out={},
        required_resource_keys={shared},
    )
    def publish(context: dg.OpExecutionContext) -> Iterator[Any]:
        build: Build = getattr(context.resources, shared)
        if (planned := build.planned) and is_published(pipeline, output_of(recipe), planned.plan, planned.states):
            context.log.info("The dataset is up to date.")
        else:
            with spending(build.listener, "publish"):
                yield from step(context, publication(context, pipeline, may_wait=False))

    return plan, shards, publish


def _building(context: dg.OpExecutionContext, pipeline: Pipeline, build: Build) -> Events:
    recipe, storage, resource = pipeline.recipe, output_of(pipeline.recipe), partial(getattr, context.resources)
    plan = build.planned.plan if build.planned else require_plan(storage)
    planned = build.planned or Planned(plan, Freshness(storage, pipeline, plan).states(), 0.0)
    compute, models = resource(Names(recipe).of("compute")), models_of(pipeline, resource)
    for warning in plan_warnings(pipeline, plan):
        build.listener.note(f"Warning: {warning}")

    def decide() -> None:
        context.log_event(whole_materialization(context.instance, pipeline, run_whole(pipeline, plan)))

    with Driver(pipeline, plan, planned.pending, build.listener) as driver:
        runner = as_runner(compute.runner(recipe))
        for _ in driver.phases(decide):
            for receipt in driver.receipts(runner, models, width_of(compute_size(recipe, compute))):
                yield from shard_events(context.instance, pipeline, plan, receipt)
