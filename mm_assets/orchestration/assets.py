"""One recipe's assets. Each calls its stage and reports what that did."""

# No `from __future__ import annotations`: Dagster reads the annotations of `context` and `config`.
from collections.abc import Iterator
from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from mm_assets.engine.freshness import Freshness
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan, require_plan
from mm_assets.engine.running import output_of
from mm_assets.engine.stage import Stage
from mm_assets.engine.whole import NotReady, run_whole
from mm_assets.errors import Unfit
from mm_assets.orchestration import internals
from mm_assets.orchestration.checks import UP_TO_DATE, checks_of
from mm_assets.orchestration.driving import Driving, as_runner, driving_resource, named_shards, planned_shards
from mm_assets.orchestration.history import (
    COMPLETE,
    PLAN_VERSION,
    WARNINGS,
    catch_up,
    out_of_date,
    register_shards,
    shard_evaluations,
    shard_materialization,
    warnings_check,
)
from mm_assets.orchestration.metadata import dataset_metadata, plan_metadata, whole_metadata
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.resources import encoder_keys, model_of, models_of
from mm_assets.orchestration.runs import mark_run
from mm_assets.planning.plan import Planned, make_plan
from mm_assets.publishing.dataset import Incomplete, is_published, publish
from mm_assets.publishing.record import published_warnings

# No build waits longer for Dagster's history. The finishing sensor writes the rest.
_HISTORY_SECONDS = 3


class PlanConfig(dg.Config):
    retry: bool = Field(False, description="Try again every row that was set aside as faulty, and fetch its URL again.")


class StageConfig(dg.Config):
    force: bool = Field(False, description="Reuse nothing: encode, download or write these shards again.")


def recipe_assets(
    pipeline: Pipeline, pool: str | None, shards_per_run: int, command: Driving | None
) -> list[dg.AssetsDefinition]:
    # The assets bring this resource themselves, so that a user who gives their resources by key need not know of it.
    driving = {Names(pipeline.recipe).of("driving"): driving_resource(command)}
    with internals.without_beta_warnings():
        stages = [
            _whole_asset(pipeline, stage)
            if stage is pipeline.whole
            else _stage_asset(pipeline, stage, pool, shards_per_run, driving)
            for stage in pipeline
        ]
    return [_plan_asset(pipeline, command), *stages, _dataset_asset(pipeline)]


def _plan_asset(pipeline: Pipeline, command: Driving | None) -> dg.AssetsDefinition:
    names = Names(pipeline.recipe)

    @dg.asset(
        key=names.asset("plan"),
        description="The source read once, each row given a key and a shard. It registers the partitions.",
        group_name=names.group,
        deps=[dg.AssetKey(list(pipeline.recipe.source.asset))] if pipeline.recipe.source.asset else [],
        required_resource_keys=set(encoder_keys(pipeline).values()),
    )
    def plan(context: dg.AssetExecutionContext, config: PlanConfig) -> dg.MaterializeResult[Any]:
        mark_run(context, pipeline.recipe)
        retry = config.retry or bool(command and command.retry)
        planned = make_plan(pipeline, models_of(pipeline, partial(getattr, context.resources)), retry)
        _adopt_plan(context, pipeline, planned)
        if command:
            command.planned = planned
        return dg.MaterializeResult(metadata=plan_metadata(planned), data_version=dg.DataVersion(PLAN_VERSION))

    return plan


def _adopt_plan(context: dg.AssetExecutionContext, pipeline: Pipeline, planned: Planned) -> None:
    """The step's own run, or its backfill, named its shards before this plan was made."""
    names, plan = Names(pipeline.recipe), planned.plan
    if backfill := context.run.tags.get(internals.BACKFILL_TAG):
        assets = [names.asset(stage) for stage in pipeline.stages]
        internals.retarget_backfill(
            context.instance, backfill, assets, names.asset("dataset"), plan.by_name, planned.pending
        )
    # Dagster fails a run whose partition is deleted under it, so that is left to the finishing sensor.
    register_shards(context.instance, pipeline.recipe, plan, keep=internals.partitions_named(context.run))
    catch_up(context.instance, context.run, pipeline, plan, planned.states, _HISTORY_SECONDS)


