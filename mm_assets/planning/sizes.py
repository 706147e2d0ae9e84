"""How many bytes a row takes in each stage: measured where shards are built, else estimated from a few rows."""

from __future__ import annotations

import mimetypes
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mm_assets.encoders.identity import Identity
from mm_assets.engine.freshness import ShardState
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.stage import CachedStage, Example, ExampleMedia, Stage
from mm_assets.media.jobs import probed
from mm_assets.media.pool import shared_pool
from mm_assets.media.probe import Probe
from mm_assets.planning.drafting import Draft
from mm_assets.recipe import Recipe
from mm_assets.sources.locator import Locator

Cells = tuple[Sequence[str], Sequence[str | bytes]]
"""A row's captions and its media cells."""

# What stands in for media that cannot be looked at before it is downloaded.
_PICTURE, _PICTURE_BYTES = Probe(1024, 768, None, "jpg"), 250_000
_VIDEO, _VIDEO_BYTES = Probe(1280, 720, 10.0, "mp4"), 5_000_000
_RECORD_BYTES, _CATALOGUED_BYTES = 700, 200


def bytes_per_row(draft: Draft, states: Mapping[str, ShardState]) -> dict[str, float]:
    plan, measured = draft.plan, {}
    for stage in draft.pipeline.stages:
        built = [
            (state.fresh[stage].bytes + state.fresh[stage].published_bytes, name)
            for name, state in states.items()
            if stage in state.fresh
        ]
        if built:
            measured[stage] = sum(size for size, _ in built) / sum(plan.by_name[name].rows for _, name in built)
    if len(measured) == len(draft.pipeline.stages) or not plan.shards:
        return measured
    return estimate(draft.pipeline, draft.examples(), {role: plan.identity(role) for role in plan.models}) | measured


def lasting_bytes(pipeline: Pipeline, rates: Mapping[str, float]) -> dict[str, float]:
    """`rates` as they are after publishing, when only the tars have what the samples hold."""

    def shrinks(stage: Stage) -> bool:
        return isinstance(stage, CachedStage) and {"catalog": stage.is_packed, "work": False}.get(
            stage.afterwards, True
        )

    return {
        name: min(rate, _CATALOGUED_BYTES) if shrinks(pipeline.stages[name]) else rate for name, rate in rates.items()
    }


def estimate(pipeline: Pipeline, rows: Sequence[Cells], models: Mapping[str, Identity]) -> dict[str, float]:
    """Bytes for each row, by stage. A model that is not among `models` is taken to be a usual one."""
    examples = [Example(texts, media, models) for texts, media in _seen(pipeline.recipe, rows)]
    return {
        stage.name: statistics.fmean(stage.estimate(example).work for example in examples) + _RECORD_BYTES
        for stage in pipeline
    }


def _seen(recipe: Recipe, examples: Sequence[Cells]) -> Iterator[tuple[Sequence[str], list[ExampleMedia]]]:
    locator = Locator(recipe)
    at_hand: dict[str | bytes, Path | bytes] = {}
    for cell in (cell for _, media in examples for cell in media if cell):
        if isinstance(cell, bytes):
            at_hand[cell] = cell
        elif (path := locator.local_path(cell)) and locator.signature(cell) != "missing" and path.is_file():
            at_hand[cell] = path
    # The decoders' own processes look, since a header too can crash a decoder.
    jobs = [(content, recipe.limits) for content in at_hand.values()]
    headers = shared_pool().stream(probed, jobs, recipe.limits.decode_seconds) if jobs else ()
    probes = {cell: probe for cell, (_, probe) in zip(at_hand, headers, strict=True)}

    def seen(cell: str | bytes) -> ExampleMedia:
        if isinstance(probe := probes.get(cell), Probe):
            content = at_hand[cell]
            return ExampleMedia(probe, content.stat().st_size if isinstance(content, Path) else len(content), False)
        name = cell.partition("?")[0] if isinstance(cell, str) else ""
        remote = bool(name) and locator.local_path(str(cell)) is None
        is_video = (mimetypes.guess_type(name)[0] or "").startswith("video/")
        return (
            ExampleMedia(_VIDEO, _VIDEO_BYTES, remote) if is_video else ExampleMedia(_PICTURE, _PICTURE_BYTES, remote)
        )

    return ((texts, [seen(cell) for cell in media]) for texts, media in examples)
