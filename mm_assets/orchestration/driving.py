"""The driver that the steps of a run of assets share, and the shards that they do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import dagster as dg

from mm_assets.compute.driver import Driver
from mm_assets.compute.runner import Runner
from mm_assets.engine.freshness import Freshness, pending_in
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan, require_plan
from mm_assets.engine.progress import SILENT
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall, output_of
from mm_assets.orchestration import internals
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.runs import planner_of


@dataclass
class Driving:
    """One for each run of assets."""

    held: ExitStack
    driver: Driver | None = None
    shards: list[str] | None = None
    """Of all the run's steps, if those overlap."""
    overlaps: bool = True

    def for_step(
        self, context: dg.AssetExecutionContext, pipeline: Pipeline, stage: str, force: bool
    ) -> tuple[Driver, list[str]]:
        """The driver, and the shards that the step is to do."""
        plan = require_plan(output_of(pipeline.recipe))
        if self.driver and self.driver.plan.token != plan.token:
            self.give_up()
        if self.driver is None:
            stages = _stages_beside(context, pipeline) if self.overlaps else []
            self.shards = _shards(context, pipeline, plan, stages) if stages else None
            due = dict.fromkeys(self.shards or (), stages)
            self.driver = self.held.enter_context(Driver(pipeline, plan, due, SILENT, keeps_gpu=False))
        if self.shards is not None:
            return self.driver, self.shards
        return self.driver, planned_shards(context, plan) if force else _shards(context, pipeline, plan, [stage])

    def give_up(self) -> None:
        """After a step has failed, or someone has planned anew. The steps from then on do not overlap."""
        self.held.close()
        self.driver, self.overlaps = None, False


def driving_resource() -> dg.ResourceDefinition:
    @dg.resource(description="Holds the workers and the background threads of a run.")
    def driving(context: dg.InitResourceContext) -> Iterator[Driving]:
        with ExitStack() as held:
            yield Driving(held)

    return driving


def named_shards(context: dg.AssetExecutionContext) -> Sequence[str]:
    return [context.partition_key] if context.has_partition_key else context.partition_keys


def planned_shards(context: dg.AssetExecutionContext, plan: Plan) -> list[str]:
    """A run names its shards before its own `plan` step, and that may have dropped some."""
    return [shard for shard in named_shards(context) if shard in plan.by_name]


def _shards(context: dg.AssetExecutionContext, pipeline: Pipeline, plan: Plan, stages: Sequence[str]) -> list[str]:
    """Those that the run names. If the run or its backfill has made the plan, also all that are due for `stages`.

    A build that needs waves is left to the finishing sensor. A backfill would then end as failed, so it gives up the
    overlap of downloads and encoding instead.
    """
    named, run, planner = (
        planned_shards(context, plan),
        context.run,
        planner_of(context.instance, pipeline.recipe, plan),
    )
    backfill = run.tags.get(internals.BACKFILL_TAG)
    if planner is None or pipeline.shares_frames or (plan.fetches and plan.models and not backfill):
        return named
    if planner.run_id != run.run_id and not (backfill and planner.tags.get(internals.BACKFILL_TAG) == backfill):
        return named
    before = {name for stage in stages for name in pipeline.inputs[stage]}.difference(stages)
    pending = pending_in(Freshness(output_of(pipeline.recipe), pipeline, plan).states())
    due = (shard for shard, stale in pending.items() if stale.keys() & stages and not stale.keys() & before)
    return list(dict.fromkeys([*named, *due]))


def _stages_beside(context: dg.AssetExecutionContext, pipeline: Pipeline) -> list[str]:
    """The stages of this run, if they may overlap: all are in this process, and none is to be done over by force."""
    run, names = context.run, Names(pipeline.recipe)
    configs: dict[str, Any] = dict(run.run_config.get("ops") or {})  # type: ignore[call-overload]
    if not internals.is_in_one_process(context) or any(configs.get(names.of(name)) for name in pipeline.stages):
        return []
    assets, steps = internals.assets_to_materialize(context), run.step_keys_to_execute
    chosen = [
        name for name in pipeline.stages if names.asset(name) in assets and (not steps or names.of(name) in steps)
    ]
    if pipeline.whole and pipeline.whole.name in chosen:
        return []
    # Dagster keeps two steps in order only if the run has the stages between them too.
    skipped = {name for stage in chosen for name in pipeline.inputs[stage]}.difference(chosen)
    return [] if any(set(chosen).intersection(pipeline.inputs[name]) for name in skipped) else chosen


@dataclass(frozen=True)
class _Borrowed(Runner):
    runner: Any

    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        yield from self.runner.run(call, shards)


def as_runner(runner: Any) -> Runner:
    """What a user's compute resource gives need have no method but `run`."""
    return runner if isinstance(runner, Runner) else _Borrowed(runner)
