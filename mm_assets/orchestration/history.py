"""Receipts as Dagster's events, and what its history lacks of what is on the disk."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from time import monotonic

import dagster as dg

from mm_assets.orchestration import internals
from mm_assets.orchestration.checks import SHARD_CHECKS, UP_TO_DATE, Verdict
from mm_assets.orchestration.metadata import dataset_metadata, shard_metadata
from mm_assets.orchestration.names import Names
from mm_assets.recipe import Recipe
from mm_assets.stages.dataset import Published, is_published
from mm_assets.stages.ledger import ShardState, version_manifest
from mm_assets.stages.plans import Plan
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.running import output_of
from mm_assets.stages.stage import PACKED
from mm_assets.stages.tasks import TASKS

PLAN_VERSION = "plan"
"""Were it the plan's own, Dagster would call every shard stale. `shard_up_to_date` says which ones really are."""
COMPLETE = "dataset_complete"

States = Mapping[str, ShardState]
Events = Iterator[dg.AssetMaterialization | dg.AssetCheckEvaluation]
"""Each must be recorded before the next is asked for, since a check points at its materialization."""


def register_shards(instance: dg.DagsterInstance, recipe: Recipe, plan: Plan, keep: Collection[str] = ()) -> None:
    """Make the partitions the plan's shards, and `keep`."""
    partitions = Names(recipe).of("shards")
    known = set(instance.get_dynamic_partitions(partitions))
    instance.add_dynamic_partitions(partitions, [name for name in plan.by_name if name not in known])
    for name in known.difference(plan.by_name, keep):
        instance.delete_dynamic_partition(partitions, name)


def shard_materialization(recipe: Recipe, receipt: Receipt) -> dg.AssetMaterialization:
    names = Names(recipe)
    inputs = {names.asset(name): digest for name, digest in (receipt.follows or {"plan": PLAN_VERSION}).items()}
    asset = names.asset(receipt.stage)
    return internals.materialization(asset, receipt.shard, shard_metadata(receipt, recipe), receipt.digest, inputs)


def shard_evaluations(
    instance: dg.DagsterInstance,
    recipe: Recipe,
    plan: Plan,
    receipt: Receipt,
    selected: Collection[dg.AssetCheckKey] | None = None,
) -> Iterator[dg.AssetCheckEvaluation]:
    asset = Names(recipe).asset(receipt.stage)
    for check in SHARD_CHECKS:
        if check.stage == receipt.stage and (selected is None or dg.AssetCheckKey(asset, check.name) in selected):
            verdict = check.judge(recipe, plan, receipt)
            yield internals.on_latest(instance, check.evaluation(asset, receipt.shard, verdict))


def out_of_date(instance: dg.DagsterInstance, recipe: Recipe, shard: str, state: ShardState) -> dg.AssetCheckEvaluation:
    stage, reason = next(iter(state.stale.items()))
    verdict = Verdict(False, f"Out of date from {stage} on: {reason}.")
    return internals.on_latest(instance, UP_TO_DATE.evaluation(Names(recipe).asset(PACKED), shard, verdict))


def catch_up(
    instance: dg.DagsterInstance, run: dg.DagsterRun, recipe: Recipe, plan: Plan, states: States, seconds: float
) -> bool:
    """Make the UI show what is on the disk, for about so long. False if some is left for another call."""
    deadline = monotonic() + seconds
    for events in _lacking(instance, recipe, plan, states):
        for event in events:
            internals.record(instance, run, event)
        if monotonic() > deadline:
            return False
    return True


def _lacking(instance: dg.DagsterInstance, recipe: Recipe, plan: Plan, states: States) -> Iterator[Events]:
    """The most telling first, in groups that belong together."""
    names = Names(recipe)
    up_to_date = internals.shown_verdicts(instance, dg.AssetCheckKey(names.asset(PACKED), UP_TO_DATE.name))
    packed = internals.data_versions(instance, names.asset(PACKED))
    for shard, state in states.items():
        if state.stale and shard in packed and up_to_date.get(shard, True):
            yield iter([out_of_date(instance, recipe, shard, state)])

    has_failures = bool(instance.get_run_ids(dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE]), limit=1))
    published = is_published(recipe, output_of(recipe), plan, states)
    for stage in TASKS[recipe.task]:
        asset = names.asset(stage)
        built = {shard: state.fresh[stage] for shard, state in states.items() if stage in state.fresh}
        seen = packed if stage == PACKED else internals.data_versions(instance, asset) if built else {}
        red = _red_shards(instance, names, stage, published) if built and has_failures else set()
        judged = [internals.shown_verdicts(instance, check) for check in _checks(names, stage) if built]
        for shard, receipt in built.items():
            if seen.get(shard) != receipt.digest or shard in red:
                yield _shard_events(instance, recipe, plan, receipt)
            # A warning goes when the files were only touched, or the edit was taken back.
            elif any(shard not in shown for shown in judged) or (stage == PACKED and not up_to_date.get(shard)):
                yield shard_evaluations(instance, recipe, plan, receipt)
    if published:
        yield _dataset_events(instance, recipe)


def _red_shards(instance: dg.DagsterInstance, names: Names, stage: str, published: bool) -> set[str | None]:
    """A failed run marks all of its range, built or not; and a check's error outlives a raised `max_rejected`."""
    checks = _checks(names, stage) if published else []
    errors = (shard for check in checks for shard in internals.shown_errors(instance, check))
    return {*internals.failed_shards(instance, names.asset(stage), names.partitions), *errors}


def _checks(names: Names, stage: str) -> list[dg.AssetCheckKey]:
    return [dg.AssetCheckKey(names.asset(stage), check.name) for check in SHARD_CHECKS if check.stage == stage]


def _shard_events(instance: dg.DagsterInstance, recipe: Recipe, plan: Plan, receipt: Receipt) -> Events:
    yield shard_materialization(recipe, receipt)
    yield from shard_evaluations(instance, recipe, plan, receipt)


def _dataset_events(instance: dg.DagsterInstance, recipe: Recipe) -> Events:
    names, storage = Names(recipe), output_of(recipe)
    asset, manifest = names.asset("dataset"), version_manifest(storage, storage.current())
    shown, packed = internals.latest(instance, asset), internals.latest(instance, names.asset(PACKED))
    if manifest is None or packed is None:
        return
    is_complete = internals.shown_verdicts(instance, dg.AssetCheckKey(asset, COMPLETE)).get(None)
    if is_complete and shown and shown.storage_id > packed.storage_id:
        return
    metadata = dataset_metadata(Published(manifest, storage.url(f"versions/{manifest.version}"), False, 0.0))
    inputs = {names.asset(PACKED): manifest.fingerprint}
    yield internals.materialization(asset, None, metadata, manifest.fingerprint, inputs, since=packed.storage_id)
    yield internals.on_latest(instance, dg.AssetCheckEvaluation(asset, COMPLETE, True, {"rows": manifest.rows}))
