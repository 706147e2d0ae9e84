"""One recipe's assets. Each calls its stage and reports what that did."""

# No `from __future__ import annotations`: Dagster reads the annotations of `context` and `config`.
from collections.abc import Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from mm_assets.orchestration import internals
from mm_assets.orchestration.checks import SHARD_CHECKS, UP_TO_DATE
from mm_assets.orchestration.history import (
    COMPLETE,
    PLAN_VERSION,
    catch_up,
    out_of_date,
    register_shards,
    shard_evaluations,
    shard_materialization,
)
from mm_assets.orchestration.metadata import dataset_metadata, plan_metadata
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.resources import as_model, encoder_keys, models_of
from mm_assets.orchestration.runs import mark_run
from mm_assets.recipe import Recipe
from mm_assets.stages.dataset import Incomplete, Unfit, is_published, publish
from mm_assets.stages.ledger import Ledger
from mm_assets.stages.planning import Planned, make_plan
from mm_assets.stages.plans import Plan, require_plan
from mm_assets.stages.progress import listeners
from mm_assets.stages.running import output_of, stage_call
from mm_assets.stages.stage import PACKED, Stage
from mm_assets.stages.tasks import TASKS

# No build waits longer for Dagster's history. The finishing sensor writes the rest.
_HISTORY_SECONDS = 3


class StageConfig(dg.Config):
    force: bool = Field(False, description="Reuse nothing: encode, download or write these shards again.")


def recipe_assets(recipe: Recipe, pool: str | None, shards_per_run: int) -> list[dg.AssetsDefinition]:
    stages = [_stage_asset(recipe, stage, pool, shards_per_run) for stage in TASKS[recipe.task].values()]
    return [_plan_asset(recipe), *stages, _dataset_asset(recipe)]


def _plan_asset(recipe: Recipe) -> dg.AssetsDefinition:
    names = Names(recipe)

    @dg.asset(
        key=names.asset("plan"),
        description="The source read once, each row given a key and a shard. It registers the partitions.",
        group_name=names.group,
        deps=[dg.AssetKey(list(recipe.source.asset))] if recipe.source.asset else [],
        required_resource_keys=encoder_keys(recipe),
    )
    def plan(context: dg.AssetExecutionContext) -> dg.MaterializeResult[Any]:
        mark_run(context, recipe)
        planned = make_plan(recipe, models_of(recipe, context.resources))
        _adopt_plan(context, recipe, planned)
        for listener in listeners():
            listener.planned(planned.plan, planned.pending)
        return dg.MaterializeResult(metadata=plan_metadata(planned), data_version=dg.DataVersion(PLAN_VERSION))

    return plan


def _adopt_plan(context: dg.AssetExecutionContext, recipe: Recipe, planned: Planned) -> None:
    """The step's own run, or its backfill, named its shards before this plan was made."""
    names, plan = Names(recipe), planned.plan
    if backfill := context.run.tags.get(internals.BACKFILL_TAG):
        assets = [names.asset(stage) for stage in TASKS[recipe.task]]
        internals.retarget_backfill(
            context.instance, backfill, assets, names.asset("dataset"), plan.by_name, planned.pending
        )
    # Dagster fails a run whose partition is deleted under it, so that is left to the finishing sensor.
    register_shards(context.instance, recipe, plan, keep=internals.partitions_named(context.run))
    catch_up(context.instance, context.run, recipe, plan, planned.states, _HISTORY_SECONDS)


def _stage_asset(recipe: Recipe, stage: Stage, pool: str | None, shards_per_run: int) -> dg.AssetsDefinition:
    names = Names(recipe)
    key, compute, encoder = names.asset(stage.name), names.of("compute"), names.of(f"{stage.encoder}_encoder")
    spec = dg.AssetSpec(
        key,
        description=stage.description,
        deps=[names.asset(name) for name in stage.follows or ["plan"]],
        group_name=names.group,
        partitions_def=names.partitions,
        skippable=True,
    )
    checks = [check for check in SHARD_CHECKS if check.stage == stage.name]

    @dg.multi_asset(
        name=names.of(stage.name),
        specs=[spec],
        check_specs=[
            internals.shard_check_spec(check.name, key, check.description, names.partitions) for check in checks
        ],
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.multi_run(shards_per_run),
        required_resource_keys={compute, encoder} if stage.encoder else {compute},
        pool=pool if stage.encoder else None,
    )
    def run_stage(context: dg.AssetExecutionContext, config: StageConfig) -> Iterator[Any]:
        mark_run(context, recipe)
        if key not in context.selected_asset_keys:
            yield from _check_shards(context, recipe, stage)
            return
        model = as_model(recipe, getattr(context.resources, encoder)) if stage.encoder else None
        call = stage_call(recipe, stage, model, config.force)
        shards, selected = _planned_shards(context, call.plan), context.selected_asset_check_keys
        for listener in listeners():
            listener.started(stage.name)
        for receipt in getattr(context.resources, compute).runner(recipe).run(call, shards):
            yield shard_materialization(recipe, receipt)
            yield from shard_evaluations(context.instance, recipe, call.plan, receipt, selected)
            for listener in listeners():
                listener.finished(receipt)
        yield internals.silent_output(context, key)

    return run_stage


