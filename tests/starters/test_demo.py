import pytest

from mm_assets.errors import UsageError
from mm_assets.starters.demo import write_demo
from tests.cli.running import run


@pytest.mark.parametrize("task", ["clip", "control", "conversation"])
def test_the_demo_of_each_task_builds_whole(tmp_path, task):
    """That of `diffusion` is built by the README's test."""
    ended = run(tmp_path, "demo", "--task", task, "--json")
    assert ended.status == 0, ended.stderr
    assert (ended.json()["samples"], ended.json()["rejected"]) == (48, 0)
    assert (tmp_path / f"demo-{task}/out/current/val-00000.tar").exists()
    assert run(tmp_path, "verify", f"demo-{task}/out").status == 0


def test_a_second_call_keeps_the_users_edits_and_refuses_another_task(tmp_path):
    recipe, table = write_demo(tmp_path, "clip"), tmp_path / "source/rows.csv"
    recipe.write_text(recipe.read_text().replace("224", "96"))
    table.write_text("edited")
    write_demo(tmp_path, "clip")
    assert "96" in recipe.read_text() and table.read_text() == "edited"
    with pytest.raises(UsageError, match="not the recipe of the control demo"):
        write_demo(tmp_path, "control")


@pytest.mark.parametrize("name", ["recipe.yaml", "source"])
def test_the_demo_leaves_another_project_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="Name another folder"):
        write_demo(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]
