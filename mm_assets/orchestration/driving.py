"""The driver that the steps of a Dagster run share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from mm_assets.compute.driver import Driver
from mm_assets.compute.runner import Runner
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan, require_plan
from mm_assets.engine.progress import SILENT
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall, output_of
from mm_assets.orchestration import internals
from mm_assets.orchestration.names import Names
from mm_assets.planning.plan import Planned


@dataclass
class Driving:
    """One for each run; or one for all the runs of `mm-assets build`, which gives it its driver after planning."""

    held: ExitStack = field(default_factory=ExitStack)
    planned: Planned | None = None
    driver: Driver | None = None
    overlaps: bool = True
    retry: bool = False

    def for_step(self, context: dg.AssetExecutionContext, pipeline: Pipeline) -> Driver:
        if self.driver and self.planned:
            return self.driver
        plan = require_plan(output_of(pipeline.recipe))
        if self.driver and self.driver.plan.token != plan.token:
            self.give_up()
        if self.driver is None:
            stages = _stages_beside(context, pipeline) if self.overlaps else []
            due = dict.fromkeys(planned_shards(context, plan), stages)
            self.driver = self.held.enter_context(Driver(pipeline, plan, due, SILENT, keeps_gpu=False))
        return self.driver

    def give_up(self) -> None:
        """After a step has failed, or someone has planned anew. The steps from then on do not overlap."""
        self.held.close()
        self.driver, self.overlaps = None, False


def driving_resource(command: Driving | None) -> dg.ResourceDefinition:
    @dg.resource(description="Holds the workers and the background threads of a run.")
    def driving(context: dg.InitResourceContext) -> Iterator[Driving]:
        with ExitStack() as held:
            yield command or Driving(held)

    return driving


def named_shards(context: dg.AssetExecutionContext) -> Sequence[str]:
    return [context.partition_key] if context.has_partition_key else context.partition_keys


def planned_shards(context: dg.AssetExecutionContext, plan: Plan) -> list[str]:
    """A run names its shards before its own `plan` step, and that may have dropped some."""
    return [shard for shard in named_shards(context) if shard in plan.by_name]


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
