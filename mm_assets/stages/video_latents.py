"""`video_latents`: `[C, T, H, W]` latents of videos and of images (`T` = 1)."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mm_assets.encoders.models import VideoEncoder, VideoModel
from mm_assets.encoders.results import DeviceEncoder, Frames, Latent, placement, works_ahead
from mm_assets.engine.checks import Check, all_finite
from mm_assets.engine.lookup import Conditions, stamps
from mm_assets.engine.parts import Entry, refusal
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.recovery import PublishedSample, Recovered
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, Contribution, Example, Filler, Preview, Size
from mm_assets.engine.store import update_part
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.grid import Grid
from mm_assets.media.decode import Clip
from mm_assets.media.geometry import check_settings, fit, output_size
from mm_assets.media.jobs import Input, clips_of
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import GEOMETRY_KEYS, LIMIT_KEYS
from mm_assets.report.gallery import Gallery
from mm_assets.report.latents import latent_gallery, latent_thumbnails, latent_warnings, round_trip_verdict
from mm_assets.report.previews import Previewer, preview_facts, without_previews
from mm_assets.shards.fields import add_latent
from mm_assets.shards.sample import Sample
from mm_assets.storage import Storage

_VERSION = 2
_MOTION_KEYS = ("frames", "min_frames", "fps", "clips", "decoder")
_MEDIA_KEYS = (*GEOMETRY_KEYS, "upscale", *_MOTION_KEYS)
_USUAL_FPS = 25
_WAITING_BYTES = 1024**3
"""Decoded frames that may wait for others of their shape."""


@dataclass(frozen=True)
class _Decoded:
    name: str
    piece: int
    clip: Clip


class VideoLatents(CachedStage):
    name = "video_latents"
    description = "`[C, T, H, W]` bf16 latents of each video, and of each image with `T` = 1."
    role = "video"
    counts_as = "media"
    recovers = True
    checks = (
        Check("latents_finite", "No NaN or Inf, and no magnitude above 1e3.", all_finite),
        Check(
            "latents_round_trip",
            "A few latents decode to pictures near their sources. A wrong value range or channel order does not.",
            round_trip_verdict,
        ),
    )

    def model(self) -> VideoModel:
        return VideoModel(self.recipe.video_encoder, self.recipe.folder)

    def settings(self, plan: Plan) -> object:
        media, limits = self.recipe.media.listed(*_MEDIA_KEYS), self.recipe.limits.listed(*LIMIT_KEYS)
        return _VERSION, plan.identity(self.role).fingerprint, media, limits

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        model = plan.identity(self.role).fingerprint
        return lambda row: [fingerprint(_VERSION, model, row.media[0].digest, row.span)]

    def conditions(self) -> Conditions:
        return _conditions(self.recipe)

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        """The index has neither the span of a clip nor whether its file was a still, but a digest of both."""
        row, model = sample.row, sample.manifest.models.get(self.role)
        if not (model and model.get("grid")):
            return
        name = fingerprint(_VERSION, model["fingerprint"], row["media_digest"], None)
        stored = {
            "shape": row["latent_shape"],
            "pixels": [row["num_frames"], row["height"], row["width"]],
            "source": [row["source_width"], row["source_height"]],
            "fps": row["framerate"],
            "start": row["start"],
            "step": Grid(**model["grid"]).side_multiple,
        }

        def meta() -> dict[str, Any]:
            stamp = stamps(self.recipe, self.conditions())
            for guess in (stored | {"still": True}, stored | {"still": False}):
                if fingerprint(name, stamp(guess)) == row["media_fingerprint"]:
                    return guess | {"conditions": stamp(guess)}
            return stored | {"still": False}

        yield Recovered(name, meta, "latent", row["clip"])

    def run(self, run: ShardRun) -> Outcome:
        names_of = self.results(run.plan)
        wanted = {names_of(row)[0]: row for row in run.rows}
        used: dict[str, str] = {}
        results = update_part(run, self, wanted, lambda missing: _encode(run, missing, wanted, used))
        facts = preview_facts(results) | used
        made = (slot for name in results.made if not results.fault(name) for slot in results.directory[name])
        if tiled := sum("tiled" in slot.meta for slot in made):
            facts["tiled"] = tiled
        if tiled := sum(
            "tiled" in slot.meta for name in wanted if not results.fault(name) for slot in results.directory[name]
        ):
            facts["tiled_in_all"] = tiled
        return replace(without_previews(results).outcome(run.rows, names_of), facts=facts)

    def filler(self, run: ShardRun) -> Filler:
        part, names_of = run.part(self.name), self.results(run.plan)

        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            (name,) = names_of(row)
            for slot in part.require(name):
                meta, clip = slot.meta, sample.copy()
                frames, height, width = meta["pixels"]
                add_latent(
                    clip,
                    np.frombuffer(part.read(slot), np.uint16).reshape(meta["shape"]),
                    clip=slot.piece,
                    result=fingerprint(name, meta["conditions"]),
                    source=meta["source"],
                    width=width,
                    height=height,
                    num_frames=frames,
                    framerate=meta["fps"],
                    start=meta["start"],
                )
                yield clip

        return fill

    def estimate(self, example: Example) -> Size:
        settings, probe, model = self.recipe.media, example.media[0].probe, example.models.get(self.role)
        grid = (model and model.grid) or Grid()
        try:
            width, height = output_size(probe.width, probe.height, probe.duration is None, settings, grid)
        except BadSample:
            return Size()
        available = max(1, round((probe.duration or 0) * (settings.fps or _USUAL_FPS)))
        is_cut = settings.clips and not self.recipe.source.end
        windows = max(1.0, available / settings.most_frames) if is_cut else 1.0
        if settings.clips is not True and settings.clips:
            windows = min(windows, settings.clips)
        shape = grid.latent_shape(grid.longest_clip(min(available, settings.most_frames)), height, width)
        return Size(size := 2 * windows * math.prod(shape), size)

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        return Preview(thumbnails=latent_thumbnails(storage, receipt))

    def conclude(self, storage: Storage, plan: Plan, receipts: Sequence[Receipt]) -> Contribution:
        return Contribution({self.role: plan.identity(self.role)}, {"latent": "bfloat16"})

    def warnings(self, receipts: Sequence[Receipt]) -> Iterator[str]:
        return latent_warnings(receipts)

    def report(self, storage: Storage, receipts: Sequence[Receipt], packed: Sequence[Receipt]) -> Gallery:
        return latent_gallery(storage, receipts, packed)


def _conditions(recipe: Recipe) -> Conditions:
    media, limit = recipe.media, recipe.limits.pixels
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


def _encode(run: ShardRun, rows: dict[str, Row], all_names: Iterable[str], used: dict[str, str]) -> Iterator[Entry]:
    """Notes in `used` where the encoder ran."""
    recipe, identity = run.recipe, run.plan.identity(VideoLatents.role)
    grid = identity.grid or run.load_model().grid
    check_settings(recipe.media, grid)
    by_file: dict[str, list[str]] = defaultdict(list)
    for name, row in rows.items():
        by_file[row.media[0].digest].append(name)
    files = list(by_file.values())

    def job(names: list[str]) -> Any:
        ref = rows[names[0]].media[0]
        return Input(run.media(ref), ref.digest), recipe.media, grid, recipe.limits, [rows[name].span for name in names]

    # Decoding starts first, so that it runs while the model loads.
    stream = run.decode(clips_of, map(job, files))
    encoder: VideoEncoder = run.load_model()
    used |= placement(encoder)
    if isinstance(encoder, DeviceEncoder):
        # On a shared card, what did not fit for the last shard may fit now.
        encoder.forget_shortages()
    previewer = Previewer(run, encoder, identity, all_names, len(rows))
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
