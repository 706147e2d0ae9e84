"""The sensors and the schedule, ticked by hand, with the runs that they ask for executed in this process."""

import os
import socket
import threading
import time
from types import SimpleNamespace

import dagster as dg
import pytest

from mm_assets import build, build_definitions
from mm_assets.engine.plan import read_plan
from mm_assets.engine.running import BUILD_LOCK, output_of
from mm_assets.orchestration import automation, internals
from mm_assets.orchestration.names import DRIVER_TAG, PROCESS_TAG, RECIPE_TAG
from mm_assets.orchestration.runs import close_dead_runs, this_process
from tests.orchestration.encoders import RESOURCES, build_without_dagster
from tests.orchestration.reading import complaints, encoded, failing, version_of
from tests.orchestration.servers import wait_for

STAGES = ["raw_parquet", "captions", "text_embeddings", "video_latents", "packed_shards"]
DEAD = f"{socket.gethostname()} {os.getpid()} 0"


class Ticker:
    def __init__(self, project, instance):
        project.set(watch=True, schedule={"cron": "@daily"}, source={"asset": "table"})
        self.definitions, self.instance, self.cursors = build_definitions(project.path, RESOURCES), instance, {}

    def tick(self, name):
        """The runs that it asks for."""
        options = {"instance": self.instance, "repository_def": self.definitions.get_repository_def()}
        if name == "schedule":
            context = dg.build_schedule_context(**options)
            return self.definitions.resolve_schedule_def("tiny_schedule").evaluate_tick(context).run_requests
        context = dg.build_sensor_context(
            cursor=self.cursors.get(name), resources=self.definitions.resources, **options
        )
        result = self.definitions.resolve_sensor_def(f"tiny_{name}").evaluate_tick(context)
        self.cursors[name] = result.cursor
        return result.run_requests

    def run(self, job="tiny_build", **options):
        job = self.definitions.resolve_job_def(job)
        return job.execute_in_process(instance=self.instance, raise_on_error=False, **options).dagster_run

    def materialize(self, *assets, shard=None, **options):
        selection = [dg.AssetKey(["tiny", asset]) for asset in assets]
        return self.run("__ASSET_JOB", asset_selection=selection, partition_key=shard, **options)

    def finish(self):
        """All runs up to the third tick in a row that asks for none."""
        runs, idle = [], 0
        while idle < 3:
            requests = self.tick("finish")
            runs += [self.run(one.job_name, asset_selection=one.asset_selection, tags=one.tags) for one in requests]
            idle = 0 if requests else idle + 1
            assert len(runs) < 10
        return runs

    def start(self, job="tiny_build", **tags):
        run = dg.DagsterRun(job, tags={RECIPE_TAG: "tiny", **tags}, status=dg.DagsterRunStatus.STARTED)
        return self.instance.add_run(run)


@pytest.fixture
def ticker(project, instance):
    return Ticker(project, instance)


@pytest.fixture
def ticker_on_disk(project, instance_on_disk):
    """A schedule's context and the pools need such an instance, which is slower."""
    return Ticker(project, instance_on_disk)


def test_the_finishing_sensor_starts_nothing_unasked_and_finishes_a_plan_once_in_one_run(project, instance, ticker):
    assert ticker.finish() == [] and not project.out.exists()
    assert instance.get_dynamic_partitions("tiny_shards") == ["train-00000"]
    ticker.materialize("plan")
    (run,) = ticker.finish()
    assert version_of(project) == 1 and complaints(instance, run) == []
    project.set_text(0, "another caption")
    next(project.out.glob("current/*.tar")).unlink()
    assert ticker.finish() == []


def test_the_job_builds_and_publishes_by_itself_and_takes_the_config_of_plan(project, ticker):
    assert ticker.run(run_config={"ops": {"tiny__plan": {"config": {"retry": True}}}}).is_success
    assert version_of(project) == 1 and read_plan(output_of(project.recipe)).retry
    assert ticker.finish() == []


