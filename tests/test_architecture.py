"""Rules of docs/architecture.md that import-linter cannot hold."""

import ast
from pathlib import Path

import pytest

from mm_assets.recipe import make_recipe
from mm_assets.stages.graph import pipeline
from tests.projects import TASKS

PACKAGE = Path(__file__).parent.parent / "mm_assets"
MAY_COMPARE = ("stages", "recipe", "training")


def stages_of(task):
    source = {"path": "rows.csv"} | ({"hint": "hint"} if task == "control" else {})
    return pipeline(make_recipe({"name": "a", "task": task, "source": source, "output": "out"}, PACKAGE)).stages


STAGES = {name for task in TASKS for name in stages_of(task)}
NAMES = {*TASKS, *STAGES}


def compared_names(code):
    """Looking a name up, as in `"captions" in record`, is no comparison with it."""
    found = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Compare):
            sides = node.comparators if isinstance(node.ops[0], ast.In | ast.NotIn) else [node.left, *node.comparators]
        else:
            sides = [node.value] if isinstance(node, ast.MatchValue) else []
        for value in (value for side in sides for value in getattr(side, "elts", [side])):
            found |= NAMES & {value.value} if isinstance(value, ast.Constant) else set()
    return found


@pytest.mark.parametrize(
    "code", ['recipe.task == "clip"', 'name not in ("a", "pictures")', 'match task:\n case "control": pass']
)
def test_a_comparison_is_found(code):
    assert compared_names(code)


def test_only_the_stages_the_recipe_and_the_loaders_compare_a_tasks_or_a_stages_name():
    files = [file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0] not in MAY_COMPARE]
    assert len(files) > 100
    assert {str(file): names for file in files if (names := compared_names(file.read_text()))} == {}


def test_the_engine_names_no_stage_and_no_task():
    nodes = (node for file in PACKAGE.glob("engine/*.py") for node in ast.walk(ast.parse(file.read_text())))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert "work/plan" in texts
    # A row has fields of these names.
    assert texts & NAMES == {"conversation", "clip"}


def test_no_context_variable_steers_a_build():
    users = [file for file in PACKAGE.rglob("*.py") if "contextvars" in file.read_text()]
    assert {file.parent.name for file in users} <= {"training"}
