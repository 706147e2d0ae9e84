"""Which recipes `mm-assets ui` shows when none is named."""

import runpy
import shutil
from pathlib import Path

import pytest

from mm_assets.errors import RecipeError
from mm_assets.home import RECIPES_VARIABLE, SHOWN_VARIABLE, recipe_files, remember_recipe
from tests.cli.running import run

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAGSTER_HOME")


def write(path, name, more=""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"name: {name}\nsource: {{path: rows.csv}}\noutput: {name}\n{more}")
    return Path(path)


def shown():
    return {recipe.name: str(path.relative_to(Path.cwd())) for path, recipe in recipe_files().items()}


def test_those_used_here_and_those_that_lie_here_and_no_other_yaml():
    for path, name in {"far/x.yaml": "built", "recipes/x.yaml": "kept", "x.yml": "here"}.items():
        write(path, name)
    Path("dagster.yaml").write_text("telemetry: {enabled: false}")
    Path("environment.yml").write_text("name: conda\ndependencies: [python]")
    remember_recipe(Path("far/x.yaml"))
    remember_recipe(Path("deleted.yaml"))
    assert shown() == {"built": "far/x.yaml", "kept": "recipes/x.yaml", "here": "x.yml"}


@pytest.mark.parametrize("folder", ["demo", "far/away"])
def test_a_clone_shows_its_demo_before_that_is_built_and_an_example_only_once_it_is_used(folder):
    shutil.copytree(ROOT / "recipes", "recipes")
    assert shown() == {}
    assert "mm-assets ui" in run(Path.cwd(), "demo", folder, "--no-build").stdout
    assert shown() == {"demo": f"{folder}/recipe.yaml"}
    remember_recipe(Path("recipes/wan.yaml"))
    assert shown() == {"wan": "recipes/wan.yaml", "demo": f"{folder}/recipe.yaml"}


@pytest.mark.parametrize("path", ["x.yaml", "recipes/x.yaml", "far/x.yaml"])
@pytest.mark.parametrize(("mistake", "named"), [("media: {shortside: 9}", "shortside"), ("media: [", "line 4")])
def test_an_invalid_recipe_is_an_error_though_another_is_good(path, mistake, named):
    write("good.yaml", "good")
    write(path, "bad", mistake)
    if path.startswith("far"):
        remember_recipe(Path(path))
    with pytest.raises(RecipeError, match=f"(?s){path}.*{named}.*mm-assets ui RECIPE"):
        shown()


def test_of_two_with_one_name_the_one_used_last_is_shown_and_else_neither(caplog):
    first, second = write("a.yaml", "same"), write("recipes/b.yaml", "same")
    with pytest.raises(RecipeError, match=r"a\.yaml and .*b\.yaml have the same name or output"):
        shown()
    for used, other in ((second, first), (first, second)):
        remember_recipe(used)
        assert shown() == {"same": str(used)}
        assert caplog.messages[-1].startswith(f"Left out: {other.absolute()}")


def test_a_running_ui_keeps_its_recipe_whatever_is_built_or_deleted(monkeypatch):
    first, second = write("a.yaml", "same"), write("b.yaml", "same")
    monkeypatch.setenv(SHOWN_VARIABLE, str(first))
    remember_recipe(second)
    assert shown() == {"same": "a.yaml"}
    first.unlink()
    with pytest.raises(RecipeError, match=r"Cannot read the recipe .*a\.yaml"):
        shown()


def test_a_run_has_the_recipes_that_were_loaded_whatever_was_saved_since(monkeypatch):
    monkeypatch.setenv(RECIPES_VARIABLE, "")
    write("a.yaml", "first")
    runpy.run_module("mm_assets.definitions")
    write("draft.yaml", "draft", "media: [")
    remember_recipe(write("rival.yaml", "first"))
    assert shown() == {"first": "a.yaml"}


def test_a_recipe_in_a_linked_folder_has_the_paths_that_the_command_line_gives_it(caplog):
    Path("shared").mkdir()
    write("shared/recipes/a.yaml", "a").write_text("name: a\nsource: {path: rows.csv}\noutput: ../out")
    Path("recipes").symlink_to("shared/recipes")
    remember_recipe(Path("shared/../recipes/a.yaml"))
    assert [recipe.resolve(recipe.output) for recipe in recipe_files().values()] == [str(Path.cwd() / "out")]
    assert not caplog.messages
