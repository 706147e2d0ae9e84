"""Receipts as Dagster's events, and what its history lacks of what is on the disk."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from time import monotonic

import dagster as dg

from mm_assets.engine.checks import Verdict
from mm_assets.engine.freshness import ShardState
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import SEEN, Receipt
from mm_assets.engine.running import output_of
from mm_assets.engine.versions import version_manifest
from mm_assets.orchestration import internals
from mm_assets.orchestration.checks import UP_TO_DATE, checks_of, evaluation
from mm_assets.orchestration.metadata import plan_metadata, shard_metadata, whole_metadata
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.publication import (
    COMPLETE,
    Events,
    dataset_materialization,
    published_checks,
    unpublished,
)
from mm_assets.planning.plan import Planned
from mm_assets.publishing.dataset import Published, is_published
from mm_assets.publishing.record import published_warnings

PLAN_VERSION = "plan"
"""Were it the plan's own, Dagster would call every shard stale. `shard_up_to_date` says which ones really are.

A stage that sees the whole dataset has this version too."""

States = Mapping[str, ShardState]


def register_shards(
    instance: dg.DagsterInstance, pipeline: Pipeline, plan: Plan, run: dg.DagsterRun | None = None
) -> None:
    """Make the partitions the plan's shards.

    Dagster fails a run or backfill whose partition is deleted under it, so those are left to the finishing sensor.
    """
    names = Names(pipeline.recipe)
    known = set(instance.get_dynamic_partitions(names.of("shards")))
    instance.add_dynamic_partitions(names.of("shards"), [name for name in plan.by_name if name not in known])
    dropped = known.difference(plan.by_name, internals.partitions_named(run) if run else ())
    if dropped and internals.assets_in_backfills(instance).isdisjoint(map(names.asset, pipeline.stages)):
        for name in dropped:
            instance.delete_dynamic_partition(names.of("shards"), name)


def plan_materialization(instance: dg.DagsterInstance, pipeline: Pipeline, planned: Planned) -> dg.AssetMaterialization:
    asset, metadata = Names(pipeline.recipe).asset("plan"), plan_metadata(pipeline, planned)
    if not pipeline.recipe.source.asset:
        return internals.materialization(asset, None, metadata, PLAN_VERSION, {})
    table = dg.AssetKey(list(pipeline.recipe.source.asset))
    version, since = internals.data_version(instance, table)
    return internals.materialization(asset, None, metadata, PLAN_VERSION, {table: version}, since)


def whole_materialization(
    instance: dg.DagsterInstance, pipeline: Pipeline, receipts: Sequence[Receipt]
) -> dg.AssetMaterialization:
    names, whole = Names(pipeline.recipe), pipeline.whole
    assert whole
    before, metadata = names.asset(whole.follows[0]), whole_metadata(receipts)
    inputs, newest = {before: receipts[0].facts[SEEN]}, internals.latest(instance, before)
    since = newest.storage_id if newest else None
    return internals.materialization(names.asset(whole.name), None, metadata, PLAN_VERSION, inputs, since)


def shard_events(
    instance: dg.DagsterInstance,
    pipeline: Pipeline,
    plan: Plan,
    receipt: Receipt,
    selected: Collection[dg.AssetCheckKey] | None = None,
) -> Events:
    """The shard's materialization, and its checks: all, or those that are `selected`."""
    names = Names(pipeline.recipe)
    whole = pipeline.whole and pipeline.whole.name
    follows = {name: PLAN_VERSION if name == whole else digest for name, digest in receipt.follows.items()}
    inputs = {names.asset(name): digest for name, digest in (follows or {"plan": PLAN_VERSION}).items()}
    asset = names.asset(receipt.stage)
    yield internals.materialization(asset, receipt.shard, shard_metadata(pipeline, receipt), receipt.digest, inputs)
    yield from shard_evaluations(instance, pipeline, plan, receipt, selected)


def shard_evaluations(
    instance: dg.DagsterInstance,
    pipeline: Pipeline,
    plan: Plan,
    receipt: Receipt,
    selected: Collection[dg.AssetCheckKey] | None = None,
) -> Iterator[dg.AssetCheckEvaluation]:
    asset = Names(pipeline.recipe).asset(receipt.stage)
    for check in checks_of(pipeline, receipt.stage):
        if selected is None or dg.AssetCheckKey(asset, check.name) in selected:
            judged = evaluation(pipeline, plan, receipt.stage, receipt.shard, check, check.judge(receipt))
            yield internals.on_latest(instance, judged)


def out_of_date(
    instance: dg.DagsterInstance, pipeline: Pipeline, plan: Plan, shard: str, state: ShardState
) -> dg.AssetCheckEvaluation:
    stage, reason = next(iter(state.stale.items()))
    verdict = Verdict(False, f"Out of date from {stage} on: {reason}.")
    return internals.on_latest(instance, evaluation(pipeline, plan, pipeline.last, shard, UP_TO_DATE, verdict))


