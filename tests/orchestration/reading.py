"""What an instance holds."""

import logging

import dagster as dg

from mm_assets.shards.dataset import Dataset


def materializations(instance, name, asset):
    """Oldest first."""
    wanted = dg.AssetKey([name, asset])
    records = instance.fetch_materializations(wanted, limit=10_000, ascending=True).records
    return [record.asset_materialization for record in records]


def encoded(instance, name, asset, runs=None):
    """By Dagster's runs. What was built without it is recorded under no run."""
    ids = {run.run_id for run in runs or instance.get_runs()}
    records = instance.fetch_materializations(dg.AssetKey([name, asset]), limit=10_000).records
    return sum(record.asset_materialization.metadata["encoded"].value for record in records if record.run_id in ids)


def complaints(instance, run):
    lines = instance.all_logs(run.run_id)
    return [line.user_message for line in lines if line.level >= logging.WARNING or "did not" in line.user_message]


def evaluations(instance, name, asset, check):
    """The latest for each shard."""
    key = dg.AssetCheckKey(dg.AssetKey([name, asset]), check)
    history = instance.event_log_storage.get_asset_check_execution_history(key, limit=10_000)
    return {record.evaluation.partition: record.evaluation for record in reversed(history) if record.evaluation}


def failing(instance, name, asset, check):
    return {shard for shard, found in evaluations(instance, name, asset, check).items() if not found.passed}


def runs_of(instance, name):
    """Oldest first."""
    runs = instance.get_runs(ascending=True)
    return [
        run
        for run in runs
        if run.tags.get("mm_assets/recipe") == name or any(key.path[0] == name for key in run.asset_selection or ())
    ]


def assets_run(runs):
    return {key.path[-1] for run in runs for key in run.asset_selection or ()}


def shard_of(project, row):
    index = Dataset(str(project.out)).index(["key", "shard"]).to_pylist()
    return next(entry["shard"] for entry in index if entry["key"] == project.rows[row]["id"]).removesuffix(".tar")


def version_of(project):
    return Dataset(str(project.out)).manifest.version if (project.out / "current").exists() else None


def captions_of(project):
    return set(Dataset(str(project.out)).index(["caption"])["caption"].to_pylist())
