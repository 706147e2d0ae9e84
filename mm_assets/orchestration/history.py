"""Receipts as Dagster's events, and what its history lacks of what is on the disk."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from time import monotonic
from typing import Any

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
from mm_assets.orchestration.metadata import as_metadata, dataset_metadata, shard_metadata, whole_metadata
from mm_assets.orchestration.names import Names
from mm_assets.publishing.dataset import Published, is_published
from mm_assets.publishing.record import published_warnings
from mm_assets.recipe import Recipe
from mm_assets.words import counted

PLAN_VERSION = "plan"
"""Were it the plan's own, Dagster would call every shard stale. `shard_up_to_date` says which ones really are.

A stage that sees the whole dataset has this version too."""
COMPLETE, WARNINGS = "dataset_complete", "dataset_warnings"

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


def shard_materialization(pipeline: Pipeline, receipt: Receipt) -> dg.AssetMaterialization:
    names = Names(pipeline.recipe)
    whole = pipeline.whole and pipeline.whole.name
    follows = {name: PLAN_VERSION if name == whole else digest for name, digest in receipt.follows.items()}
    inputs = {names.asset(name): digest for name, digest in (follows or {"plan": PLAN_VERSION}).items()}
    asset = names.asset(receipt.stage)
    return internals.materialization(asset, receipt.shard, shard_metadata(pipeline, receipt), receipt.digest, inputs)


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


def warnings_check(warnings: list[str]) -> dict[str, Any]:
    """The fields of that check's result. The sentences may quote a user's text, so they are no Markdown."""
    return {
        "passed": not warnings,
        "severity": dg.AssetCheckSeverity.WARN,
        "description": f"{counted(len(warnings), 'warning')} to read before training." if warnings else "No warnings.",
        "metadata": as_metadata({f"warning {number}": warning for number, warning in enumerate(warnings, 1)}),
    }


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
    names = Names(pipeline.recipe)
    up_to_date = internals.shown_verdicts(instance, dg.AssetCheckKey(names.asset(pipeline.last), UP_TO_DATE.name))
    packed = internals.data_versions(instance, names.asset(pipeline.last))
    for shard, state in states.items():
        if state.stale and shard in packed and up_to_date.get(shard, True):
            yield iter([out_of_date(instance, pipeline, plan, shard, state)])

    has_failures = bool(instance.get_run_ids(dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE]), limit=1))
    published = is_published(pipeline, output_of(pipeline.recipe), plan, states)
    for stage in pipeline.stages:
        asset = names.asset(stage)
        built = {shard: state.fresh[stage] for shard, state in states.items() if stage in state.fresh}
        if pipeline.stages[stage] is pipeline.whole:
            yield _whole_events(instance, pipeline, list(built.values()) if len(built) == len(states) else [])
            continue
        seen = packed if stage == pipeline.last else internals.data_versions(instance, asset) if built else {}
        red = _red_shards(instance, pipeline, stage, published) if built and has_failures else set()
        judged = [internals.shown_verdicts(instance, check) for check in _checks(pipeline, stage) if built]
        for shard, receipt in built.items():
            if seen.get(shard) != receipt.digest or shard in red:
                yield _shard_events(instance, pipeline, plan, receipt)
            # A warning goes when the files were only touched, or the edit was taken back.
            elif any(shard not in shown for shown in judged) or (stage == pipeline.last and not up_to_date.get(shard)):
                yield shard_evaluations(instance, pipeline, plan, receipt)
    if published:
        yield _dataset_events(instance, pipeline)


def _red_shards(instance: dg.DagsterInstance, pipeline: Pipeline, stage: str, published: bool) -> set[str | None]:
    """A failed run marks all of its range, built or not; and a check's error outlives a raised `max_rejected`."""
    names, checks = Names(pipeline.recipe), _checks(pipeline, stage) if published else []
    errors = (shard for check in checks for shard in internals.shown_errors(instance, check))
    return {*internals.failed_shards(instance, names.asset(stage), names.partitions), *errors}


def _checks(pipeline: Pipeline, stage: str) -> list[dg.AssetCheckKey]:
    return [dg.AssetCheckKey(Names(pipeline.recipe).asset(stage), check.name) for check in checks_of(pipeline, stage)]


def _shard_events(instance: dg.DagsterInstance, pipeline: Pipeline, plan: Plan, receipt: Receipt) -> Events:
    yield shard_materialization(pipeline, receipt)
    yield from shard_evaluations(instance, pipeline, plan, receipt)


def _whole_events(instance: dg.DagsterInstance, pipeline: Pipeline, receipts: list[Receipt]) -> Events:
    names = Names(pipeline.recipe)
    for receipt in receipts[:1]:
        asset, before = names.asset(receipt.stage), names.asset(next(iter(receipt.follows)))
        shown, newest = internals.latest(instance, asset), internals.latest(instance, before)
        if newest and not (shown and shown.storage_id > newest.storage_id):
            inputs, metadata = {before: receipt.facts[SEEN]}, whole_metadata(receipts)
            yield internals.materialization(asset, None, metadata, PLAN_VERSION, inputs, since=newest.storage_id)


def _dataset_events(instance: dg.DagsterInstance, pipeline: Pipeline) -> Events:
    names, storage = Names(pipeline.recipe), output_of(pipeline.recipe)
    asset, manifest = names.asset("dataset"), version_manifest(storage, storage.current())
    shown, packed = internals.latest(instance, asset), internals.latest(instance, names.asset(pipeline.last))
    if manifest is None or packed is None:
        return
    is_complete = internals.shown_verdicts(instance, dg.AssetCheckKey(asset, COMPLETE)).get(None)
    if is_complete and shown and shown.storage_id > packed.storage_id:
        return
    metadata = dataset_metadata(Published(manifest, storage.url(f"versions/{manifest.version}"), 0.0))
    inputs = {names.asset(pipeline.last): manifest.fingerprint}
    yield internals.materialization(asset, None, metadata, manifest.fingerprint, inputs, since=packed.storage_id)
    yield internals.on_latest(instance, dg.AssetCheckEvaluation(asset, COMPLETE, True, {"rows": manifest.rows}))
    warned = dg.AssetCheckEvaluation(asset, WARNINGS, **warnings_check(published_warnings(storage)))
    yield internals.on_latest(instance, warned)