def _planned_shards(context: dg.AssetExecutionContext, plan: Plan) -> list[str]:
    """A run names its shards before its own `plan` step, and that may have dropped some."""
    shards = [context.partition_key] if context.has_partition_key else context.partition_keys
    if dropped := [shard for shard in shards if shard not in plan.by_name]:
        context.log.warning(f"Passed over, since the plan has no such shard: {', '.join(dropped)}.")
    return [shard for shard in shards if shard in plan.by_name]


def _check_shards(context: dg.AssetExecutionContext, recipe: Recipe, stage: Stage) -> Iterator[dg.AssetCheckEvaluation]:
    """Checks that were selected without their asset. They judge what is on the disk, and build nothing."""
    storage, selected = output_of(recipe), context.selected_asset_check_keys
    plan = require_plan(storage)
    ledger = Ledger(storage, plan)
    for shard in _planned_shards(context, plan) if internals.partitions_named(context.run) else plan.by_name:
        state = ledger.state(shard, until=stage.name)
        if stage.name in state.fresh:
            yield from shard_evaluations(context.instance, recipe, plan, state.fresh[stage.name], selected)
        elif any(check.name == UP_TO_DATE.name for check in selected):
            yield out_of_date(context.instance, recipe, shard, state)


def _dataset_asset(recipe: Recipe) -> dg.AssetsDefinition:
    names = Names(recipe)
    key = names.asset("dataset")
    complete = dg.AssetCheckSpec(
        COMPLETE,
        asset=key,
        description="Every shard matches the plan, every row is accounted for, and few enough are faulty.",
    )
    spec = dg.AssetSpec(
        key,
        description="Checks that every shard matches the plan, then publishes a version.",
        deps=[names.asset(PACKED)],
        group_name=names.group,
        skippable=True,
    )

    @dg.multi_asset(name=names.of("dataset"), specs=[spec], check_specs=[complete], can_subset=True)
    def dataset(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]:
        mark_run(context, recipe)
        for result in _publish(context, recipe) if key in context.selected_asset_keys else [_check_dataset(recipe)]:
            if isinstance(result, dg.MaterializeResult) or context.selected_asset_check_keys:
                yield result

    return dataset


def _publish(
    context: dg.AssetExecutionContext, recipe: Recipe
) -> Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]:
    try:
        published = publish(recipe, output_of(recipe))
    except Incomplete as waiting:
        context.log.info(str(waiting))
        yield dg.AssetCheckResult(passed=False, severity=dg.AssetCheckSeverity.WARN, description=str(waiting))
    except Unfit as refusal:
        why = {"why": dg.MetadataValue.text(str(refusal))}
        yield dg.AssetCheckResult(passed=False, description="Nothing was published.", metadata=why)
        raise
    else:
        key, version = Names(recipe).asset("dataset"), dg.DataVersion(published.manifest.fingerprint)
        yield dg.MaterializeResult(asset_key=key, metadata=dataset_metadata(published), data_version=version)
        yield dg.AssetCheckResult(passed=True, metadata={"rows": published.manifest.rows})


def _check_dataset(recipe: Recipe) -> dg.AssetCheckResult:
    storage = output_of(recipe)
    plan = require_plan(storage)
    if is_published(recipe, storage, plan, Ledger(storage, plan).states()):
        return dg.AssetCheckResult(passed=True, metadata={"rows": plan.rows})
    description = "The latest plan is not published."
    return dg.AssetCheckResult(passed=False, severity=dg.AssetCheckSeverity.WARN, description=description)
