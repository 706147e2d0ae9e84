"""The steps of one run, overlapping as they do under the daemon."""

import dagster as dg
import pytest

from mm_assets import build, build_definitions
from mm_assets.compute.driver import Driver
from mm_assets.errors import BuildError
from mm_assets.orchestration import internals
from mm_assets.planning.plan import make_plan
from tests.columns import with_columns
from tests.orchestration.reading import captions_of

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@pytest.fixture
def project(tmp_path, instance, monkeypatch):
    monkeypatch.setattr(internals, "is_in_one_process", lambda context: True)
    project = with_columns(tmp_path, {"shine": "mine:brightness"}, rows=2)
    build(project.path, instance=instance)
    return project


def materialize(project, instance, *assets):
    ours, selection = build_definitions(project.path), [f"tiny/{asset}" for asset in assets]
    options = {"resources": ours.resources, "instance": instance, "partition_key": "train-00000"}
    return dg.materialize(ours.assets, QUIET, selection=selection, **options)


def test_a_selection_that_skips_a_stage_runs(project, instance):
    assert len(materialize(project, instance, "shine", "packed_shards").get_asset_materialization_events()) == 2


@pytest.mark.timeout(60)
def test_a_selection_that_skips_a_stage_fails_and_does_not_hang_when_its_first_stage_fails(project, instance):
    for file in (*project.out.glob("work/plan/*train-00000.parquet"), *project.out.glob("work/raw_parquet/*/*.json")):
        file.unlink()
    with pytest.raises(BuildError, match="mm-assets build"):
        materialize(project, instance, "raw_parquet", "packed_shards")


def test_the_steps_after_a_new_plan_follow_that_plan(project, instance, monkeypatch):
    step = Driver.step

    def planning_anew_after_the_first(driver, stage, *arguments):
        yield from step(driver, stage, *arguments)
        if stage == "raw_parquet":
            project.set_text(0, "edited during the run")
            make_plan(project.pipeline, project.pipeline.models())

    with monkeypatch.context() as patched:
        patched.setattr(Driver, "step", planning_anew_after_the_first)
        with pytest.raises(BuildError, match="needs raw_parquet, which is out of date"):
            materialize(project, instance, "raw_parquet", "shine")
    build(project.path, instance=instance)
    assert "edited during the run" in captions_of(project)
