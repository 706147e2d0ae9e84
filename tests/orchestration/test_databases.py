import os
import queue

import dagster as dg
import psutil

from mm_assets.orchestration.databases import kept_open
from mm_assets.orchestration.instance import open_instance


def open_databases():
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(os.environ["DAGSTER_HOME"])]


def test_the_ui_follows_a_run_while_its_files_are_kept_open(instance_on_disk):
    run, heard = instance_on_disk.add_run(dg.DagsterRun("job")), queue.SimpleQueue()
    with open_instance() as ui, kept_open(instance_on_disk):
        instance_on_disk.report_engine_event("before", run)
        ui.watch_event_logs(run.run_id, None, lambda event, cursor: heard.put(event.message))
        instance_on_disk.report_engine_event("after", run)
        instance_on_disk.report_runless_asset_event(dg.AssetMaterialization("shard"))

        assert [heard.get(timeout=30), heard.get(timeout=30)] == ["before", "after"]
        assert ui.get_latest_materialization_event(dg.AssetKey("shard"))


def test_few_files_are_open_however_many_runs_there_are_and_none_afterwards(instance_on_disk):
    with kept_open(instance_on_disk):
        for _ in range(5):
            instance_on_disk.report_engine_event("begun", instance_on_disk.add_run(dg.DagsterRun("job")))
        instance_on_disk.report_runless_asset_event(dg.AssetMaterialization("first"))
        assert len({path for path in open_databases() if path.endswith(".db")}) == 3
    instance_on_disk.report_runless_asset_event(dg.AssetMaterialization("second"))

    assert not open_databases()
    assert sorted(instance_on_disk.all_asset_keys()) == [dg.AssetKey("first"), dg.AssetKey("second")]
