"""Every use of Dagster's private names, which is why its minor version is pinned.

`MaterializeResult` and `AssetCheckResult` speak for a whole range, and only at its end. So a step reports each
shard itself as it finishes, and then gives an output that lets the next step start and records nothing more.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus
from dagster._core.instance.ref import InstanceRef
from dagster_shared.record import replace

RANGE_START_TAG = "dagster/asset_partition_range_start"
RANGE_END_TAG = "dagster/asset_partition_range_end"
_DATA_VERSION_TAG = "dagster/data_version"
# Capturing a step's output costs two processes a step, and would swallow the progress bar.
_NO_CAPTURE = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}


def shard_check_spec(
    name: str, asset: dg.AssetKey, description: str, partitions: dg.DynamicPartitionsDefinition
) -> dg.AssetCheckSpec:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)
        return dg.AssetCheckSpec(name, asset=asset, description=description, partitions_def=partitions)


def materialization(
    asset: dg.AssetKey, shard: str, metadata: Mapping[str, Any], version: str, inputs: Mapping[dg.AssetKey, str]
) -> dg.AssetMaterialization:
    """With all of its provenance; without that, Dagster would judge staleness by the clock."""
    tags = {
        _DATA_VERSION_TAG: version,
        "dagster/data_version_is_user_provided": "true",
        "dagster/code_version": "1",
    }
    for key, input_version in inputs.items():
        tags[f"dagster/input_data_version/{key.to_user_string()}"] = input_version
        tags[f"dagster/input_event_pointer/{key.to_user_string()}"] = "NULL"
    return dg.AssetMaterialization(asset, partition=shard, metadata=metadata, tags=tags)


def on_latest(instance: dg.DagsterInstance, evaluation: dg.AssetCheckEvaluation) -> dg.AssetCheckEvaluation:
    """Tie an evaluation to its shard's latest materialization. The UI shows only one that is so tied."""
    wanted = dg.AssetRecordsFilter(evaluation.asset_key, asset_partitions=[str(evaluation.partition)])
    for record in instance.fetch_materializations(wanted, limit=1).records:
        target = AssetCheckEvaluationTargetMaterializationData(
            storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
        )
        return replace(evaluation, target_materialization_data=target)
    return evaluation


def silent_output(context: dg.AssetExecutionContext, asset: dg.AssetKey) -> dg.Output[None]:
    name = context.assets_def.get_output_name_for_asset_key(asset)
    return dg.Output(None, name, metadata={SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True})


def free_slots(instance: dg.DagsterInstance, run_id: str) -> None:
    if instance.event_log_storage.supports_global_concurrency_limits:
        instance.event_log_storage.free_concurrency_slots_for_run(run_id)


def data_versions(instance: dg.DagsterInstance, asset: dg.AssetKey) -> Mapping[str, str]:
    """The data version of each shard's latest materialization."""
    tags = instance.event_log_storage.get_latest_tags_by_partition(
        asset, dg.DagsterEventType.ASSET_MATERIALIZATION, [_DATA_VERSION_TAG]
    )
    return {shard: found[_DATA_VERSION_TAG] for shard, found in tags.items()}


def assets_in_backfills(instance: dg.DagsterInstance) -> set[dg.AssetKey]:
    backfills = instance.get_backfills(filters=BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED]))
    return {key for backfill in backfills for key in backfill.asset_selection or ()}


def instance_at(home: Path) -> dg.DagsterInstance:
    overrides = {"compute_logs": _NO_CAPTURE, "telemetry": {"enabled": False}}
    return dg.DagsterInstance.from_ref(InstanceRef.from_dir(str(home), overrides=overrides))
