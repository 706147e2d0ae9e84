"""A project that Dagster's own `dg` scaffolds, checks and launches."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import dagster as dg
import yaml

from mm_assets import RecipeComponent
from tests.orchestration.reading import version_of
from tests.projects import Project

PYPROJECT = """\
[project]
name = "team"
version = "1"

[tool.dg]
directory_type = "project"

[tool.dg.project]
root_module = "team"
"""
DEFINITIONS = """\
from pathlib import Path

import dagster as dg

defs = dg.load_from_defs_folder(path_within_project=Path(__file__).parent)
"""


def test_dg_scaffolds_checks_and_builds_a_recipe(tmp_path, instance_on_disk):
    root = tmp_path / "team"
    (root / "src/team/defs").mkdir(parents=True)
    (root / "pyproject.toml").write_text(PYPROJECT)
    (root / "src/team/definitions.py").write_text(DEFINITIONS)
    for package in ("src/team", "src/team/defs"):
        (root / package / "__init__.py").touch()
    (tmp_path / "dg.toml").write_text("[cli.telemetry]\nenabled = false\n")
    path = os.pathsep.join([str(root / "src"), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": path, "DG_CLI_CONFIG": str(tmp_path / "dg.toml")}

    def run(*arguments):
        command = [Path(sys.executable).with_name("dg"), *arguments]
        ended = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr

    run("scaffold", "defs", "mm_assets.RecipeComponent", "clips")
    folder = root / "src/team/defs/clips"
    project = Project(folder, "clip", rows=3, output=str(tmp_path / "out"))
    component = yaml.safe_load((folder / "defs.yaml").read_text())
    assert component["type"] == "mm_assets.RecipeComponent"
    attributes = {"recipe": "recipe.yaml", "run_tags": {"team": "video"}}
    (folder / "defs.yaml").write_text(yaml.safe_dump(component | {"attributes": attributes}))
    run("check", "defs")
    run("launch", "--job", "tiny_build")
    assert version_of(project) == 1
    assert [run.tags["team"] for run in instance_on_disk.get_runs()] == ["video"]


def test_dg_finds_the_component_and_its_pool_can_be_turned_off(tmp_path):
    (registered,) = entry_points(group="dagster_dg_cli.registry_modules", name="mm_assets")
    assert "RecipeComponent" in dir(registered.load())
    project = Project(tmp_path / "p", rows=1, text_encoder={"model": "./absent"})
    context = dg.ComponentTree.for_test().load_context
    graph = RecipeComponent(recipe=str(project.path), pool=None).build_defs(context).resolve_asset_graph()
    assert len(graph.get_all_asset_keys()) == 7 and not any(node.pools for node in graph.asset_nodes)