def test_a_job_takes_the_resources_of_the_definitions_that_it_ends_up_in(project, instance):
    ours = build_definitions(project.path)
    resources = ours.resources | {f"tiny_{name}": resource for name, resource in RESOURCES.items()}
    theirs = dg.Definitions(assets=ours.assets, sensors=ours.sensors, jobs=ours.jobs, resources=resources)
    assert theirs.resolve_job_def("tiny_build").execute_in_process(instance=instance).success
    assert version_of(project) == 1


def test_a_plan_with_nothing_to_do_launches_nothing_and_touched_files_load_no_model(project, instance, ticker):
    build_without_dagster(project)
    (project.folder / "loads.txt").unlink()
    ticker.materialize("plan")
    assert ticker.finish() == []
    project.file(0).touch()
    ticker.materialize("plan")
    assert [run.is_success for run in ticker.finish()] == [True] and not (project.folder / "loads.txt").exists()
    assert version_of(project) == 1 and not failing(instance, "tiny", "packed_shards", "shard_up_to_date")


def test_a_failure_is_not_tried_again_until_the_next_plan(project, instance, ticker):
    (project.folder / "broken").touch()
    ticker.materialize("plan")
    assert [run.is_success for run in ticker.finish()] == [False]
    (project.folder / "broken").unlink()
    assert ticker.finish() == []
    ticker.materialize("plan")
    ticker.finish()
    assert (version_of(project), encoded(instance, "tiny", "text_embeddings")) == (1, 3)


@pytest.mark.parametrize("way", ["the same job", "the job of the shards", "single assets"])
def test_every_way_of_finishing_the_last_shard_publishes(project, instance, ticker, way):
    (project.folder / "broken").touch()
    ticker.materialize("plan")
    (failed,) = ticker.finish()
    (project.folder / "broken").unlink()
    if way == "the same job":
        ticker.run(failed.job_name, tags=failed.tags)
    for shard in instance.get_dynamic_partitions("tiny_shards") if way != "the same job" else ():
        assert ticker.finish() == [] and version_of(project) is None
        if way == "single assets":
            assert all(ticker.materialize(stage, shard=shard).is_success for stage in STAGES)
        else:
            ticker.run("tiny_build_shards", partition_key=shard, tags=failed.tags)
    ticker.finish()
    assert version_of(project) == 1


def test_the_last_shard_is_published_though_another_run_fails_before_the_next_tick(project, instance, ticker):
    instance.report_run_canceled(ticker.materialize("plan"))
    assert ticker.finish() == []
    for shard in instance.get_dynamic_partitions("tiny_shards"):
        ticker.run("tiny_build_shards", partition_key=shard)
    instance.report_run_failed(ticker.start("tiny_build_shards"))
    assert [run.job_name for run in ticker.finish()] == ["tiny_publish"] and version_of(project) == 1


def test_a_plan_that_left_nothing_to_do_is_not_taken_up_after_a_later_run(project, ticker):
    build_without_dagster(project)
    ticker.materialize("plan")
    assert ticker.finish() == []
    next(project.out.glob("current/*.tar")).unlink()
    assert ticker.materialize("raw_parquet", shard="train-00000").is_success
    assert ticker.finish() == []


def test_a_refused_publication_is_not_tried_again(project, ticker):
    project.set(max_rejected=0.1)
    project.replace_file(0, b"no picture")
    ticker = Ticker(project, ticker.instance)
    ticker.materialize("plan")
    assert [run.is_success for run in ticker.finish()] == [False] and version_of(project) is None


def test_a_build_that_was_stopped_is_not_taken_up_by_the_sensor(project, instance, ticker):
    (project.folder / "broken").touch()
    ticker.run()
    (project.folder / "broken").unlink()
    assert ticker.finish() == []
    instance.report_run_canceled(ticker.materialize("plan"))
    assert ticker.finish() == []


def test_the_job_waits_for_a_build_from_the_command_line(project, ticker_on_disk):
    ticker, storage, ended = ticker_on_disk, output_of(project.recipe), []
    with storage.lock(BUILD_LOCK):
        job = threading.Thread(target=lambda: ended.append(ticker.run()))
        job.start()
        wait_for(lambda: "Waiting for another build" in logged(ticker.instance))
        assert read_plan(storage) is None
        # By this tag it is found to be dead, should it be killed as it waits.
        assert ticker.instance.get_runs()[0].tags[PROCESS_TAG].startswith(this_process())
    job.join()
    assert ended[0].is_success and version_of(project) == 1


