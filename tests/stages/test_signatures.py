"""A digest is trusted only for the file that was read."""

import os
import shutil

import pytest

from mm_assets.sources import digests, files, local_files
from tests.projects import Project, picture
from tests.stages.steps import assert_sound, build_with


def two_folders(tmp_path, **settings):
    """`media` is a link to `v1`. `v2` has other pictures of the same names and sizes."""
    project = Project(tmp_path / "p", "clip", rows=4, keyed=True, max_rejected=1, **settings)
    (project.folder / "media").rename(project.folder / "v1")
    shutil.copytree(project.folder / "v1", project.folder / "v2")
    for number in range(4):
        (project.folder / f"v2/{number}.bmp").write_bytes(picture(100 + number))
    point(project, "v1")
    return project


def point(project, target):
    (project.folder / "media").unlink(missing_ok=True)
    (project.folder / "media").symlink_to(target)


@pytest.mark.parametrize("after", ["plan", "raw_parquet"])
def test_a_link_that_points_elsewhere_during_a_build_leaves_nothing_stale(tmp_path, after):
    project = two_folders(tmp_path)
    project.rows.append(project.rows[0] | {"id": "steady", "file": "v1/0.bmp"})
    project.save()
    build_with(project, after, lambda: point(project, "v2"))
    point(project, "v1")
    assert not project.status().up_to_date
    result = project.build()
    assert (result.rejected, result.warnings) == (0, [])
    assert_sound(project, result)


def test_files_that_changed_after_planning_are_a_warning(tmp_path):
    project = two_folders(tmp_path)
    build_with(project, "plan", lambda: point(project, "v2"))
    assert "4 media files changed between planning and reading" in (project.out / "current/report.html").read_text()


@pytest.mark.parametrize("by", ["root", "link"])
def test_files_of_equal_size_and_times_are_told_apart(tmp_path, monkeypatch, by):
    def at_one_tick(stat):
        return files.stat_signature(os.stat_result(stat[:10], {"st_mtime_ns": 1, "st_ctime_ns": 1}))

    for module in (local_files, digests):
        monkeypatch.setattr(module, "stat_signature", at_one_tick)
    project = two_folders(tmp_path)
    if by == "root":
        project.rows = [row | {"file": row["file"].removeprefix("media/")} for row in project.rows]
        project.save()
        project.set(source={"root": "v1"})
    project.build()
    project.set(source={"root": "v2"}) if by == "root" else point(project, "v2")
    result = project.build()
    assert result.media_encoded == 4
    assert_sound(project, result)
