"""A value comes from the code that its digest covers, whatever the process has imported before."""

import os

import pytest
import torch

from mm_assets.encoders import devices
from tests.cli.running import run_process
from tests.columns import calls, values, with_columns

LATE = {
    "function": "def late(items):\n    import helper\n    return [helper.K for item in items]\n",
    "generator": "def late(items):\n    import helper\n    yield from (helper.K for item in items)\n",
    "class": """
class late:
    def __init__(self):
        import helper
        self.k = helper.K

    def __call__(self, items):
        return [self.k for item in items]
""",
    "module": "import helper\n\ndef late(items):\n    return [helper.K for item in items]\n",
}


def with_helper(folder, kind, value):
    project = with_columns(folder, {"k": "mine:late"}, code=f"\n{LATE[kind]}", rows=1)
    (project.folder / "helper.py").write_text(f"K = {value}\n")
    return project


def built(project):
    (value,) = set(values(project.build(), "k").values())
    return value


@pytest.mark.parametrize("kind", LATE)
def test_two_recipes_in_one_process_each_get_their_own_modules(tmp_path, kind):
    first, second = with_helper(tmp_path / "a", kind, 1), with_helper(tmp_path / "b", kind, 2)
    assert (built(first), built(second)) == (1, 2)
    first.add_rows(1)
    assert built(first) == 1


def test_a_module_in_the_working_directory_does_not_replace_the_one_beside_the_recipe(tmp_path):
    project = with_helper(tmp_path, "function", 1)
    (tmp_path / "helper.py").write_text("K = 99\n")
    with (project.folder / "mine.py").open("a") as file:
        file.write("\nos.system('echo no part of the result')\n")
    assert run_process(tmp_path, "build", project.path, "--json").json()["computed"] == {"k": 1}
    assert built(project) == 1


def test_an_edit_that_keeps_the_size_and_the_mtime_is_run(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    project = with_helper(tmp_path, "module", 1)
    for value in (1, 2):
        (project.folder / "helper.py").write_text(f"K = {value}\n")
        os.utime(project.folder / "helper.py", (1e9, 1e9))
        assert built(project) == value


def test_a_new_revision_runs_the_modules_again_for_the_weights_that_they_load(tmp_path):
    project = with_helper(tmp_path, "module", "int(open(__file__ + '.weights').read())")
    for value in (1, 2):
        (project.folder / "helper.py.weights").write_text(str(value))
        project.set(columns={"k": {"use": "mine:late", "revision": str(value)}})
        assert built(project) == value


def test_an_edit_inside_a_package_on_pythons_path_is_noticed(tmp_path, monkeypatch):
    package = tmp_path / "src" / "teamlib"
    package.mkdir(parents=True)
    monkeypatch.syspath_prepend(package.parent)
    (package / "__init__.py").write_text("from .scores import score\n")
    project = with_columns(tmp_path, {"k": "teamlib:score"}, rows=1)
    for value in (1, 2):
        (package / "scores.py").write_text(f"def score(items):\n    return [{value}] * len(items)\n")
        assert built(project) == value


def test_options_that_python_takes_for_equal_are_told_apart(tmp_path):
    project = with_columns(tmp_path, {}, code="\ndef shown(items, k):\n    return [repr(k)] * len(items)\n", rows=1)
    for value in (1, 1.0, True):
        project.set(columns={"k": {"use": "mine:shown", "options": {"k": value}}})
        assert built(project) == repr(value)


def test_code_that_changes_its_options_or_its_needs_changes_nothing_else(tmp_path):
    code = """
def tag(items, labels):
    labels.append("other")
    for item in items:
        item.columns["score"].append(0)
    return [labels[-1]] * len(items)
"""
    column = {"use": "mine:tag", "options": {"labels": ["cat"]}, "needs": ["score"], "store": False}
    project = with_columns(tmp_path, {"k": column}, code=code, rows=1, captions={"template": "{caption}, {k}"})
    project.rows[0]["score"] = ["a"]
    project.save()
    assert values(project.build(), "caption") == {"row-0": "a photo of cat 0, other"}


def test_a_column_on_a_device_is_dropped_before_the_next_model_runs(tmp_path, monkeypatch):
    # To the build `cpu:0` is a device other than the host.
    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device("cpu:0"))
    code = """
class Large:
    def __init__(self, device):
        log("made", [Item(np.zeros(0))])

    def __call__(self, items):
        return [1] * len(items)

    def __del__(self):
        log("dropped", [Item(np.zeros(0))])
"""
    project = with_columns(tmp_path, {"a": "mine:Large", "b": "mine:Large"}, code=code, rows=8)
    project.build()
    assert [call["name"] for call in calls(project)] == ["made", "dropped"] * 2