def logged(instance):
    return " ".join(line.user_message for run in instance.get_runs() for line in instance.all_logs(run.run_id))


def test_a_tick_during_a_build_starts_no_second_one(project, ticker_on_disk):
    ticker, instance = ticker_on_disk, ticker_on_disk.instance

    def asked():
        return [name for name in ("schedule", "watch", "upstream") if ticker.tick(name)]

    build_without_dagster(project)
    project.set_text(0, "another caption")
    instance.report_runless_asset_event(dg.AssetMaterialization("table"))
    with output_of(project.recipe).lock(BUILD_LOCK):
        assert asked() == []
    run = ticker.start(**{DRIVER_TAG: "command line", PROCESS_TAG: this_process()})
    assert asked() == []
    instance.report_run_failed(run)
    assert asked() == ["schedule", "watch", "upstream"]
    assert asked() == ["schedule"]


def test_the_watch_and_the_upstream_sensor_ask_only_for_what_has_not_been_planned(project, instance, ticker):
    instance.report_runless_asset_event(dg.AssetMaterialization("table"))
    build(project.path, resources=RESOURCES, instance=instance)
    assert not ticker.tick("watch") and not ticker.tick("upstream")
    project.replace_file(1)
    assert ticker.tick("watch") and not ticker.tick("watch")
    project.add_rows(1)
    assert ticker.tick("watch")
    (project.folder / "rows.parquet").unlink()
    assert not ticker.tick("watch")


SLOW = """
import time
from pathlib import Path

def slow(row):
    Path(__file__).with_name("read").touch()
    while Path(__file__).with_name("slow").exists():
        time.sleep(0.05)
    return row
"""


def test_the_watch_leaves_a_source_that_it_cannot_read_in_a_tick_to_runs_at_intervals(project, instance, monkeypatch):
    (project.folder / "mine.py").write_text(SLOW)
    project.set(source={"transform": "mine:slow"})
    ticker, now = Ticker(project, instance), time.time() - 1000
    monkeypatch.setattr(automation, "time", SimpleNamespace(time=lambda: now))
    monkeypatch.setattr(automation, "_LOOK_SECONDS", 0.001)
    (project.folder / "slow").touch()
    assert ticker.tick("watch") and not ticker.tick("watch")
    (project.folder / "slow").unlink()
    wait_for(lambda: "watch" not in (thread.name for thread in threading.enumerate()))
    assert ticker.run().is_success
    now = time.time()
    assert not ticker.tick("watch")

    (project.folder / "read").unlink()
    now += 3600
    assert ticker.tick("watch") and not (project.folder / "read").exists()
    monkeypatch.setattr(automation, "_LOOK_SECONDS", 100)
    now += 3600
    assert not ticker.tick("watch") and (project.folder / "read").exists()


def test_our_dead_runs_give_up_the_pool_and_others_are_left_alone(ticker_on_disk):
    ticker, instance = ticker_on_disk, ticker_on_disk.instance
    killed = ticker.start(**{DRIVER_TAG: "command line", PROCESS_TAG: DEAD})
    failed, again = ticker.start(), ticker.start(**{PROCESS_TAG: f"{DEAD} {killed.run_id}"})
    elsewhere = ticker.start(**{DRIVER_TAG: "command line", PROCESS_TAG: f"other-{DEAD}"})
    instance.event_log_storage.set_concurrency_slots("gpu", 4)
    for run in (killed, failed, again, elsewhere):
        instance.event_log_storage.claim_concurrency_slot("gpu", run.run_id, "step")
    instance.report_run_failed(failed)
    alive = {run.run_id for run in close_dead_runs(instance)}
    assert alive == internals.runs_in_pools(instance) == {again.run_id, elsewhere.run_id}
    assert instance.get_run_by_id(killed.run_id).is_failure
