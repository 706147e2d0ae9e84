"""The jobs of a recipe, which the command line and the sensors both run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from mm_assets.engine.pipeline import Pipeline
from mm_assets.orchestration.names import RECIPE_TAG, Names


@dataclass(frozen=True)
class Jobs:
    plan: Any
    shards: Any
    publish: Any
    shards_per_run: int
    whole: list[Any]
    """That of the stage which sees the whole dataset, if there is one."""


def whole_job(pipeline: Pipeline) -> str:
    assert pipeline.whole
    return f"find_{pipeline.whole.name}"


def recipe_jobs(pipeline: Pipeline, run_tags: Mapping[str, Any], shards_per_run: int) -> Jobs:
    names = Names(pipeline.recipe)

    def job(name: str, description: str, *assets: str) -> Any:
        # A process for each step would import torch and load its model again, and save nothing.
        return dg.define_asset_job(
            names.of(name),
            selection=[names.asset(asset) for asset in assets],
            description=description,
            executor_def=dg.in_process_executor,
            run_tags={**run_tags, RECIPE_TAG: pipeline.recipe.name},
        )

    return Jobs(
        plan=job("build", "Plans. The finishing sensor then builds what is out of date, and publishes.", "plan"),
        shards=job("build_shards", "Brings a range of shards up to date.", *pipeline.stages),
        publish=job("publish", "Publishes a version, if every shard matches the plan.", "dataset"),
        shards_per_run=shards_per_run,
        whole=[job(whole_job(pipeline), whole.description, whole.name)] if (whole := pipeline.whole) else [],
    )
