import json
import os
import shutil
import signal

import pytest

import mm_assets
from mm_assets.orchestration.instance import open_instance
from mm_assets.shards.verify import verify
from tests.columns import ALL, counts, edit_code, with_columns
from tests.driving import drive
from tests.projects import Project, tars_of
from tests.stages.processes import (
    ForkedBuild,
    building,
    descendants,
    kill_alone,
    killed_at_change,
    survivors,
    wait_for_file,
)
from tests.stages.steps import assert_sound, files_in

PUBLISHING = "out/work/staging out/versions/*"
# For each task, the files at whose appearance first builds are killed, one after another; then rebuilds.
POINTS = {
    "diffusion": (
        ["home/history/runs.db", "out/work/text_embeddings/*/receipt.json"],
        ["out/work/video_latents/*/*"],
    ),
    "clip": (["out/work/plan/*"], ["out/work/packed_shards/*/*", "out/current"]),
    "control": (["out/work/pictures/*/receipt.json"], [PUBLISHING]),
    "conversation": ([PUBLISHING], ["out/work/raw_parquet/*/*"]),
}


@pytest.fixture
def make_project(tmp_path, tmp_path_factory, monkeypatch):
    def make(task):
        # Making an instance takes seconds, so only the build that is killed while it does so gets a new one.
        home = tmp_path / "p" / "home" if task == "diffusion" else tmp_path_factory.getbasetemp() / "killed-runs"
        monkeypatch.setenv("DAGSTER_HOME", str(home))
        return Project(tmp_path / "p", task, rows=12, validation=0.2)

    return make


def undisturbed(project):
    """The same builds in turn, in an output of their own."""
    return drive(project.recipe.model_copy(update={"output": "undisturbed"}))


def kill_at(project, points):
    for point in points:
        with ForkedBuild(project) as process:
            wait_for_file(process, project.folder, *point.split())
            assert kill_alone(process.pid) == [], "no process outlives the build"
            assert process.wait() == -signal.SIGKILL
        if (project.out / "current").is_symlink():
            assert verify(project.out / "current").problems == []


def finish(project, through_dagster=False):
    result = mm_assets.build(project.path) if through_dagster else project.build()
    expected = undisturbed(project)
    assert (tars_of(result.path), result.version) == (tars_of(expected.path), expected.version)
    assert verify(result.path).problems == []
    assert [name for name in files_in(project.out / "work") if name.endswith((".tmp", ".tar"))] == []
    if through_dagster:
        with open_instance() as instance:
            assert all(run.is_finished for run in instance.get_runs())
    return result


@pytest.mark.parametrize("task", POINTS)
def test_killed_builds_finish_byte_for_byte_as_undisturbed_ones(make_project, task):
    project, (first, later) = make_project(task), POINTS[task]
    kill_at(project, first)
    # This build of `diffusion` needs the pool's one slot, which the killed run held.
    result = finish(project, through_dagster=task == "diffusion")
    assert result.texts_encoded < result.rows, "finished shards are kept"
    for number in (0, 1, 2):
        project.replace_file(number)
    project.remove_row(5)
    project.set(samples_per_shard=5)
    kill_at(project, later)
    assert_sound(project, finish(project, through_dagster=task == "clip"))


def test_builds_that_are_killed_in_their_columns_finish_byte_for_byte(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path_factory.getbasetemp() / "killed-runs"))
    # Like a network's, these values depend a little on the batch that they were computed in.
    code = "\ndef batched(items):\n    return [float(i.frames.std() + items[0].frames.std() / 1e6) for i in items]\n"
    columns = ALL | {"batched": {"use": "mine:batched", "batch_size": 3}}
    project = with_columns(tmp_path, columns, code=code, rows=12, filters={"columns": {"brightness": [130, None]}})
    kill_at(project, ["out/work/frames-*/*/*", "out/work/colour/*/receipt.json"])
    counts(project)
    result = finish(project)
    assert result.computed["brightness"] == 0 and result.computed["colour"] < result.packed < 12
    edit_code(project, "frames.mean()", "frames.mean() + 9")
    project.replace_file(0)
    kill_at(project, ["out/work/brightness/*/receipt.json", "out/work/batched/*/*"])
    assert finish(project).packed > result.packed
    assert not list(project.out.glob("work/frames-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_says_so_and_leaves_no_process(make_project, number):
    project = make_project("clip")
    with building(project) as process:
        wait_for_file(process, project.out, "work/raw_parquet/*/receipt.json")
        others = descendants(process.pid)
        # A terminal sends Ctrl-C to the whole group; a scheduler sends SIGTERM to the process.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, survivors(others)) == (130, []), errors
    assert "Interrupted" in json.loads(output)["error"]
    assert "Traceback" not in errors
    finish(project)


def test_a_kill_while_cleaning_up_leaves_every_version_whole_and_costs_nothing(make_project, tmp_path):
    project = make_project("clip")
    project.set(samples_per_shard=8, retention={"versions": 2, "days": 0})
    for number in range(3):
        project.build(), undisturbed(project)
        project.replace_file(number)
    expected = undisturbed(project)
    shutil.move(project.out, tmp_path / "before")
    for step in range(0, 1000, 9):
        shutil.rmtree(project.out, ignore_errors=True)
        shutil.copytree(tmp_path / "before", project.out, symlinks=True)
        killed = killed_at_change(step, project.folder, "build", project.path, after="versions/4")
        assert all(verify(file.parent).problems == [] for file in project.out.glob("versions/*/manifest.json"))
        result = project.build()
        assert (result.media_encoded, result.version, tars_of(result.path)) == (0, 4, tars_of(expected.path))
        assert len(files_in(project.out / "catalog")) == len(files_in(project.folder / "undisturbed/catalog"))
        assert {part.parts[-3] for part in project.out.glob("work/*/*/*.arrow")} == {"raw_parquet"}
        if not killed:
            break
    assert step > 20


def test_two_recipes_of_one_name_are_built_at_once(tmp_path, make_project):
    one, other = make_project("clip"), Project(tmp_path / "q", "clip", rows=5, samples_per_shard=1)
    with ForkedBuild(one) as first, ForkedBuild(other) as second:
        outputs = [process.communicate(timeout=120) for process in (first, second)]
    assert [json.loads(output).get("packed") for output, _ in outputs] == [12, 5], outputs


def test_two_builds_of_one_output_do_the_work_once(make_project):
    project = make_project("clip")
    with ForkedBuild(project) as first, ForkedBuild(project) as second:
        outputs = [process.communicate(timeout=120) for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), outputs
    results = [json.loads(output) for output, _ in outputs]
    assert sorted((result["media_encoded"], result["version"]) for result in results) == [(0, 1), (12, 1)]
    assert tars_of(project.out / "current") == tars_of(undisturbed(project).path)
