"""Where the command line keeps Dagster's history, and which recipes the UI shows."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mm_assets.errors import MMAssetsError, RecipeError
from mm_assets.recipe import Recipe, load_recipe

RECIPES_VARIABLE = "MM_ASSETS_RECIPES"
SHOWN_VARIABLE = "MM_ASSETS_SHOWN_RECIPES"
"""Those that a running UI found at its start. No other file takes the place of one, even if it is broken or deleted."""
IGNORE_FILE = ".uiignore"

_PLACES = ("*.y*ml", "recipes/*.y*ml", "demo*/recipe.yaml")
_KEY = re.compile(r"^(name|source|output) *:", re.MULTILINE)
_OR_NAME = "Or name the recipes that the UI is to show: mm-assets ui RECIPE..."
_log = logging.getLogger(__name__)


def dagster_home() -> Path:
    return Path(os.environ.get("DAGSTER_HOME") or ".dagster").expanduser().absolute()


def remember_recipe(path: Path) -> None:
    """So that `mm-assets ui` shows a recipe that was used here without being told."""
    paths = dict.fromkeys([_absolute(path), *_remembered()])
    # The command has done its work, or has an error of its own to show.
    with suppress(OSError):
        dagster_home().mkdir(parents=True, exist_ok=True)
        (dagster_home() / "recipes.json").write_text(json.dumps([str(known) for known in paths]))


def recipe_files() -> dict[Path, Recipe]:
    """Those in `$MM_ASSETS_RECIPES`; or else those that were used here, and those that lie here.

    Of two with one name or output, the one that was used last is taken, and the other is logged. Where neither was
    used, or a recipe is invalid, that is an error.
    """
    if named := _listed(RECIPES_VARIABLE):
        return {path: load_recipe(path) for path in named}
    shown = _listed(SHOWN_VARIABLE)
    used = [*shown, *(path for path in _remembered() if path.is_file())]
    taken: dict[Path, Recipe] = {}
    for path in dict.fromkeys([*used, *_lying_here()]):
        try:
            recipe = load_recipe(path)
        except RecipeError as error:
            raise RecipeError(f"{error}\n{_OR_NAME}") from None
        rival = next((file for file, other in taken.items() if _collide(recipe, other)), None)
        if rival is None:
            taken[path] = recipe
        elif os.path.normpath(rival) == os.path.normpath(path):
            continue
        elif rival in used:
            _log.warning("Left out: %s, which has the name or output of %s.", path, rival)
        else:
            raise RecipeError(f"{rival} and {path} have the same name or output. Give each its own. {_OR_NAME}")
    return {path: recipe for path, recipe in taken.items() if path in shown or _has_pipeline(path, recipe)}


def as_variable(paths: Iterable[Path]) -> str:
    return os.pathsep.join(str(_absolute(path)) for path in paths)


def _absolute(path: str | Path) -> Path:
    """No link is followed, since a recipe's paths start at the folder in which it is named."""
    return Path(path).absolute()


def _listed(variable: str) -> list[Path]:
    return [_absolute(path) for path in os.environ.get(variable, "").split(os.pathsep) if path]


def _remembered() -> list[Path]:
    """The one that was used last comes first."""
    try:
        return [_absolute(path) for path in json.loads((dagster_home() / "recipes.json").read_text())]
    except (OSError, ValueError):
        return []


def _lying_here() -> Iterator[Path]:
    """YAML files that have a `source`, and a `name` or an `output`, unless their folder's `.uiignore` lists them."""
    for path in (path for place in _PLACES for path in sorted(Path.cwd().glob(place)) if path.is_file()):
        ignore = path.with_name(IGNORE_FILE)
        if not (ignore.is_file() and path.name in _text(ignore).splitlines()) and _is_recipe(path):
            yield _absolute(path)


def _is_recipe(path: Path) -> bool:
    try:
        load_recipe(path)
    except RecipeError:
        keys = set(_KEY.findall(_text(path))) if os.access(path, os.R_OK) else set()
        return "source" in keys and len(keys) > 1
    return True


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")


def _collide(one: Recipe, other: Recipe) -> bool:
    names = {recipe.name.replace("-", "_") for recipe in (one, other)}
    return len(names) == 1 or len({recipe.resolve(recipe.output).rstrip("/") for recipe in (one, other)}) == 1


def _has_pipeline(path: Path, recipe: Recipe) -> bool:
    """Its `model` may be gated or out of reach, which is no reason to keep the other recipes from the UI."""
    from mm_assets.stages.graph import pipeline

    try:
        pipeline(recipe)
    except MMAssetsError as error:
        if recipe.model is None:
            raise RecipeError(f"{path}: {error}") from None
        _log.warning("Left out: %s: %s", path, error)
        return False
    return True
