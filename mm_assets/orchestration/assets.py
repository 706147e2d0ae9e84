"""One recipe's assets. Each calls its stage and reports what that did."""

# No `from __future__ import annotations`: Dagster reads the annotations of `context` and `config`.
from collections.abc import Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from mm_assets.orchestration import internals
from mm_assets.orchestration.checks import SHARD_CHECKS, UP_TO_DATE, Verdict
from mm_assets.orchestration.metadata import dataset_metadata, plan_metadata, shard_metadata
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.resources import as_model, encoder_keys, models_of
from mm_assets.orchestration.runs import SHARDS_PER_RUN, mark_process
from mm_assets.recipe import Recipe
from mm_assets.stages.dataset import Incomplete, Unfit, publish
from mm_assets.stages.ledger import NEW
from mm_assets.stages.plans import Plan
from mm_assets.stages.progress import listeners
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.running import output_of, stage_call
from mm_assets.stages.stage import PACKED, Stage
from mm_assets.stages.status import Planned, make_plan
from mm_assets.stages.tasks import TASKS

# Dagster would call every shard stale after each new plan. Its own check says which ones really are.
_PLAN_VERSION = "plan"


class StageConfig(dg.Config):
    force: bool = Field(False, description="Reuse nothing: encode, download or write these shards again.")


def recipe_assets(recipe: Recipe, pool: str | None) -> list[dg.AssetsDefinition]:
    stages = [_stage_asset(recipe, stage, pool) for stage in TASKS[recipe.task].values()]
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
        mark_process(context)
        planned = make_plan(recipe, models_of(recipe, context.resources))
        _register_shards(context.instance, names, planned.plan)
        _mirror_receipts(context.instance, recipe, planned)
        for listener in listeners():
            listener.planned(planned.plan, planned.pending)
        return dg.MaterializeResult(metadata=plan_metadata(planned), data_version=dg.DataVersion(_PLAN_VERSION))

    return plan


def _register_shards(instance: dg.DagsterInstance, names: Names, plan: Plan) -> None:
    partitions = names.of("shards")
    known = set(instance.get_dynamic_partitions(partitions))
    for gone in known.difference(plan.by_name):
        instance.delete_dynamic_partition(partitions, gone)
    instance.add_dynamic_partitions(partitions, [name for name in plan.by_name if name not in known])


def _mirror_receipts(instance: dg.DagsterInstance, recipe: Recipe, planned: Planned) -> None:
    """Show Dagster the shards that were built without it, and warn on the built ones that are now out of date."""
    names = Names(recipe)
    for stage in TASKS[recipe.task]:
        built = {shard: state.fresh[stage] for shard, state in planned.states.items() if stage in state.fresh}
        seen = internals.data_versions(instance, names.asset(stage)) if built else {}
        for receipt in (receipt for shard, receipt in built.items() if seen.get(shard) != receipt.digest):
            for event in _shard_events(instance, recipe, planned.plan, receipt):
                instance.report_runless_asset_event(event)
    for shard, stale in planned.pending.items():
        if stale[PACKED] != NEW:
            stage, reason = next(iter(stale.items()))
            verdict = Verdict(False, f"Out of date from {stage} on: {reason}.")
            instance.report_runless_asset_event(
                internals.on_latest(instance, UP_TO_DATE.evaluation(names.asset(PACKED), shard, verdict))
            )


def _shard_events(
    instance: dg.DagsterInstance, recipe: Recipe, plan: Plan, receipt: Receipt
) -> Iterator[dg.AssetMaterialization | dg.AssetCheckEvaluation]:
    """Each must be recorded before the next is asked for, since the checks point at the materialization."""
    names = Names(recipe)
    asset = names.asset(receipt.stage)
    inputs = {names.asset(name): digest for name, digest in receipt.follows.items()} or {
        names.asset("plan"): _PLAN_VERSION
    }
    yield internals.materialization(asset, receipt.shard, shard_metadata(receipt), receipt.digest, inputs)
    for check in (check for check in SHARD_CHECKS if check.stage == receipt.stage):
        yield internals.on_latest(instance, check.evaluation(asset, receipt.shard, check.judge(recipe, plan, receipt)))


def _stage_asset(recipe: Recipe, stage: Stage, pool: str | None) -> dg.AssetsDefinition:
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
        backfill_policy=dg.BackfillPolicy.multi_run(SHARDS_PER_RUN),
        required_resource_keys={compute, encoder} if stage.encoder else {compute},
        pool=pool if stage.encoder else None,
    )
    def run_stage(context: dg.AssetExecutionContext, config: StageConfig) -> Iterator[Any]:
        mark_process(context)
        model = as_model(recipe, getattr(context.resources, encoder)) if stage.encoder else None
        call = stage_call(recipe, stage, model, config.force)
        # A backfill names its shards before its `plan` has run, and that may have dropped some.
        shards = [shard for shard in context.partition_keys if shard in call.plan.by_name]
        for listener in listeners():
            listener.started(stage.name)
        for receipt in getattr(context.resources, compute).runner(recipe).run(call, shards):
            yield from _shard_events(context.instance, recipe, call.plan, receipt)
            for listener in listeners():
                listener.finished(receipt)
        if key in context.selected_asset_keys:
            yield internals.silent_output(context, key)

    return run_stage


def _dataset_asset(recipe: Recipe) -> dg.AssetsDefinition:
    names = Names(recipe)
    key = names.asset("dataset")
    complete = dg.AssetCheckSpec(
        "dataset_complete",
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

    @dg.multi_asset(name=names.of("dataset"), specs=[spec], check_specs=[complete])
    def dataset(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult[Any] | dg.AssetCheckResult]:
        mark_process(context)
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
            version = dg.DataVersion(published.manifest.fingerprint)
            yield dg.MaterializeResult(asset_key=key, metadata=dataset_metadata(published), data_version=version)
            yield dg.AssetCheckResult(passed=True, metadata={"rows": published.manifest.rows})

    return dataset
