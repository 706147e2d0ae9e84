"""What is refused before the output is touched."""

from __future__ import annotations

from mm_assets.encoders.models import VideoModel
from mm_assets.engine.cleaning import FILE_NAME, SHARD_NAME
from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.engine.plan import PLAN_PATH, read_plan
from mm_assets.engine.running import output_of
from mm_assets.engine.versions import version_manifest, version_numbers
from mm_assets.errors import RecipeError
from mm_assets.planning.drafting import identify
from mm_assets.recipe.folders import check_output
from mm_assets.recipe.hooks import is_hook
from mm_assets.sources.locator import Locator
from mm_assets.sources.rows import check_source


def require_own_output(pipeline: Pipeline) -> None:
    """Refuse an output that has someone else's files where a build replaces and removes files."""
    check_output(pipeline.recipe)
    storage = output_of(pipeline.recipe)
    if storage.stat(PLAN_PATH) or any(version_manifest(storage, number) for number in version_numbers(storage)):
        return
    cleaned = [f"work/{name}" for name in sorted({"plan", "staging", *pipeline.stages})]
    taken = [folder for folder in cleaned if not all(map(_is_ours, storage.names(folder)))]
    taken += [name for name in ("versions", "current", "catalog", "forgetting") if storage.names(name)]
    if not storage.current() and storage.stat("current"):
        taken.append("current")
    if taken:
        raise RecipeError(f"{storage.url(taken[0])} is there, and no build wrote it. Set `output` to another folder.")


def _is_ours(name: str) -> bool:
    return bool(SHARD_NAME.fullmatch(name) or FILE_NAME.fullmatch(name))


def check_recipe(pipeline: Pipeline, models: Models) -> None:
    require_own_output(pipeline)
    recipe, storage = pipeline.recipe, output_of(pipeline.recipe)
    previous = read_plan(storage)
    if previous is None:
        check_source(recipe)
        Locator(recipe)
        identify(recipe, storage, models, None)
    # A factory is imported only when it is new: it would bring torch into a build that has nothing to do.
    for role, model in models.items():
        if isinstance(model, VideoModel) and is_hook(model.settings.model):
            known = previous.identity(role) if previous and role in previous.models else None
            identity = model.identify(known)
            if known is None or known.fingerprint != identity.fingerprint:
                model.import_factory(identity)
