"""Which published files hold an absolute path, as docs/inspecting.md lists them."""

import pyarrow.parquet as pq
import pytest

from tests.projects import Project

TABLES = ("index.parquet", "rejects.parquet")


def places(project):
    """The files of a version, and the columns of its tables, that hold the project's folder."""
    project.build()
    version, secret, found = project.out / "current", str(project.folder), set()
    for file in (file for file in version.rglob("*") if file.is_file()):
        if file.name in TABLES:
            columns = pq.read_table(file).to_pydict()
            found |= {f"{file.stem}.{name}" for name, cells in columns.items() if secret in str(cells)}
        elif secret.encode() in file.read_bytes():
            found.add("tars" if file.suffix == ".tar" else file.name)
    return found


def faulty_project(tmp_path, keyed, folder):
    """One file is missing, one is damaged, one is a folder, and two are equal. `folder` goes before each name."""
    project = Project(tmp_path / "p", "clip", rows=6, keyed=keyed, max_rejected=1)
    project.file(0).unlink()
    project.replace_file(1, b"no picture")
    project.file(2).unlink()
    project.file(2).mkdir()
    project.replace_file(3, project.file(4).read_bytes())
    for row in project.rows:
        row["file"] = row["file"].replace("media/", folder)
    project.save()
    return project


@pytest.mark.parametrize(
    ("keyed", "expected"),
    [
        (False, {"index.key", "index.media", "rejects.key", "rejects.detail", "tars", "report.html"}),
        (True, {"index.media", "rejects.detail", "report.html"}),
    ],
)
def test_absolute_paths_in_the_table_are_published_as_keys_and_media_names(tmp_path, keyed, expected):
    project = faulty_project(tmp_path, keyed, f"{tmp_path}/p/media/")
    project.set(source={"root": "media"})
    assert places(project) == expected


def test_making_them_relative_to_a_link_encodes_nothing_and_leaves_them_only_in_the_next_report(tmp_path):
    project = Project(tmp_path / "p", "clip", rows=3)
    (project.folder / "media").rename(distant := project.folder / "distant")
    for row in project.rows:
        row["file"] = row["file"].replace("media", str(distant))
    project.save()
    project.build()
    (project.folder / "link").symlink_to(distant)
    for row in project.rows:
        row["file"] = row["file"].rpartition("/")[2]
    project.save()
    project.set(source={"root": "link"})
    assert project.build().media_encoded == 0
    assert places(project) == {"report.html"}


@pytest.mark.parametrize("absolute", [False, True])
def test_a_root_keeps_them_out_of_all_but_the_recipe_and_a_relative_one_out_of_that(tmp_path, absolute):
    project = faulty_project(tmp_path, False, "")
    project.set(source={"root": str(project.folder / "media") if absolute else "media"})
    assert places(project) == ({"manifest.json", "README.md"} if absolute else set())
