"""From recipes to Dagster's definitions."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import dagster as dg

from mm_assets.engine.pipeline import Pipeline
from mm_assets.errors import RecipeError
from mm_assets.orchestration.assets import recipe_assets
from mm_assets.orchestration.automation import recipe_schedules, recipe_sensors
from mm_assets.orchestration.jobs import recipe_jobs
from mm_assets.orchestration.names import Names
from mm_assets.orchestration.resources import recipe_resources
from mm_assets.recipe import Recipe, RecipeLike, as_recipe
from mm_assets.stages import graph
from mm_assets.urls import without_secrets

_FOR_EVERY_RECIPE = ("text_encoder", "video_encoder", "compute")


def build_definitions(
    recipes: RecipeLike | Iterable[RecipeLike],
    resources: Mapping[str, Any] | None = None,
    run_tags: Mapping[str, Any] | None = None,
    pool: str | None = "gpu",
) -> dg.Definitions:
    """The assets, checks, jobs, sensors and schedules of each recipe. Reads no source and no weights.

    For a recipe with `model` it reads that pipeline's model_index.json, from the hub unless the hub's cache has it.

    `resources` replaces `<name>_text_encoder`, `<name>_video_encoder` or `<name>_compute`, or without the name that
    of every recipe. `run_tags` go on each job's runs. `pool` is the concurrency pool of the encoding steps.
    """
    files = [recipes] if isinstance(recipes, Recipe | str | os.PathLike) else list(recipes)
    loaded = [as_recipe(file) for file in files]
    for what, values in (
        ("name", [Names(recipe).group for recipe in loaded]),
        ("output", [recipe.resolve(recipe.output).rstrip("/") for recipe in loaded]),
    ):
        if shared := [value for value, count in Counter(values).items() if count > 1]:
            raise RecipeError(f"Two recipes have the {what} {without_secrets(shared[0])}. Give each its own.")

    given = dict(resources or {})
    parts = [
        _recipe_definitions(graph.pipeline(recipe), file, given, run_tags or {}, pool)
        for recipe, file in zip(loaded, files, strict=True)
    ]
    return with_other_resources(parts, given)


def with_other_resources(parts: list[dg.Definitions], given: Mapping[str, Any]) -> dg.Definitions:
    used = {*_FOR_EVERY_RECIPE, *(key for part in parts for key in part.resources or {})}
    others = dg.Definitions(resources={key: resource for key, resource in given.items() if key not in used})
    return dg.Definitions.merge(others, *parts) if parts else others


def standalone_definitions(recipes: Iterable[RecipeLike]) -> dg.Definitions:
    """For a code location that is ours alone, where the UI's own runs can use the cheaper executor too."""
    return dg.Definitions.merge(build_definitions(recipes), dg.Definitions(executor=dg.in_process_executor))


def _recipe_definitions(
    pipeline: Pipeline, file: RecipeLike, resources: Mapping[str, Any], run_tags: Mapping[str, Any], pool: str | None
) -> dg.Definitions:
    jobs = recipe_jobs(pipeline, run_tags, pool)
    return dg.Definitions(
        assets=recipe_assets(pipeline, pool, None if isinstance(file, Recipe) else os.path.abspath(file)),
        jobs=[jobs.build, jobs.finish, jobs.publish, *jobs.parts],
        sensors=recipe_sensors(pipeline, jobs),
        schedules=recipe_schedules(pipeline, jobs),
        resources=recipe_resources(pipeline, resources),
    )
