"""What the stages that encode clips share: decoding a shard's files, batching, and when a result still holds."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mm_assets.encoders.results import DeviceEncoder, Latent, Pixels, Shape, works_ahead
from mm_assets.engine.lookup import Conditions, stamps
from mm_assets.engine.parts import Entry, Slot, refusal
from mm_assets.engine.recovery import PublishedSample
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import ShardRun
from mm_assets.engine.stage import Example
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.grid import Grid
from mm_assets.media.decode import Clip, FirstFrame
from mm_assets.media.geometry import check_settings, fit, output_size
from mm_assets.media.jobs import Input
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import GEOMETRY_KEYS, LIMIT_KEYS

_MOTION_KEYS = ("frames", "min_frames", "fps", "clips", "decoder")
_MEDIA_KEYS = (*GEOMETRY_KEYS, "upscale", *_MOTION_KEYS)
_USUAL_FPS, _USUAL_SHOT_SECONDS = 25, 4
_WAITING_BYTES = 1024**3
"""Decoded frames that may wait for others of their shape."""


class ClipEncoder(Protocol):
    def batch_size(self, shape: Shape) -> int: ...
    def encode(self, clips: Sequence[Pixels]) -> list[Latent | BadSample]: ...


@dataclass(frozen=True)
class Decoded:
    name: str
    """The fingerprint of the result that is made of it."""
    piece: int
    clip: Clip
    length: int
    """Frames of the whole clip, of which `clip` may hold only the first."""

    def meta(self, grid: Grid, shape: Sequence[int]) -> dict[str, Any]:
        """Of a result with this shape."""
        clip = self.clip
        return {
            "shape": list(shape),
            "pixels": [self.length, *clip.frames.shape[1:3]],
            "source": [clip.source_width, clip.source_height],
            "fps": clip.fps,
            "start": clip.start,
            "still": clip.still,
            "step": grid.side_multiple,
        }


def clip_settings(recipe: Recipe) -> tuple[object, ...]:
    whole = () if recipe.video_encoder.tiling else ("no tiling",)
    return recipe.media.for_encoders.listed(*_MEDIA_KEYS), recipe.limits.listed(*LIMIT_KEYS), *whole


def is_tiled_against(recipe: Recipe, slot: Slot) -> bool:
    """Whether a stored result was encoded in tiles, which the recipe forbids."""
    return "tiled" in slot.meta and not recipe.video_encoder.tiling


def clip_conditions(recipe: Recipe) -> Conditions:
    media, limit = recipe.media.for_encoders, recipe.limits.pixels
    motion, everything = fingerprint(media.listed(*_MOTION_KEYS)), fingerprint(media.listed(*_MEDIA_KEYS))

    # The settings count only through the geometry that they give, so `upscale` leaves large pictures alone.
    @functools.lru_cache(maxsize=4096)
    def geometry(width: int, height: int, still: bool, step: int) -> object:
        try:
            found = fit((width, height), still, media, step, media.upscale)
        except BadSample:
            return None
        return found.resized, found.output, max(width * height, math.prod(found.output)) <= limit

    def conditions(meta: dict[str, Any]) -> object:
        if "reason" in meta:
            return everything
        return geometry(*meta["source"], meta["still"], meta["step"]), None if meta["still"] else motion

    return conditions


def published_meta(recipe: Recipe, sample: PublishedSample, latent: str) -> dict[str, Any]:
    """The meta of a sample's latent, whose fingerprint is `latent`. It has no stamp unless today's recipe gives that.

    The index has neither the span of a clip nor whether its file was a still, but a digest of both.
    """
    row, stamp = sample.row, stamps(recipe, clip_conditions(recipe))
    stored = {
        "shape": row["latent_shape"],
        "pixels": [row["num_frames"], row["height"], row["width"]],
        "source": [row["source_width"], row["source_height"]],
        "fps": row["framerate"],
        "start": row["start"],
        "step": Grid(**sample.manifest.models["video"]["grid"]).side_multiple,
    }
    for guess in (stored | {"still": True}, stored | {"still": False}):
        if fingerprint(latent, stamp(guess)) == row["media_fingerprint"]:
            return guess | {"conditions": stamp(guess)}
    return stored | {"still": False}


def expected_latents(recipe: Recipe, example: Example) -> tuple[float, tuple[int, int, int, int]]:
    """For an estimate: how many clips the row gives, and the shape of each one's latent."""
    settings, probe, model = recipe.media, example.media[0].probe, example.models.get("video")
    grid = (model and model.grid) or Grid()
    try:
        width, height = output_size(probe.width, probe.height, probe.duration is None, settings, grid)
    except BadSample:
        return 0, (0, 0, 0, 0)
    available = max(1, round((probe.duration or 0) * (settings.fps or _USUAL_FPS)))
    windows = max(1.0, available / settings.most_frames) if settings.clips and not recipe.source.end else 1.0
    if settings.clips is not True and settings.clips:
        windows = min(windows, settings.clips)
    if settings.scenes:
        windows = max(windows, (probe.duration or 0) / _USUAL_SHOT_SECONDS)
    return windows, grid.latent_shape(grid.longest_clip(min(available, settings.most_frames)), height, width)


