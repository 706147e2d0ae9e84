"""One recipe's assets. Each calls its stage and reports what that did."""

# No `from __future__ import annotations`: Dagster reads the annotations of `context` and `config`.
from collections.abc import Iterator
from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from mm_assets.engine.checks import as_code
from mm_assets.engine.freshness import Freshness
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan, require_plan
from mm_assets.engine.running import output_of
from mm_assets.engine.stage import Stage
from mm_assets.engine.whole import NotReady, run_whole
from mm_assets.orchestration import internals
from mm_assets.orchestration.checks import UP_TO_DATE, checks_of
from mm_assets.orchestration.driving import Driving, as_runner, driving_resource, named_shards, planned_shards
from mm_assets.orchestration.history import PLAN_VERSION, out_of_date, shard_evaluations, shard_events
from mm_assets.orchestration.metadata import plan_metadata, whole_metadata
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.ops import PlanConfig, plan_in_run
from mm_assets.orchestration.publication import (
    COMPLETE,
    WARNINGS,
    Events,
    failure_of,
    publication,
    published_checks,
    unpublished,
)
from mm_assets.orchestration.resources import encoder_keys, model_of
from mm_assets.orchestration.runs import mark_run
from mm_assets.publishing.dataset import is_published
from mm_assets.publishing.record import published_warnings

# A run of assets takes all its shards through one stage before the next, and their shared frames wait on the disk.
_SHARDS_WITH_SHARED_FRAMES = 64


class StageConfig(dg.Config):
    force: bool = Field(False, description="Reuse nothing: encode, download or write these shards again.")


def recipe_assets(pipeline: Pipeline, pool: str | None, file: str | None) -> list[dg.AssetsDefinition]:
    # The assets bring this resource themselves, so that a user who gives their resources by key need not know of it.
    driving = {Names(pipeline.recipe).of("driving"): driving_resource()}
    with internals.without_beta_warnings():
        stages = [
            _whole_asset(pipeline, stage) if stage is pipeline.whole else _stage_asset(pipeline, stage, pool, driving)
            for stage in pipeline
        ]
    return [_plan_asset(pipeline, file), *stages, _dataset_asset(pipeline)]


def _plan_asset(pipeline: Pipeline, file: str | None) -> dg.AssetsDefinition:
    names, description = Names(pipeline.recipe), "Reads the source, and gives each row a key and a shard."

    @dg.asset(
        key=names.asset("plan"),
        description=f"{description} The recipe is {as_code(file)}." if file else description,
        group_name=names.group,
        deps=[dg.AssetKey(list(pipeline.recipe.source.asset))] if pipeline.recipe.source.asset else [],
        required_resource_keys=set(encoder_keys(pipeline).values()),
    )
    def plan(context: dg.AssetExecutionContext, config: PlanConfig) -> dg.MaterializeResult[Any]:
        mark_run(context, pipeline.recipe)
        planned = plan_in_run(context.op_execution_context, pipeline, config.retry)
        return dg.MaterializeResult(
            metadata=plan_metadata(pipeline, planned), data_version=dg.DataVersion(PLAN_VERSION)
        )

    return plan


def _stage_asset(
    pipeline: Pipeline, stage: Stage, pool: str | None, driving: dict[str, dg.ResourceDefinition]
) -> dg.AssetsDefinition:
    names = Names(pipeline.recipe)
    key, compute, encoder = names.asset(stage.name), names.of("compute"), encoder_keys(pipeline).get(stage.role)
    spec = dg.AssetSpec(
        key,
        description=stage.description,
        deps=[names.asset(name) for name in stage.follows or ["plan"]],
        group_name=names.group,
        partitions_def=names.partitions,
        skippable=True,
    )
    checks = checks_of(pipeline, stage.name)

    @dg.multi_asset(
        name=names.of(stage.name),
        specs=[spec],
        check_specs=[
            dg.AssetCheckSpec(
                check.name,
                asset=key,
                description=f"{check.description} Each shard has its own result, under Execution history.",
                partitions_def=names.partitions,
            )
            for check in checks
        ],
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.multi_run(_SHARDS_WITH_SHARED_FRAMES)
        if pipeline.shares_frames
        else dg.BackfillPolicy.single_run(),
        required_resource_keys={compute, encoder} if encoder else {compute},
        resource_defs=driving,
        pool=pool if stage.takes_gpu else None,
    )
    def run_stage(context: dg.AssetExecutionContext, config: StageConfig) -> Iterator[Any]:
        mark_run(context, pipeline.recipe)
        if key in context.selected_asset_keys:
            yield from build_shards(context, config.force)
        else:
            yield from _check_shards(context, pipeline, stage)
        yield from internals.silent_outputs(context, context.selected_asset_keys)

    def build_shards(context: dg.AssetExecutionContext, force: bool) -> Events:
        resource, selected = partial(getattr, context.resources), context.selected_asset_check_keys
        run: Driving = resource(names.of("driving"))
        try:
            driver, shards = run.for_step(context, pipeline, stage.name, force)
            yield from _pass_over_dropped(context, key, driver.plan)
            driver.start(as_runner(resource(compute).runner(pipeline.recipe)))
            for receipt in driver.step(stage.name, shards, model_of(pipeline, stage.name, resource), force):
                yield from shard_events(context.instance, pipeline, driver.plan, receipt, selected)
        except Exception:
            run.give_up()
            raise

    return run_stage


