import sys

import pytest

from mm_assets.errors import RecipeError
from mm_assets.recipe.code import find_code
from mm_assets.recipe.hooks import hook_file, is_hook
from mm_assets.recipe.imports import Imports


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def load_hook(reference, folder):
    return Imports(find_code(reference, folder)).load(reference)


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def test_models_and_paths_are_not_taken_for_hooks():
    assert is_hook("mine:make") and is_hook("team.encoders:make_2")
    assert not any(map(is_hook, ["dct", "google-t5/t5-small", "C:models", "s3://bucket", "mine:", "../a:b"]))


def test_two_recipes_each_get_their_own_module(tmp_path):
    for name in ("first", "second"):
        write(tmp_path / name / "mine.py", f"def which(): return {name!r}")
    assert [load_hook("mine:which", tmp_path / name)() for name in ("first", "second")] == ["first", "second"]


def test_a_long_lived_process_sees_an_edit_of_the_same_size(tmp_path):
    for number in (1, 2):
        write(tmp_path / "mine.py", f"def which(): return {number}")
        assert load_hook("mine:which", tmp_path)() == number


def test_a_hook_may_lie_in_a_package_and_import_its_neighbours(tmp_path):
    write(tmp_path / "hooked_team/tables.py", "from hooked_neighbour import VALUE\ndef which(): return VALUE")
    write(tmp_path / "hooked_neighbour.py", "VALUE = 7")
    assert load_hook("hooked_team.tables:which", tmp_path)() == 7


def test_a_hook_may_be_installed(tmp_path):
    assert load_hook("textwrap:dedent", tmp_path)("  a") == "a"


def test_finding_the_file_does_not_run_it(tmp_path):
    write(tmp_path / "mine.py", "raise RuntimeError")
    assert hook_file("mine:tidy", tmp_path) == tmp_path / "mine.py"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def tidy(:", "SyntaxError"),
        ("import no_such_package", "No module named 'no_such_package'"),
        ("import sys; sys.exit()", "SystemExit"),
        ("tidy = 3", "has no function 'tidy'"),
    ],
)
def test_a_broken_module_is_a_recipe_error_each_time(tmp_path, code, words):
    write(tmp_path / "mine.py", code)
    for _ in range(2):
        with pytest.raises(RecipeError, match=words):
            load_hook("mine:tidy", tmp_path)


@pytest.mark.parametrize("reference", ["no_such_module:tidy", "no_such.module:tidy", "textwrap.inner:tidy", "a..b:c"])
def test_a_missing_module_is_a_recipe_error(tmp_path, reference):
    with pytest.raises(RecipeError, match="There is no module"):
        load_hook(reference, tmp_path)