def _stage_asset(
    pipeline: Pipeline, stage: Stage, pool: str | None, shards_per_run: int, driving: dict[str, dg.ResourceDefinition]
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
            dg.AssetCheckSpec(check.name, asset=key, description=check.description, partitions_def=names.partitions)
            for check in checks
        ],
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.multi_run(shards_per_run),
        required_resource_keys={compute, encoder} if encoder else {compute},
        resource_defs=driving,
        pool=pool if stage.takes_gpu else None,
    )
    def run_stage(context: dg.AssetExecutionContext, config: StageConfig) -> Iterator[Any]:
        mark_run(context, pipeline.recipe)
        if key not in context.selected_asset_keys:
            yield from _check_shards(context, pipeline, stage)
            return
        resource, selected = partial(getattr, context.resources), context.selected_asset_check_keys
        run: Driving = resource(names.of("driving"))
        try:
            driver = run.for_step(context, pipeline)
            driver.start(as_runner(resource(compute).runner(pipeline.recipe)))
            shards, model = _shards(context, driver.plan), model_of(pipeline, stage.name, resource)
            for receipt in driver.step(stage.name, shards, model, config.force):
                yield shard_materialization(pipeline, receipt)
                yield from shard_evaluations(context.instance, pipeline, driver.plan, receipt, selected)
        except Exception:
            run.give_up()
            raise
        yield internals.silent_output(context, key)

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


def _shards(context: dg.AssetExecutionContext, plan: Plan) -> list[str]:
    if dropped := [shard for shard in named_shards(context) if shard not in plan.by_name]:
        context.log.warning(f"Passed over, since the plan has no such shard: {', '.join(dropped)}.")
    return planned_shards(context, plan)


def _check_shards(
    context: dg.AssetExecutionContext, pipeline: Pipeline, stage: Stage
) -> Iterator[dg.AssetCheckEvaluation]:
    """Checks that were selected without their asset. They judge what is on the disk, and build nothing."""
    storage, selected = output_of(pipeline.recipe), context.selected_asset_check_keys
    plan = require_plan(storage)
    freshness = Freshness(storage, pipeline, plan)
    for shard in _shards(context, plan) if internals.partitions_named(context.run) else plan.by_name:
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
        description="Checks that every shard matches the plan, then publishes a version.",
        deps=[names.asset(pipeline.last)],
        group_name=names.group,
        skippable=True,
    )

    @dg.multi_asset(name=names.of("dataset"), specs=[spec], check_specs=[complete, warnings], can_subset=True)
    def dataset(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]:
        mark_run(context, pipeline.recipe)
        selected = {check.name for check in context.selected_asset_check_keys}
        for result in _publish(context, pipeline) if key in context.selected_asset_keys else _check_dataset(pipeline):
            if isinstance(result, dg.MaterializeResult) or result.check_name in selected:
                yield result

    return dataset


def _publish(
    context: dg.AssetExecutionContext, pipeline: Pipeline
) -> Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]:
    try:
        published = publish(pipeline, output_of(pipeline.recipe), context.run.run_id)
    except Incomplete as waiting:
        context.log.info(str(waiting))
        yield _unpublished(str(waiting))
    except Unfit as refusal:
        why = {"why": dg.MetadataValue.text(str(refusal))}
        yield dg.AssetCheckResult(check_name=COMPLETE, passed=False, description="Nothing was published.", metadata=why)
        raise
    else:
        key, version = Names(pipeline.recipe).asset("dataset"), dg.DataVersion(published.manifest.fingerprint)
        yield dg.MaterializeResult(asset_key=key, metadata=dataset_metadata(published), data_version=version)
        yield from _published(published.manifest.rows, published.warnings)


def _check_dataset(pipeline: Pipeline) -> Iterator[dg.AssetCheckResult]:
    storage = output_of(pipeline.recipe)
    plan = require_plan(storage)
    if is_published(pipeline, storage, plan, Freshness(storage, pipeline, plan).states()):
        yield from _published(plan.rows, published_warnings(storage))
    else:
        yield _unpublished("The latest plan is not published.")


def _published(rows: int, warnings: list[str]) -> Iterator[dg.AssetCheckResult]:
    yield dg.AssetCheckResult(check_name=COMPLETE, passed=True, metadata={"rows": rows})
    yield dg.AssetCheckResult(check_name=WARNINGS, **warnings_check(warnings))


def _unpublished(why: str) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(check_name=COMPLETE, passed=False, severity=dg.AssetCheckSeverity.WARN, description=why)
