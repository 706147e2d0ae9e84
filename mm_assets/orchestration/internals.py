"""Dagster's private names, which are why its minor version is pinned.

`MaterializeResult` and `AssetCheckResult` speak for a whole range, and only at its end. So a step reports each
shard itself as it finishes, and then gives an output that lets the next step start and records nothing more.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecordStatus
from dagster_shared.record import replace

BACKFILL_TAG = "dagster/backfill"
ROOT_RUN_TAG = "dagster/root_run_id"
_DATA_VERSION_TAG = "dagster/data_version"
_PARTITION_TAGS = ("dagster/partition", "dagster/asset_partition_range_start", "dagster/asset_partition_range_end")


@contextmanager
def without_beta_warnings() -> Iterator[None]:
    """Checks on partitions are a preview feature, and resources that an asset brings itself a beta one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)
        warnings.simplefilter("ignore", dg.BetaWarning)
        yield


def job_with(resources: Mapping[str, dg.ResourceDefinition], **options: Any) -> dg.JobDefinition:
    """A job that brings these resources, and takes the others from the definitions that it ends up in."""
    # In binding those, Dagster copies the job's sensors, and warns of an argument that it passes itself.
    warnings.filterwarnings("ignore", "Parameter `owners` of initializer", dg.BetaWarning)
    return dg.JobDefinition(resource_defs=resources, _was_explicitly_provided_resources=False, **options)


def materialization(
    asset: dg.AssetKey,
    shard: str | None,
    metadata: Mapping[str, Any],
    version: str,
    inputs: Mapping[dg.AssetKey, str],
    since: int | None = None,
) -> dg.AssetMaterialization:
    """With all of its provenance; without that, Dagster would judge staleness by the clock.

    It becomes unsynced when a shard of its inputs gets another data version after the event `since`, if that is given.
    """
    tags = {
        _DATA_VERSION_TAG: version,
        "dagster/data_version_is_user_provided": "true",
        "dagster/code_version": "1",
    }
    for key, input_version in inputs.items():
        tags[f"dagster/input_data_version/{key.to_user_string()}"] = input_version
        tags[f"dagster/input_event_pointer/{key.to_user_string()}"] = str(since or "NULL")
    return dg.AssetMaterialization(asset, partition=shard, metadata=metadata, tags=tags)


def latest(instance: dg.DagsterInstance, asset: dg.AssetKey, shard: str | None = None) -> dg.EventLogRecord | None:
    wanted = dg.AssetRecordsFilter(asset, asset_partitions=[shard] if shard else None)
    return next(iter(instance.fetch_materializations(wanted, limit=1).records), None)


def shown(record: dg.EventLogRecord | None, name: str) -> object:
    """An entry of a materialization's metadata, or None."""
    entry = record and record.asset_materialization and record.asset_materialization.metadata.get(name)
    return entry.value if entry else None


def on_latest(instance: dg.DagsterInstance, evaluation: dg.AssetCheckEvaluation) -> dg.AssetCheckEvaluation:
    """Tie an evaluation to its shard's latest materialization. The UI shows only one that is so tied."""
    found = latest(instance, evaluation.asset_key, evaluation.partition)
    if found is None:
        return evaluation
    target = AssetCheckEvaluationTargetMaterializationData(
        storage_id=found.storage_id, run_id=found.run_id, timestamp=found.timestamp
    )
    return replace(evaluation, target_materialization_data=target)


def record(
    instance: dg.DagsterInstance, run: dg.DagsterRun, event: dg.AssetMaterialization | dg.AssetCheckEvaluation
) -> None:
    """From outside a step. Dagster takes only one runless evaluation of a shard ever, so these go under `run`."""
    if isinstance(event, dg.AssetMaterialization):
        instance.report_runless_asset_event(event)
    else:
        kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION.value
        instance.report_dagster_event(dg.DagsterEvent(kind, run.job_name, event_specific_data=event), run.run_id)


def shown_verdicts(instance: dg.DagsterInstance, check: dg.AssetCheckKey) -> dict[str | None, bool]:
    """Whether the check passed, for each shard on which the UI shows a result."""
    return {
        info.partition_key: info.latest_execution_status == AssetCheckExecutionRecordStatus.SUCCEEDED
        for info in instance.event_log_storage.get_asset_check_partition_info([check])
        if info.is_current and info.latest_execution_status != AssetCheckExecutionRecordStatus.PLANNED
    }