def catch_up(
    instance: dg.DagsterInstance, run: dg.DagsterRun, pipeline: Pipeline, plan: Plan, states: States, seconds: float
) -> bool:
    """Make the UI show what is on the disk, for about so long. False if some is left for another call."""
    deadline = monotonic() + seconds
    for events in _lacking(instance, pipeline, plan, states):
        for event in events:
            internals.record(instance, run, event)
        if monotonic() > deadline:
            return False
    return True


def _lacking(instance: dg.DagsterInstance, pipeline: Pipeline, plan: Plan, states: States) -> Iterator[Events]:
    """The most telling first, in groups that belong together."""
    names, published = Names(pipeline.recipe), is_published(pipeline, output_of(pipeline.recipe), plan, states)
    if not published and _is_complete(instance, pipeline):
        yield iter([unpublished(instance, pipeline)])
    up_to_date = internals.shown_verdicts(instance, dg.AssetCheckKey(names.asset(pipeline.last), UP_TO_DATE.name))
    packed = internals.data_versions(instance, names.asset(pipeline.last))
    for shard, state in states.items():
        if state.stale and shard in packed and up_to_date.get(shard, True):
            yield iter([out_of_date(instance, pipeline, plan, shard, state)])

    has_failures = bool(instance.get_run_ids(dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE]), limit=1))
    for stage in pipeline.stages:
        asset = names.asset(stage)
        built = {shard: state.fresh[stage] for shard, state in states.items() if stage in state.fresh}
        if pipeline.stages[stage] is pipeline.whole:
            before = names.asset(pipeline.stages[stage].follows[0])
            if built and len(built) == len(states) and _is_behind(instance, asset, before):
                yield iter([whole_materialization(instance, pipeline, list(built.values()))])
            continue
        seen = packed if stage == pipeline.last else internals.data_versions(instance, asset) if built else {}
        red = _red_shards(instance, pipeline, stage, published) if built and has_failures else set()
        judged = [internals.shown_verdicts(instance, check) for check in _checks(pipeline, stage) if built]
        for shard, receipt in built.items():
            if seen.get(shard) != receipt.digest or shard in red:
                yield shard_events(instance, pipeline, plan, receipt)
            # A warning goes when the files were only touched, or the edit was taken back.
            elif any(shard not in shown for shown in judged) or (stage == pipeline.last and not up_to_date.get(shard)):
                yield shard_evaluations(instance, pipeline, plan, receipt)
    if published:
        yield _dataset_events(instance, pipeline, plan, states)


def _red_shards(instance: dg.DagsterInstance, pipeline: Pipeline, stage: str, published: bool) -> set[str | None]:
    """A failed run marks all of its range, built or not; and a check's error outlives a raised `max_rejected`."""
    names, checks = Names(pipeline.recipe), _checks(pipeline, stage) if published else []
    errors = (shard for check in checks for shard in internals.shown_errors(instance, check))
    return {*internals.failed_shards(instance, names.asset(stage), names.partitions), *errors}


def _checks(pipeline: Pipeline, stage: str) -> list[dg.AssetCheckKey]:
    return [dg.AssetCheckKey(Names(pipeline.recipe).asset(stage), check.name) for check in checks_of(pipeline, stage)]


def _is_behind(instance: dg.DagsterInstance, asset: dg.AssetKey, before: dg.AssetKey) -> bool:
    shown, newest = internals.latest(instance, asset), internals.latest(instance, before)
    return newest is not None and not (shown and shown.storage_id > newest.storage_id)


def _dataset_events(instance: dg.DagsterInstance, pipeline: Pipeline, plan: Plan, states: States) -> Events:
    names, storage = Names(pipeline.recipe), output_of(pipeline.recipe)
    asset, manifest = names.asset("dataset"), version_manifest(storage, storage.current())
    if manifest is None:
        return
    version = internals.shown(internals.latest(instance, asset), "version")
    is_behind = _is_behind(instance, asset, names.asset(pipeline.last)) or version != manifest.version
    if not is_behind and _is_complete(instance, pipeline):
        return
    warnings = published_warnings(storage)
    if is_behind:
        published = Published(manifest, storage.url(f"versions/{manifest.version}"), plan, states, warnings)
        yield dataset_materialization(instance, pipeline, published)
    yield from published_checks(instance, pipeline, manifest.rows, warnings)


def _is_complete(instance: dg.DagsterInstance, pipeline: Pipeline) -> bool:
    """As the UI has it."""
    check = dg.AssetCheckKey(Names(pipeline.recipe).asset("dataset"), COMPLETE)
    return internals.shown_verdicts(instance, check).get(None, False)
