"""Publishing as Dagster's events: the materialization of `dataset`, and its two checks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from mm_assets.engine.freshness import Freshness
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import require_plan
from mm_assets.engine.running import output_of
from mm_assets.errors import BuildError, Unfit
from mm_assets.orchestration import internals
from mm_assets.orchestration.metadata import as_metadata, dataset_metadata
from mm_assets.orchestration.names import Names
from mm_assets.publishing.dataset import Incomplete, Published, publish
from mm_assets.report.excerpts import excerpt
from mm_assets.report.set_aside import set_aside_table
from mm_assets.words import counted

COMPLETE, WARNINGS = "dataset_complete", "dataset_warnings"
_WARN, _ERROR = dg.AssetCheckSeverity.WARN, dg.AssetCheckSeverity.ERROR

Events = Iterator[dg.AssetMaterialization | dg.AssetCheckEvaluation]
"""Each must be recorded before the next is asked for, since a check points at its materialization."""


def publication(context: dg.OpExecutionContext, pipeline: Pipeline, may_wait: bool) -> Events:
    """Publish. With `may_wait`, shards that are still out of date are no error."""
    try:
        published = publish(pipeline, output_of(pipeline.recipe), context.run.run_id)
    except Incomplete as waiting:
        if not may_wait:
            raise BuildError("The plan or a shard was changed by someone else during the build. Build again.") from None
        context.log.info(str(waiting))
        yield unpublished(context.instance, pipeline, str(waiting))
    else:
        yield dataset_materialization(context.instance, pipeline, published)
        yield from published_checks(context.instance, pipeline, published.manifest.rows, published.warnings)


def dataset_materialization(
    instance: dg.DagsterInstance, pipeline: Pipeline, published: Published
) -> dg.AssetMaterialization:
    names, version = Names(pipeline.recipe), published.manifest.fingerprint
    packed, metadata = internals.latest(instance, names.asset(pipeline.last)), dataset_metadata(pipeline, published)
    inputs, since = {names.asset(pipeline.last): version}, packed.storage_id if packed else None
    return internals.materialization(names.asset("dataset"), None, metadata, version, inputs, since)


def published_checks(
    instance: dg.DagsterInstance, pipeline: Pipeline, rows: int, warnings: list[str]
) -> Iterator[dg.AssetCheckEvaluation]:
    yield _verdict(instance, pipeline, COMPLETE, True, "The latest plan is published.", {"rows": rows})
    # The sentences may quote a user's text, so they stay out of the description, which is Markdown.
    sentences = {f"warning {number}": warning for number, warning in enumerate(warnings, 1)}
    summary = f"{counted(len(warnings), 'warning')} to read before training." if warnings else "No warnings."
    yield _verdict(instance, pipeline, WARNINGS, not warnings, summary, sentences)


def unpublished(
    instance: dg.DagsterInstance, pipeline: Pipeline, why: str = "The latest plan is not published."
) -> dg.AssetCheckEvaluation:
    return _verdict(instance, pipeline, COMPLETE, False, why, {})


def failure_of(instance: dg.DagsterInstance, pipeline: Pipeline, error: Exception) -> dg.AssetCheckEvaluation:
    """What `dataset` shows of a build that failed."""
    shown: dict[str, Any] = {"why": excerpt(str(error), 4000)}
    if isinstance(error, Unfit):
        storage = output_of(pipeline.recipe)
        plan = require_plan(storage)
        shown["rejects"] = set_aside_table(storage, plan, Freshness(storage, pipeline, plan).states())
    return _verdict(instance, pipeline, COMPLETE, False, "Nothing was published.", shown, _ERROR)


def _verdict(
    instance: dg.DagsterInstance,
    pipeline: Pipeline,
    check: str,
    passed: bool,
    description: str,
    shown: Mapping[str, Any],
    severity: dg.AssetCheckSeverity = _WARN,
) -> dg.AssetCheckEvaluation:
    asset, metadata = Names(pipeline.recipe).asset("dataset"), as_metadata(shown)
    judged = dg.AssetCheckEvaluation(asset, check, passed, metadata, severity=severity, description=description)
    return internals.on_latest(instance, judged)