def shown_errors(instance: dg.DagsterInstance, check: dg.AssetCheckKey) -> set[str | None]:
    """The shards on which the check has failed as an error, not as a warning."""
    failed = {shard for shard, passed in shown_verdicts(instance, check).items() if not passed}
    if not failed:
        return set()
    newest_first = instance.event_log_storage.get_asset_check_execution_history(
        check, limit=4 * len(failed) + 100, status={AssetCheckExecutionRecordStatus.FAILED}
    )
    found = [execution.evaluation for execution in reversed(newest_first) if execution.evaluation]
    severities = {evaluation.partition: evaluation.severity for evaluation in found}
    return {shard for shard in failed if severities.get(shard) == dg.AssetCheckSeverity.ERROR}


def failed_shards(instance: dg.DagsterInstance, asset: dg.AssetKey, partitions: dg.PartitionsDefinition) -> set[str]:
    """Those that the UI shows in red."""
    shards = partitions.get_partition_keys(dynamic_partitions_store=instance)
    statuses = instance.get_status_by_partition(asset, shards, partitions) or {}
    return {shard for shard, status in statuses.items() if status and status.name == "FAILED"}


def silent_outputs(context: dg.AssetExecutionContext, assets: Collection[dg.AssetKey]) -> Iterator[dg.Output[None]]:
    """Of these assets, and of the step's checks. Dagster complains of a check that has none."""
    for asset in assets:
        name = context.assets_def.get_output_name_for_asset_key(asset)
        yield dg.Output(None, name, metadata={SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True})
    for check in context.selected_asset_check_keys:
        yield dg.Output(None, context.assets_def.get_output_name_for_asset_check_key(check))


def is_in_one_process(context: dg.AssetExecutionContext) -> bool:
    return context.job_def.executor_def.name == "in_process"


def assets_to_materialize(context: dg.AssetExecutionContext) -> Collection[dg.AssetKey]:
    """By the whole run, not by this step alone."""
    return context.job_def.asset_layer.selected_asset_keys


def runs_in_pools(instance: dg.DagsterInstance) -> set[str]:
    """The runs that hold a slot, or wait for one."""
    storage = instance.event_log_storage
    return storage.get_concurrency_run_ids() if storage.supports_global_concurrency_limits else set()


def free_slots(instance: dg.DagsterInstance, run_id: str) -> None:
    instance.event_log_storage.free_concurrency_slots_for_run(run_id)


def partitions_named(run: dg.DagsterRun) -> set[str]:
    """Its one partition, or the ends of its range."""
    return {run.tags[tag] for tag in _PARTITION_TAGS if tag in run.tags}


def was_launched(run: dg.DagsterRun) -> bool:
    """By the UI or the daemon, as against executed in the process that made it."""
    return run.remote_job_origin is not None


def data_versions(instance: dg.DagsterInstance, asset: dg.AssetKey) -> Mapping[str, str]:
    """The data version of each shard's latest materialization."""
    tags = instance.event_log_storage.get_latest_tags_by_partition(
        asset, dg.DagsterEventType.ASSET_MATERIALIZATION, [_DATA_VERSION_TAG]
    )
    return {shard: found[_DATA_VERSION_TAG] for shard, found in tags.items()}


def assets_in_backfills(instance: dg.DagsterInstance) -> set[dg.AssetKey]:
    backfills = instance.get_backfills(filters=BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED]))
    return {key for backfill in backfills for key in backfill.asset_selection or ()}


def was_cancelled(instance: dg.DagsterInstance, backfill_id: str) -> bool:
    backfill = instance.get_backfill(backfill_id)
    return backfill is not None and backfill.status in (BulkActionStatus.CANCELING, BulkActionStatus.CANCELED)


def data_version(instance: dg.DagsterInstance, asset: dg.AssetKey) -> tuple[str, int | None]:
    """Of an asset that is not ours, with the event that has it."""
    found = instance.get_latest_data_version_record(asset)
    event = found and (found.asset_materialization or found.asset_observation)
    version = (event.tags or {}).get(_DATA_VERSION_TAG) if event else None
    return version or "INITIAL", found.storage_id if found else None
