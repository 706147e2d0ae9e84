"""The jobs of a recipe. The command line, the schedule and the sensors all run `NAME_build`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from mm_assets.engine.pipeline import Pipeline
from mm_assets.orchestration import internals
from mm_assets.orchestration.names import RECIPE_TAG, Names
from mm_assets.orchestration.ops import Build, build_ops, build_resource


@dataclass(frozen=True)
class Jobs:
    build: dg.JobDefinition
    finish: dg.JobDefinition
    publish: Any
    parts: list[Any]
    """Jobs of some of the assets, for a user to launch."""


def recipe_jobs(pipeline: Pipeline, run_tags: Mapping[str, Any], pool: str | None, build: Build | None = None) -> Jobs:
    """`build` is given by a caller that holds the output's lock itself."""
    names, (plan, shards, publish) = Names(pipeline.recipe), build_ops(pipeline, pool)
    # A process for each step would import torch and load its model again, and save nothing.
    tags, executor = {**run_tags, RECIPE_TAG: pipeline.recipe.name}, dg.in_process_executor
    shared = dg.ResourceDefinition.hardcoded_resource(build) if build else build_resource(pipeline)

    @dg.graph(name=names.private("build"))
    def building() -> None:
        # Under the name of the asset's op, so that one run config serves both.
        planned, due = plan.alias(names.asset("plan").to_python_identifier())()
        publish([planned, shards(due)])

    @dg.graph(name=names.private("finish_plan"))
    def finishing() -> None:
        publish(shards())

    def of_ops(graph: dg.GraphDefinition, name: str, description: str) -> dg.JobDefinition:
        options = {"name": names.of(name), "description": description, "executor_def": executor, "run_tags": tags}
        return internals.job_with({names.private("build"): shared}, graph_def=graph, **options)

    def of_assets(name: str, description: str, *assets: str) -> Any:
        selection = [names.asset(asset) for asset in assets]
        return dg.define_asset_job(
            names.of(name), selection, description=description, executor_def=executor, run_tags=tags
        )

    parts = [of_assets("build_shards", "Brings a range of shards up to date.", *pipeline.stages)]
    if whole := pipeline.whole:
        parts.append(of_assets(f"find_{whole.name}", whole.description, whole.name))
    return Jobs(
        of_ops(building, "build", "Plans, builds what is out of date and publishes, as `mm-assets build` does."),
        of_ops(finishing, "finish_plan", "Builds what the latest plan has left, and publishes."),
        of_assets("publish", "Publishes a version, if every shard matches the plan.", "dataset"),
        parts,
    )
