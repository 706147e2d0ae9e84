"""What is refused before the output is touched."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mm_assets.encoders.models import VideoModel
from mm_assets.engine.catalog import CATALOG
from mm_assets.engine.cleaning import SHARD_NAME
from mm_assets.engine.documents import FILE_NAME
from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.engine.plan import PLAN_PATH, read_plan
from mm_assets.engine.running import BUILD_LOCK, output_of
from mm_assets.engine.versions import version_manifest, version_numbers
from mm_assets.errors import MMAssetsError, RecipeError
from mm_assets.planning.drafting import identify
from mm_assets.publishing.rewriting import FORGETTING
from mm_assets.recipe import Recipe
from mm_assets.recipe.folders import check_output
from mm_assets.recipe.hooks import is_hook
from mm_assets.sources.locator import Locator
from mm_assets.sources.rows import check_source
from mm_assets.storage import LockHeld, open_storage
from mm_assets.storage.local import why_no_links
from mm_assets.urls import is_url, public_url


def require_own_output(pipeline: Pipeline) -> None:
    """Refuse an output that has someone else's files where a build replaces and removes files."""
    check_output(pipeline.recipe)
    _require_no_unexpanded_output(pipeline.recipe)
    storage = output_of(pipeline.recipe)
    if storage.stat(PLAN_PATH) or any(version_manifest(storage, number) for number in version_numbers(storage)):
        return
    cleaned = [f"work/{name}" for name in sorted({"plan", "staging", *pipeline.stages})] + [CATALOG]
    taken = [folder for folder in cleaned if not all(map(_is_ours, storage.names(folder)))]
    taken += [name for name in ("versions", "current", FORGETTING) if storage.names(name)]
    if not storage.current() and storage.stat("current"):
        taken.append("current")
    if taken:
        raise RecipeError(f"{storage.url(taken[0])} is there, and no build wrote it. Set `output` to another folder.")


def _require_no_unexpanded_output(recipe: Recipe) -> None:
    """An earlier release wrote to `s3://bucket/${NAME}` as typed. Loading a recipe finds only a local such output."""
    typed, is_there = recipe.unexpanded_output or "", False
    if is_url(typed) and "${" not in typed.split("/")[2]:
        # The credentials need not reach so far.
        with suppress(MMAssetsError):
            storage = open_storage(typed)
            is_there = bool(storage.stat(PLAN_PATH) or storage.names("versions"))
    if is_there:
        raise RecipeError(
            f"`output` now means {public_url(recipe.output)}, but there is a dataset at {public_url(typed)}, under "
            "that very name. To go on using that dataset, write `$${` for each `${`. Otherwise move or remove it."
        )


def _is_ours(name: str) -> bool:
    return bool(SHARD_NAME.fullmatch(name) or FILE_NAME.fullmatch(name))


def require_links(recipe: Recipe) -> None:
    """Refuse a local output that could not be published. It tries a link, so a dry run must not call it."""
    output = recipe.resolve(recipe.output)
    if not is_url(output) and (obstacle := why_no_links(output)):
        raise RecipeError(
            f"The file system of {output} has no symbolic links ({obstacle}), and publishing makes `current` one. "
            "Set `output` to a folder on another file system, or to an s3:// URL."
        )


@contextmanager
def leaving_no_output(recipe: Recipe) -> Iterator[None]:
    """Around a build and its locks. A transform's mistakes show only while planning, when the folder has been made."""
    output = Path(recipe.resolve(recipe.output))
    is_new = not is_url(recipe.output) and not output.exists()
    try:
        yield
    except RecipeError:
        storage = output_of(recipe)
        if is_new and output.exists():
            with suppress(LockHeld), storage.lock(BUILD_LOCK, wait=False):
                if (storage.names(""), storage.names("work")) == (["work"], ["locks"]):
                    shutil.rmtree(output, ignore_errors=True)
        raise


def check_recipe(pipeline: Pipeline, models: Models) -> None:
    require_own_output(pipeline)
    require_links(pipeline.recipe)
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
