import errno
import os
import shutil

import pytest

from mm_assets.errors import DatasetError
from mm_assets.shards.dataset import Dataset
from mm_assets.storage.local import LocalStorage
from tests.cli.running import run
from tests.projects import Project, tars_of
from tests.stages.steps import assert_sound, work_of


@pytest.fixture
def project(tmp_path):
    """With two versions, rolled back to the first."""
    project = Project(tmp_path / "p", "clip", rows=6, keyed=True)
    project.build()
    project.set_text(0, "a wrong caption")
    project.build()
    assert run(project.folder, "rollback", "out", "1", "--json").json()["version"] == 1
    return project


def current(project):
    return Dataset(project.out).manifest.version


@pytest.mark.parametrize("meanwhile", ["nothing", "work deleted", "touched", "retention", "forgotten"])
def test_a_rollback_outlasts_builds_and_is_said(project, meanwhile):
    {
        "nothing": lambda: None,
        "work deleted": lambda: shutil.rmtree(project.out / "work"),
        "touched": lambda: os.utime(project.file(0)),
        "retention": lambda: project.set(retention={"versions": 1, "days": 0}),
        "forgotten": lambda: run(project.folder, "forget", project.path, "row-3"),
    }[meanwhile]()
    for _ in range(2):
        result = project.build()
        assert (result.version, current(project), result.media_encoded) == (1, 1, 0)
        assert result.warnings[0].startswith("`current` is rolled back to version 1")
    assert project.status().up_to_date and project.status().warnings == result.warnings


@pytest.mark.parametrize("change", ["caption", "file", "recipe"])
def test_the_next_change_ends_it(project, change):
    {
        "caption": lambda: project.set_text(0, "the right caption"),
        "file": lambda: project.replace_file(5),
        "recipe": lambda: project.set(validation=0.5),
    }[change]()
    assert project.status().warnings == []
    result = project.build()
    assert (result.version, current(project), result.warnings, result.media_encoded) == (3, 3, [], change == "file")
    assert_sound(project, result)


def test_naming_the_latest_version_ends_it(project):
    assert run(project.folder, "rollback", "out/current", "2").status == 0
    result = project.build()
    assert (result.version, result.warnings, work_of(result)) == (2, [], (0, 0, 0))


def test_it_outlasts_a_takedown_after_files_were_touched(project):
    run(project.folder, "rollback", "out", "2")
    os.utime(project.file(0))
    project.build()
    run(project.folder, "rollback", "out", "1")
    run(project.folder, "forget", project.path, "row-3")
    assert project.build().version == 1


def test_the_latest_version_that_loses_its_manifest_meanwhile_is_mended_and_not_written_over(project):
    tars = tars_of(project.out / "versions/2")
    os.remove(project.out / "versions/2/manifest.json")
    assert work_of(project.build()) == (0, 0, 0)
    assert (current(project), tars_of(Dataset(project.out / "versions/2").path)) == (1, tars)


def test_a_failing_disk_is_not_taken_for_a_version_that_is_gone(project, monkeypatch):
    read = LocalStorage.read

    def failing(storage, path, *more):
        if path == "versions/2/manifest.json":
            raise OSError(errno.EIO, "Input/output error")
        return read(storage, path, *more)

    project.set_text(0, "the right caption")
    monkeypatch.setattr(LocalStorage, "read", failing)
    with pytest.raises(DatasetError, match="Input/output error"):
        project.build()


def test_a_version_that_is_not_there_or_not_whole_is_refused(project):
    ended = run(project.folder, "rollback", "out", "7")
    assert ended.status == 2 and "has no version 7. It has 2, 1." in ended.stderr
    os.remove(project.out / "versions/2/train-00001.tar")
    ended = run(project.folder, "rollback", "out", "2")
    assert (ended.status, current(project)) == (1, 1) and "train-00001.tar is lost or cut" in ended.stderr
