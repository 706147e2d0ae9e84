"""How many bytes a row takes in each stage: measured where shards are built, else estimated from a few rows."""

from __future__ import annotations

import mimetypes
import statistics
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path

from mm_assets.errors import BadSample
from mm_assets.grid import Grid
from mm_assets.media.geometry import output_size
from mm_assets.media.pool import shared_pool
from mm_assets.media.probe import Probe
from mm_assets.recipe import Recipe
from mm_assets.sources.locator import Locator
from mm_assets.stages.decoding import probed
from mm_assets.stages.ledger import ShardState
from mm_assets.stages.plan import Draft
from mm_assets.stages.stage import PACKED, RAW
from mm_assets.stages.tasks import TASKS

Example = tuple[Sequence[str], Sequence[str | bytes]]
"""A row's captions and its media cells."""

# What stands in for media that cannot be looked at before it is downloaded.
_PICTURE, _PICTURE_BYTES = Probe(1024, 768, None, "jpg"), 250_000
_VIDEO, _VIDEO_BYTES = Probe(1280, 720, 10.0, "mp4"), 5_000_000
_USUAL_FPS = 25
_CHARACTERS_PER_TOKEN = 3.8
_JPEG_BYTES_PER_PIXEL, _PNG_BYTES_PER_PIXEL = 0.35, 0.6
_RECORD_BYTES, _TAR_BYTES = 700, 5000


def bytes_per_row(recipe: Recipe, draft: Draft, states: Mapping[str, ShardState]) -> dict[str, float]:
    measured = {}
    for stage in TASKS[recipe.task]:
        built = [(state.fresh[stage].bytes, name) for name, state in states.items() if stage in state.fresh]
        if built:
            measured[stage] = sum(size for size, _ in built) / sum(draft.plan.by_name[name].rows for _, name in built)
    if len(measured) == len(TASKS[recipe.task]) or not draft.plan.shards:
        return measured
    plan = draft.plan
    grid = plan.identity("video").grid if "video" in plan.models else None
    width = plan.identity("text").width if "text" in plan.models else None
    return estimate(recipe, draft.examples(), grid, width) | measured


def estimate(recipe: Recipe, examples: Sequence[Example], grid: Grid | None, width: int | None) -> dict[str, float]:
    """Bytes for each row, by stage, for encoders of this grid and embedding width."""
    sizes = [
        _row_bytes(recipe, texts, media, grid or Grid(), width or 4096) for texts, media in _seen(recipe, examples)
    ]
    return {stage: statistics.fmean(size[stage] for size in sizes) for stage in TASKS[recipe.task]}


_Seen = tuple[Probe, int, bool]
"""A medium's header, its size, and whether it has to be downloaded."""


def _seen(recipe: Recipe, examples: Sequence[Example]) -> Iterator[tuple[Sequence[str], list[_Seen]]]:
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

    def seen(cell: str | bytes) -> _Seen:
        if isinstance(probe := probes.get(cell), Probe):
            content = at_hand[cell]
            return probe, content.stat().st_size if isinstance(content, Path) else len(content), False
        name = cell.partition("?")[0] if isinstance(cell, str) else ""
        remote = bool(name) and locator.local_path(str(cell)) is None
        is_video = (mimetypes.guess_type(name)[0] or "").startswith("video/")
        return (_VIDEO, _VIDEO_BYTES, remote) if is_video else (_PICTURE, _PICTURE_BYTES, remote)

    return ((texts, [seen(cell) for cell in media]) for texts, media in examples)


def _row_bytes(recipe: Recipe, texts: Sequence[str], media: list[_Seen], grid: Grid, width: int) -> dict[str, float]:
    tokens = sum(min(len(text) / _CHARACTERS_PER_TOKEN + 1, recipe.text_encoder.max_tokens) for text in texts)
    if recipe.task == "diffusion":
        made = {"text_embeddings": tokens * (2 * width + 8), "video_latents": _latent_bytes(recipe, media[0][0], grid)}
    elif recipe.task == "conversation":
        made = {}
    else:
        rate = _JPEG_BYTES_PER_PIXEL + (_PNG_BYTES_PER_PIXEL if recipe.task == "control" else 0)
        probe = media[0][0]
        made = {"pictures": min(prod(_size(recipe, probe, grid)), probe.width * probe.height) * rate}
    packed = sum(made.values()) if made else sum(size for _, size, _ in media)
    sizes = made | {RAW: sum(size for _, size, remote in media if remote), PACKED: packed + _TAR_BYTES}
    return {stage: sizes.get(stage, 0) + _RECORD_BYTES for stage in TASKS[recipe.task]}


def _size(recipe: Recipe, probe: Probe, grid: Grid) -> tuple[int, int]:
    try:
        return output_size(probe.width, probe.height, probe.duration is None, recipe.media, grid)
    except BadSample:
        return 0, 0


def _latent_bytes(recipe: Recipe, probe: Probe, grid: Grid) -> float:
    settings, (width, height) = recipe.media, _size(recipe, probe, grid)
    available = max(1, round((probe.duration or 0) * (settings.fps or _USUAL_FPS)))
    windows = max(1.0, available / settings.frames) if settings.clips and not recipe.source.end else 1.0
    if settings.clips is not True and settings.clips:
        windows = min(windows, settings.clips)
    return 2 * windows * prod(grid.latent_shape(grid.longest_clip(min(available, settings.frames)), height, width))
