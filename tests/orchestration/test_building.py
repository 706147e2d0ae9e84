import subprocess
import sys

import dagster as dg
import psutil
import pytest

from mm_assets import build
from mm_assets.engine.progress import Listener
from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.orchestration import building
from mm_assets.orchestration.instance import open_instance
from mm_assets.orchestration.internals import RANGE_END_TAG, RANGE_START_TAG
from mm_assets.orchestration.names import DRIVER_TAG, OUTPUT_TAG, PROCESS_TAG, RECIPE_TAG
from mm_assets.orchestration.runs import this_process
from tests.driving import drive
from tests.projects import Project, tars_of


@pytest.fixture
def instance(tmp_path, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
    with open_instance() as opened:
        yield opened


def hold_the_pool(instance, **tags):
    run = dg.DagsterRun("other", status=dg.DagsterRunStatus.STARTED, tags={DRIVER_TAG: "1", RECIPE_TAG: "x", **tags})
    instance.add_run(run)
    instance.event_log_storage.initialize_concurrency_limit_to_default("gpu")
    assert instance.event_log_storage.claim_concurrency_slot("gpu", run.run_id, "step").is_claimed
    return run.run_id


def test_a_build_that_was_killed_on_another_host_gives_up_the_pool(tmp_path, instance):
    project = Project(tmp_path / "p", rows=2)
    killed = hold_the_pool(instance, **{PROCESS_TAG: "elsewhere 1 1", OUTPUT_TAG: fingerprint(str(project.out))})
    assert build(project.path, instance=instance).packed == 2
    assert instance.get_run_by_id(killed).is_failure


def test_a_build_says_whom_it_waits_for_and_goes_on_when_that_is_killed(tmp_path, instance):
    project, notes = Project(tmp_path / "p", rows=2), []
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        process = f"{this_process().split()[0]} {other.pid} {psutil.Process(other.pid).create_time():.0f}"
        holder = hold_the_pool(instance, **{PROCESS_TAG: process})

        class Killer(Listener):
            def note(self, message):
                notes.append(message)
                other.kill()

        assert build(project.path, instance=instance, listener=Killer()).packed == 2
    assert holder in notes[0]


def test_a_shard_that_is_dropped_under_a_build_is_an_error_and_no_hang(tmp_path, instance):
    project = Project(tmp_path / "p", rows=12)

    class Dropper(Listener):
        def started(self, stage):
            if stage == "raw_parquet":
                instance.delete_dynamic_partition("tiny_shards", "train-00001")

    with pytest.raises(BuildError, match="Build again"):
        build(project.path, instance=instance, listener=Dropper())
    assert build(project.path, instance=instance).packed == 12


def test_many_shards_are_built_in_several_runs_with_the_same_bytes(tmp_path, instance, monkeypatch):
    whole, parted = (Project(tmp_path / name, rows=5, task="clip", samples_per_shard=1) for name in ("whole", "parted"))
    expected = tars_of(drive(whole.path).path)
    monkeypatch.setattr(building, "_SHARDS_PER_RUN", 2)
    monkeypatch.setattr(building, "_SHARDS_PER_WORKER", 3)

    assert tars_of(build(parted.path, instance=instance).path) == expected
    runs = instance.get_runs(dg.RunsFilter(job_name="tiny_build_shards"), ascending=True)
    assert [(run.tags[RANGE_START_TAG], run.tags[RANGE_END_TAG]) for run in runs] == [
        ("train-00000", "train-00002"),
        ("train-00003", "train-00004"),
    ]
