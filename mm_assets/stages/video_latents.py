"""`video_latents`: `[C, T, H, W]` latents of videos and of images (`T` = 1)."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from mm_assets.encoders.models import VideoEncoder
from mm_assets.encoders.results import DeviceEncoder, Frames, Latent, placement, works_ahead
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.media.decode import Clip
from mm_assets.media.geometry import check_settings, fit
from mm_assets.media.pool import shared_pool
from mm_assets.recipe import Recipe
from mm_assets.stages.cache import update_part
from mm_assets.stages.decoding import Input, clips_of
from mm_assets.stages.parts import Entry, refusal
from mm_assets.stages.plans import Plan
from mm_assets.stages.previews import Previewer, preview_facts, without_previews
from mm_assets.stages.rows import Row
from mm_assets.stages.stage import RAW, Caching, Conditions, Outcome, ShardRun, Stage

_VERSION = 2
_WAITING_BYTES = 1024**3
"""Decoded frames that may wait for others of their shape."""


@dataclass(frozen=True)
class _Decoded:
    name: str
    piece: int
    clip: Clip


def latent_fingerprints(recipe: Recipe, plan: Plan) -> Callable[[Row], list[str]]:
    model = plan.identity("video").fingerprint
    return lambda row: [fingerprint(_VERSION, model, row.media[0].digest, row.span)]


def _conditions(recipe: Recipe) -> Conditions:
    media, limit = recipe.media, recipe.limits.pixels
    motion = fingerprint(media.model_dump(include={"frames", "min_frames", "fps", "clips", "decoder"}))
    everything = fingerprint(media.model_dump(exclude={"quality"}))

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


def _run(run: ShardRun) -> Outcome:
    rows, names_of = run.rows(), latent_fingerprints(run.recipe, run.plan)
    wanted = {names_of(row)[0]: row for row in rows}
    used: dict[str, str] = {}
    results = update_part(run, wanted, lambda missing: _encode(run, missing, wanted, used))
    facts = preview_facts(results) | used
    made = (slot for name in results.made if not results.fault(name) for slot in results.directory[name])
    if tiled := sum("tiled" in slot.meta for slot in made):
        facts["tiled"] = tiled
    return replace(without_previews(results).outcome(rows, names_of), facts=facts)


def _encode(run: ShardRun, rows: dict[str, Row], all_names: Iterable[str], used: dict[str, str]) -> Iterator[Entry]:
    """Notes in `used` where the encoder ran."""
    recipe = run.recipe
    grid = run.plan.identity("video").grid or run.load_encoder().grid
    check_settings(recipe.media, grid)
    by_file: dict[str, list[str]] = defaultdict(list)
    for name, row in rows.items():
        by_file[row.media[0].digest].append(name)
    files = list(by_file.values())

    def job(names: list[str]) -> Any:
        ref = rows[names[0]].media[0]
        return Input(run.media(ref), ref.digest), recipe.media, grid, recipe.limits, [rows[name].span for name in names]

    # Decoding starts first, so that it runs while the model loads.
    stream = shared_pool().stream(clips_of, map(job, files), recipe.limits.decode_seconds)
    run.resources.callback(stream.close)
    encoder: VideoEncoder = run.load_encoder()
    used |= placement(encoder)
    if isinstance(encoder, DeviceEncoder):
        # On a shared card, what did not fit for the last shard may fit now.
        encoder.forget_shortages()
    previewer = Previewer(run, encoder, all_names, len(rows))
    for result in _encoded(run, _batches(_numbered(run.timed("decode", stream), files), encoder), encoder):
        if isinstance(result, Entry):
            yield result
            continue
        item, latent = result
        if isinstance(latent, BadSample):
            yield refusal(item.name, latent, item.piece)
            continue
        clip = item.clip
        meta = {
            "shape": list(latent.bits.shape),
            "pixels": list(clip.frames.shape[:3]),
            "source": [clip.source_width, clip.source_height],
            "fps": clip.fps,
            "start": clip.start,
            "still": clip.still,
            "step": grid.side_multiple,
            **({"tiled": True} if latent.tiled else {}),
        }
        entry = Entry(item.name, meta, latent.bits.tobytes(), item.piece)
        yield from run.timed("preview", previewer.add(entry, clip, latent))
    yield from run.timed("preview", previewer.finish())
    run.count_gpu_time(encoder)


def _encoded(
    run: ShardRun, batches: Iterable[list[_Decoded] | Entry], encoder: VideoEncoder
) -> Iterator[tuple[_Decoded, Latent | BadSample] | Entry]:
    """In the order given, and a batch behind: a GPU works on one batch while the one before is checked and written."""

    def later(clips: list[Frames]) -> Callable[[], Iterable[Latent | BadSample]]:
        return lambda: encoder.encode(clips)

    start = encoder.start if works_ahead(encoder) else later
    before: Iterable[tuple[_Decoded, Latent | BadSample] | Entry] = ()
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
    stream: Iterable[tuple[int, tuple[int, Clip | BadSample] | BadSample]], files: list[list[str]]
) -> Iterator[_Decoded | Entry]:
    """Each clip under its fingerprint and piece number. A fault of the whole file is one of all its rows."""
    pieces: Counter[str] = Counter()
    for number, item in stream:
        names, result = (files[number], item) if isinstance(item, BadSample) else ([files[number][item[0]]], item[1])
        for name in names:
            piece = pieces[name]
            pieces[name] += 1
            yield refusal(name, result, piece) if isinstance(result, BadSample) else _Decoded(name, piece, result)


def _batches(items: Iterable[_Decoded | Entry], encoder: VideoEncoder) -> Iterator[list[_Decoded] | Entry]:
    """Clips of equal shape together. The batches follow from the rows' order alone, not from any timing."""
    waiting: dict[tuple[int, int, int], list[_Decoded]] = {}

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


def _settings(recipe: Recipe, plan: Plan) -> object:
    media = recipe.media.model_dump(exclude={"quality"})
    return _VERSION, plan.identity("video").fingerprint, media, recipe.limits.model_dump()


VIDEO_LATENTS = Stage(
    name="video_latents",
    description="`[C, T, H, W]` bf16 latents of each video, and of each image with `T` = 1.",
    follows=(RAW,),
    settings=_settings,
    run=_run,
    encoder="video",
    caching=Caching(latent_fingerprints, _conditions, "media"),
)
