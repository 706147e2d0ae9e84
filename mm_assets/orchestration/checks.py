"""The stages' checks as Dagster's, and the one that says whether a shard matches the plan."""

from __future__ import annotations

import dagster as dg

from mm_assets.engine.checks import Check, Verdict
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.orchestration.metadata import as_metadata
from mm_assets.orchestration.names import Names
from mm_assets.publishing.accounting import beyond_max_rejected

UP_TO_DATE = Check(
    "shard_up_to_date",
    "Warns from the moment that `plan` finds a built shard out of date until it is built again.",
    lambda receipt: Verdict(True, "It matches the plan."),
)


def checks_of(pipeline: Pipeline, stage: str) -> list[Check]:
    return [*pipeline.stages[stage].checks, *([UP_TO_DATE] if stage == pipeline.last else [])]


def evaluation(
    pipeline: Pipeline, plan: Plan, stage: str, shard: str, check: Check, verdict: Verdict
) -> dg.AssetCheckEvaluation:
    is_error, description = verdict.severity == "error", verdict.description
    if verdict.severity == "by max_rejected" and beyond_max_rejected(pipeline, plan, stage):
        is_error, description = True, f"{description} The dataset is above max_rejected and will not be published."
    return dg.AssetCheckEvaluation(
        Names(pipeline.recipe).asset(stage),
        check.name,
        verdict.passed,
        as_metadata(verdict.shown),
        severity=dg.AssetCheckSeverity.ERROR if is_error else dg.AssetCheckSeverity.WARN,
        description=description,
        partition=shard,
    )
