"""No output of a build is a source unless `source.path` names it."""

import os
import shutil

import pytest

from mm_assets import build
from mm_assets.sources.files import find_files
from tests.projects import Project, picture
from tests.s3 import s3, s3_client  # noqa: F401
from tests.sources.reading import recipe_for, write_files, write_tar

USERS = ["data/0.tar", "kaggle/versions/1/0.tar", "kaggle/versions/1/manifest.json", "shop/catalog/t.json"]
LATER = ["catalog/1.json", "forgetting/0.tar", "forgotten.json", "rollback.json"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """The user's files among outputs: a whole one, one without `work/`, one being built, and Dagster's folder."""
    folder, project = tmp_path_factory.mktemp("tree"), Project(tmp_path_factory.mktemp("built"), "clip", 2)
    project.build()
    write_files(project.out, dict.fromkeys(LATER, "{}"))
    for name in ("out", "out-trial", "runs/other", "runs/tidied"):
        shutil.copytree(project.out, folder / name, symlinks=True)
    shutil.rmtree(folder / "runs/tidied/work")
    others = ["begun/work/locks/build.lock", "begun/work/staging/0.tar", "dag/history/runs.db", "dag/recipes.json"]
    write_files(folder, dict.fromkeys([*USERS, *others], "{}"))
    (folder / "latest").symlink_to("out/current")
    return folder


def found(folder, path, **top):
    return [file.name for file in find_files(recipe_for(folder, path, top=top))[0]]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (".", USERS),
        ("**/*", USERS),
        ("**/*.tar", USERS[:2]),
        ("*/*/*/0.tar", USERS[1:2]),
        ("runs/other/current", None),
        ("runs/other/current/*.tar", ["train-00000.tar"]),
        ("out-trial/current/*.tar", ["train-00000.tar"]),
        ("runs/*/current/*.tar", ["other/current/train-00000.tar", "tidied/current/train-00000.tar"]),
    ],
)
def test_outputs_are_left_out_unless_they_are_named(tree, path, expected):
    assert found(tree, path) == (expected or sorted(n for n in os.listdir(tree / path) if not n.startswith(".")))


@pytest.mark.parametrize("path", ["", "/**/*"])
def test_outputs_in_a_bucket_are_left_out(tree, s3, path):  # noqa: F811
    for file in filter(lambda file: file.is_file(), tree.rglob("*")):
        s3_client().put_object(
            Bucket=s3.removeprefix("s3://"), Key=f"d/{file.relative_to(tree)}", Body=file.read_bytes()
        )
    assert found(tree, f"{s3}/d{path}", output=f"{s3}/d/out") == USERS
    assert found(tree, f"{s3}/d/runs/*/versions/1/*.tar") == [
        f"{n}/versions/1/train-00000.tar" for n in ("other", "tidied")
    ]


def test_a_trial_and_its_full_build_do_not_read_each_other(tmp_path):
    project = Project(tmp_path / "p", "clip", 1, source={"path": "**/*.tar"})
    members = ((f"{n}.bmp", picture(n), f"{n}.txt", b"a cat") for n in range(6))
    write_tar(project.folder / "z.tar", {k: v for a, b, c, d in members for k, v in ((a, b), (c, d))})
    assert build(project.path, limit=2).packed == 2
    assert project.build().packed == 6
    assert build(project.path, limit=100).packed == 6
