import subprocess
import sys

import dagster as dg
import psutil
import pytest

from mm_assets import build
from mm_assets.engine.progress import Listener
from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.orchestration.instance import open_instance
from mm_assets.orchestration.names import DRIVER_TAG, OUTPUT_TAG, PROCESS_TAG, RECIPE_TAG
from mm_assets.orchestration.runs import this_process
from mm_assets.planning.plan import make_plan
from tests.projects import Project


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


def test_a_build_with_nothing_to_do_does_not_wait_for_the_pool(tmp_path, instance):
    project = Project(tmp_path / "p", rows=2)
    project.build()
    holder = hold_the_pool(instance, **{PROCESS_TAG: this_process()})
    assert build(project.path, instance=instance).version == 1
    assert not instance.get_run_by_id(holder).is_finished


def test_a_plan_that_is_replaced_under_a_build_is_an_error_and_no_hang(tmp_path, instance):
    project = Project(tmp_path / "p", "clip", rows=4)

    class Planner(Listener):
        def started(self, stage):
            if stage == "packed_shards":
                project.add_rows(1)
                make_plan(project.pipeline, {})

    with pytest.raises(BuildError, match="Build again"):
        build(project.path, instance=instance, listener=Planner())
    assert build(project.path, instance=instance).packed == 5
