"""Where the command line keeps Dagster's history, and which recipes the UI shows."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from mm_assets.errors import MMAssetsError, RecipeError
from mm_assets.recipe import Recipe, load_recipe

RECIPES_VARIABLE = "MM_ASSETS_RECIPES"


def dagster_home() -> Path:
    return Path(os.environ.get("DAGSTER_HOME") or ".dagster").expanduser().absolute()


def _built_recipes() -> list[Path]:
    try:
        return [Path(path) for path in json.loads((dagster_home() / "recipes.json").read_text())]
    except (OSError, ValueError):
        return []


def remember_recipe(path: Path) -> None:
    """So that `mm-assets ui` shows a recipe that was built here without being told."""
    paths = [path.absolute(), *(known for known in _built_recipes() if known != path.absolute())]
    if dagster_home().is_dir():
        (dagster_home() / "recipes.json").write_text(json.dumps([str(known) for known in paths]))


def find_recipes() -> list[Recipe]:
    """Those in `$MM_ASSETS_RECIPES`; or else those built here, then those in `recipes/` and in this folder.

    A recipe that was only found, and cannot be made into assets, is logged and left out.
    """
    if listed := os.environ.get(RECIPES_VARIABLE):
        return [load_recipe(path) for path in listed.split(os.pathsep)]
    folder, found = Path.cwd(), dict[str, Recipe]()
    expected = [*_built_recipes(), *sorted(folder.glob("recipes/*.y*ml"))]
    for recipe in (*_loadable(expected, warn=True), *_loadable(sorted(folder.glob("*.y*ml")), warn=False)):
        if all(recipe.resolve(recipe.output) != other.resolve(other.output) for other in found.values()):
            found.setdefault(recipe.name.replace("-", "_"), recipe)
    return list(filter(_has_pipeline, found.values()))


def _has_pipeline(recipe: Recipe) -> bool:
    """Its `model` may be gated or out of reach."""
    from mm_assets.stages.graph import pipeline

    try:
        pipeline(recipe)
    except MMAssetsError as error:
        logging.getLogger(__name__).warning("Left out: %s: %s", recipe.name, error)
        return False
    return True


def _loadable(paths: Iterable[Path], warn: bool) -> Iterable[Recipe]:
    for path in filter(Path.is_file, paths):
        try:
            yield load_recipe(path)
        except RecipeError as error:
            if warn:
                logging.getLogger(__name__).warning("Left out: %s", error)