def decode_clips(
    run: ShardRun, job: Callable[[Any], Iterator[Any]], rows: Mapping[str, Row], grid: Grid, files: int = 1
) -> Iterator[Decoded | Entry]:
    """Start `job`, one of `media.jobs`, on the first so many `files` of each row. An entry is a fault.

    Call it before loading the model, so that decoding runs meanwhile.
    """
    recipe, by_files = run.recipe, defaultdict(list)
    check_settings(recipe.media, grid)
    for name, row in rows.items():
        by_files[tuple(ref.digest for ref in row.media[:files])].append(name)

    def arguments(names: list[str]) -> Any:
        inputs = (Input(run.media(ref), ref.digest) for ref in rows[names[0]].media[:files])
        return *inputs, recipe.media.for_encoders, grid, recipe.limits, [rows[name].span for name in names]

    stream = run.decode(job, map(arguments, by_files.values()))
    return _numbered(run.timed("decode", stream), list(by_files.values()))


def encode_clips(
    run: ShardRun, items: Iterable[Decoded | Entry], encoder: ClipEncoder
) -> Iterator[tuple[Decoded, Latent] | Entry]:
    """An entry is a fault."""
    if isinstance(encoder, DeviceEncoder):
        # On a shared card, what did not fit for the last shard may fit now.
        encoder.forget_shortages()
    for result in _in_step(run, _batches(items, encoder), encoder):
        if isinstance(result, Entry):
            yield result
        else:
            item, latent = result
            yield refusal(item.name, latent, item.piece) if isinstance(latent, BadSample) else (item, latent)
    run.count_gpu_time(encoder)


def _in_step(
    run: ShardRun, batches: Iterable[list[Decoded] | Entry], encoder: ClipEncoder
) -> Iterator[tuple[Decoded, Latent | BadSample] | Entry]:
    """In the order given, and a batch behind: a GPU works on one batch while the one before is checked and written."""

    def later(clips: list[Pixels]) -> Callable[[], Iterable[Latent | BadSample]]:
        return lambda: encoder.encode(clips)

    start = encoder.start if works_ahead(encoder) else later
    before: Iterable[tuple[Decoded, Latent | BadSample] | Entry] = ()
    for batch in batches:
        if isinstance(batch, Entry):
            yield from before
            before = [batch]
            continue
        with run.timing("encode"):
            wait = start([item.clip.frames for item in batch])
        yield from before
        with run.timing("encode"):
            before = run.timed("encode", zip(batch, wait(), strict=True))
    yield from before


def _numbered(
    stream: Iterable[tuple[int, tuple[int, Clip | FirstFrame | BadSample] | BadSample]], files: list[list[str]]
) -> Iterator[Decoded | Entry]:
    """Each clip under its fingerprint and piece number. A fault of the whole file is one of all its rows."""
    pieces: Counter[str] = Counter()
    for number, item in stream:
        names, result = (files[number], item) if isinstance(item, BadSample) else ([files[number][item[0]]], item[1])
        for name in names:
            piece = pieces[name]
            pieces[name] += 1
            if isinstance(result, BadSample):
                yield refusal(name, result, piece)
            elif isinstance(result, FirstFrame):
                yield Decoded(name, piece, result.clip, result.length)
            else:
                yield Decoded(name, piece, result, len(result.frames))


def _batches(items: Iterable[Decoded | Entry], encoder: ClipEncoder) -> Iterator[list[Decoded] | Entry]:
    """Clips of equal shape together. The batches follow from the rows' order alone, not from any timing."""
    waiting: dict[tuple[int, int, int], list[Decoded]] = {}

    def held(shape: tuple[int, int, int]) -> int:
        return len(waiting[shape]) * waiting[shape][0].clip.frames.nbytes

    for item in items:
        if isinstance(item, Entry):
            yield item
            continue
        frames, height, width, _ = item.clip.frames.shape
        shape = (frames, height, width)
        waiting.setdefault(shape, []).append(item)
        if len(waiting[shape]) >= encoder.batch_size(shape):
            yield waiting.pop(shape)
        elif sum(map(held, waiting)) > _WAITING_BYTES:
            yield waiting.pop(max(waiting, key=held))
    yield from waiting.values()