def _whole_asset(pipeline: Pipeline, stage: Stage) -> dg.AssetsDefinition:
    names = Names(pipeline.recipe)
    deps, key = [names.asset(name) for name in stage.follows], names.asset(stage.name)
    spec = dg.AssetSpec(key, description=stage.description, deps=deps, group_name=names.group, skippable=True)

    @dg.multi_asset(name=names.of(stage.name), specs=[spec], can_subset=True)
    def run_stage(context: dg.AssetExecutionContext, config: StageConfig) -> Iterator[dg.MaterializeResult[Any]]:
        mark_run(context, pipeline.recipe)
        try:
            receipts = run_whole(pipeline, require_plan(output_of(pipeline.recipe)), config.force)
        except NotReady as waiting:
            context.log.info(str(waiting))
        else:
            metadata, version = whole_metadata(receipts), dg.DataVersion(PLAN_VERSION)
            yield dg.MaterializeResult(asset_key=key, metadata=metadata, data_version=version)

    return run_stage


def _pass_over_dropped(context: dg.AssetExecutionContext, asset: dg.AssetKey, plan: Plan) -> Events:
    """A run names its shards before its own `plan` step. A backfill goes on only once all of those are materialized."""
    if dropped := [shard for shard in named_shards(context) if shard not in plan.by_name]:
        context.log.info(f"Passed over, since the plan has no such shard: {', '.join(dropped)}.")
    for shard in dropped if internals.BACKFILL_TAG in context.run.tags else ():
        yield dg.AssetMaterialization(asset, "The plan no longer has this shard.", {"rows": 0}, shard)


def _check_shards(
    context: dg.AssetExecutionContext, pipeline: Pipeline, stage: Stage
) -> Iterator[dg.AssetCheckEvaluation]:
    """Checks that were selected without their asset. They judge what is on the disk, and build nothing."""
    storage, selected = output_of(pipeline.recipe), context.selected_asset_check_keys
    plan = require_plan(storage)
    freshness = Freshness(storage, pipeline, plan)
    for shard in planned_shards(context, plan) if internals.partitions_named(context.run) else plan.by_name:
        state = freshness.state(shard, until=stage.name)
        if stage.name in state.fresh:
            yield from shard_evaluations(context.instance, pipeline, plan, state.fresh[stage.name], selected)
        elif any(check.name == UP_TO_DATE.name for check in selected):
            yield out_of_date(context.instance, pipeline, plan, shard, state)


def _dataset_asset(pipeline: Pipeline) -> dg.AssetsDefinition:
    names = Names(pipeline.recipe)
    key = names.asset("dataset")
    complete = dg.AssetCheckSpec(
        COMPLETE,
        asset=key,
        description="Every shard matches the plan, every row is accounted for, and few enough are faulty.",
    )
    warnings = dg.AssetCheckSpec(WARNINGS, asset=key, description="Passes when the build gave no warning.")
    spec = dg.AssetSpec(
        key,
        description="The published version: what its build did, which rows were set aside, and where its report is.",
        deps=[names.asset(pipeline.last)],
        group_name=names.group,
        skippable=True,
    )

    @dg.multi_asset(name=names.of("dataset"), specs=[spec], check_specs=[complete, warnings], can_subset=True)
    def dataset(context: dg.AssetExecutionContext) -> Iterator[Any]:
        mark_run(context, pipeline.recipe)
        materialized, selected = [], context.selected_asset_check_keys
        try:
            for event in _publish_or_check(context, pipeline):
                if isinstance(event, dg.AssetMaterialization):
                    materialized.append(key)
                if isinstance(event, dg.AssetMaterialization) or event.asset_check_key in selected:
                    yield event
        except Exception as error:
            if complete.key in selected:
                yield failure_of(context.instance, pipeline, error)
            raise
        yield from internals.silent_outputs(context, materialized)

    return dataset


def _publish_or_check(context: dg.AssetExecutionContext, pipeline: Pipeline) -> Events:
    if context.selected_asset_keys:
        yield from publication(context.op_execution_context, pipeline, may_wait=True)
        return
    storage = output_of(pipeline.recipe)
    plan = require_plan(storage)
    if is_published(pipeline, storage, plan, Freshness(storage, pipeline, plan).states()):
        yield from published_checks(context.instance, pipeline, plan.rows, published_warnings(storage))
    else:
        yield unpublished(context.instance, pipeline)
