import errno
import os
import shutil

import pytest

from mm_assets import build
from mm_assets.errors import RecipeError
from mm_assets.planning.refusals import check_recipe, leaving_no_output
from mm_assets.urls import public_url
from tests.cli.running import run
from tests.projects import Project


@pytest.mark.parametrize(
    "own",
    ["work/pictures/holiday.jpg", "work/plan/budget.txt", "work/staging/a", "current", "catalog/a", "forgetting/a"],
)
def test_an_output_with_the_users_files_where_builds_tidy_up_is_refused(tmp_path, own):
    project = Project(tmp_path / "p", "clip", 2)
    file = project.out / own
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    for command in (project.build, project.status):
        with pytest.raises(RecipeError, match="no build wrote"):
            command()
    assert file.read_text() == "mine"


def test_credentials_in_the_output_are_refused_and_not_repeated(tmp_path):
    project = Project(tmp_path / "p", "clip", 2, output="s3://key:ab/cd@bucket/out")
    with pytest.raises(RecipeError, match="AWS_ACCESS_KEY_ID") as refusal:
        check_recipe(project.pipeline, {})
    assert "ab/cd" not in str(refusal.value)
    assert project.recipe.public()["output"] == "s3://bucket/out"


@pytest.mark.parametrize("url", ["http://host:8000/a@2x.png", "http://[::1]:80/a@2x.png", "https://host/@name/a:b@c"])
def test_an_at_sign_in_a_path_is_no_password(url):
    assert public_url(url) == url


def test_a_trial_inside_a_folder_source_is_not_read_as_the_source(tmp_path):
    project = Project(tmp_path / "p", "clip", 5, source={"path": "."})
    (project.folder / "rows.parquet").unlink()
    for row in project.rows:
        project.file(row).with_suffix(".txt").write_text(row["text"])
    assert build(project.path, limit=2).packed == 2
    assert project.build().packed == 5

    shutil.rmtree(project.out)
    project.set(output=".")
    with pytest.raises(RecipeError, match="the source itself"):
        project.build()


def test_an_output_without_symbolic_links_is_refused_before_any_work(tmp_path, monkeypatch):
    project, tried = Project(tmp_path / "p", "clip", 2), []

    def symlink(*given):
        tried.append(given)
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "symlink", symlink)
    monkeypatch.setattr(os, "execve", lambda *given: pytest.fail("The UI was started."))
    monkeypatch.setenv("MM_ASSETS_RECIPES", str(project.path))
    before = sorted(os.listdir(project.folder))
    assert (run(project.folder, "plan", project.path).status, tried) == (0, [])
    for command in (["build", project.path], ["ui"]):
        ended = run(project.folder, *command)
        assert ended.status == 2 and "no symbolic links" in ended.stderr and "Set `output`" in ended.stderr
    assert sorted(os.listdir(project.folder)) == before


def test_a_mistake_that_shows_while_planning_takes_away_a_new_output_and_no_other(tmp_path):
    project = Project(tmp_path / "p", "clip", 2)
    (project.folder / "mine.py").write_text("def fails(frame): return frame['nope']")
    for built in (False, True):
        project.set(source={"transform": "mine:fails"})
        with pytest.raises(RecipeError, match="nope"), leaving_no_output(project.recipe):
            project.build()
        assert project.out.exists() == built
        project.set(source={"transform": None})
        project.build()
