"""What is refused before the output is touched."""

from __future__ import annotations

import re

from mm_assets.encoders.models import VideoModel
from mm_assets.errors import RecipeError
from mm_assets.recipe import Recipe
from mm_assets.recipe.folders import check_output
from mm_assets.recipe.hooks import is_hook, load_hook
from mm_assets.sources.locator import Locator
from mm_assets.sources.rows import read_rows
from mm_assets.stages.ledger import version_manifest, version_numbers
from mm_assets.stages.plan import Models, identify
from mm_assets.stages.plans import PLAN_PATH, read_plan
from mm_assets.stages.running import output_of
from mm_assets.stages.tasks import TASKS

_OUR_NAMES = re.compile(r"(train|val)-\d+|[0-9a-f]{16}\..+|\..+\.tmp")


def require_own_output(recipe: Recipe) -> None:
    """Refuse an output that has someone else's files where a build replaces and removes files."""
    check_output(recipe)
    storage = output_of(recipe)
    if storage.stat(PLAN_PATH) or any(version_manifest(storage, number) for number in version_numbers(storage)):
        return
    cleaned = [f"work/{name}" for name in sorted({"plan", "staging", *(s for task in TASKS.values() for s in task)})]
    taken = [folder for folder in cleaned if not all(map(_OUR_NAMES.fullmatch, storage.names(folder)))]
    taken += [name for name in ("versions", "current") if storage.names(name)]
    if not storage.current() and storage.stat("current"):
        taken.append("current")
    if taken:
        raise RecipeError(f"{storage.url(taken[0])} is there, and no build wrote it. Set `output` to another folder.")


def check_recipe(recipe: Recipe, models: Models) -> None:
    require_own_output(recipe)
    storage = output_of(recipe)
    previous = read_plan(storage)
    if previous is None:
        next(read_rows(recipe))
        Locator(recipe)
        identify(recipe, storage, models, None)
    # A factory is imported only when it is new: it would bring torch into a build that has nothing to do.
    if isinstance(video := models.get("video"), VideoModel) and is_hook(video.settings.model):
        known = previous.identity("video") if previous and "video" in previous.models else None
        if known is None or known.fingerprint != video.identify(known).fingerprint:
            load_hook(video.settings.model, video.folder)
