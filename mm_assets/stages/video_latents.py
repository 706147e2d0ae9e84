"""`video_latents`: `[C, T, H, W]` latents of videos and of images (`T` = 1)."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mm_assets.encoders.architectures import takes_only_pictures
from mm_assets.encoders.mismatches import model_mismatches, vae_mismatches
from mm_assets.encoders.models import Model, VideoEncoder
from mm_assets.encoders.pipeline_models import video_model
from mm_assets.encoders.pipelines import NamedPipeline
from mm_assets.encoders.results import placement
from mm_assets.engine.checks import Check, all_finite
from mm_assets.engine.clips import (
    clip_conditions,
    clip_settings,
    decode_clips,
    encode_clips,
    expected_latents,
    is_tiled_against,
    published_meta,
)
from mm_assets.engine.lookup import Conditions
from mm_assets.engine.parts import Entry, Part, Slot
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.recovery import PublishedSample, Recovered
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, Contribution, Example, Filler, Preview, Size, Stage
from mm_assets.engine.store import update_part
from mm_assets.errors import RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.media.jobs import clips_of
from mm_assets.recipe import Recipe
from mm_assets.report.gallery import Gallery
from mm_assets.report.latents import latent_gallery, latent_thumbnails, latent_warnings, round_trip_verdict
from mm_assets.report.previews import Previewer, labels_of, preview_facts, without_previews
from mm_assets.shards.fields import add_latent
from mm_assets.shards.layouts import LOG_VARIANCE
from mm_assets.shards.sample import Sample
from mm_assets.shards.version import TILED
from mm_assets.storage import Storage
from mm_assets.words import counted

_VERSION = 2
_STILLS = "still_model"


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

    def __init__(self, recipe: Recipe, follows: Stage, pipeline: NamedPipeline | None = None) -> None:
        super().__init__(recipe, follows)
        self._pipeline, self._has_variance = pipeline, recipe.video_encoder.log_variance

    def model(self) -> Model[VideoEncoder]:
        return video_model(self.recipe, self._pipeline)

    def settings(self, plan: Plan) -> object:
        variance = [LOG_VARIANCE] if self._has_variance else []
        return _VERSION, plan.identity(self.role).fingerprint, *clip_settings(self.recipe), *variance

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        model = plan.models[self.role]
        return lambda row: [_name(model, row.media[0].digest, row.span, self._has_variance)]

    def conditions(self) -> Conditions:
        return clip_conditions(self.recipe)

    def accepts(self, slot: Slot, is_foreign: bool, plan: Plan) -> bool:
        is_scaled_right = slot.meta.get(_STILLS) == _still_mark(plan.models[self.role], slot.meta).get(_STILLS)
        return is_scaled_right and not is_tiled_against(self.recipe, slot)

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        def meta(name: str) -> dict[str, object]:
            tiled = json.loads(sample.beside(TILED) or b"{}").get(row["media_fingerprint"], ())
            found = published_meta(self.recipe, sample, name) | ({"tiled": True} if row["clip"] in tiled else {})
            return found | _still_mark(sample.manifest.models[self.role], found)

        row, content = sample.row, "posterior" if sample.manifest.has_log_variance else "latent"
        if name := published_name(sample):
            yield Recovered(name, functools.partial(meta, name), content, row["clip"])

    def run(self, run: ShardRun) -> Outcome:
        names_of = self.results(run.plan)
        wanted = {names_of(row)[0]: row for row in run.rows}
        used: dict[str, str] = {}
        results = update_part(run, self, wanted, lambda missing: _encode(run, missing, wanted, used))
        good = {name: results.directory[name] for name in wanted if not results.fault(name)}
        counts = {
            "tiled": sum("tiled" in slot.meta for name in results.made for slot in good.get(name, ())),
            "tiled_in_all": sum("tiled" in slot.meta for slots in good.values() for slot in slots),
        }
        if takes_only_pictures(run.plan.identity(self.role)) or (self._pipeline and self._pipeline.family.frames == 1):
            counts["videos"] = sum(not slots[0].meta["still"] for slots in good.values())
        facts: dict[str, Any] = preview_facts(results) | used | {name: count for name, count in counts.items() if count}
        facts |= labels_of((preview["name"], wanted[preview["name"]]) for preview in facts["previews"])
        return replace(without_previews(results).outcome(run.rows, names_of), facts=facts)

    def filler(self, run: ShardRun) -> Filler:
        part, names_of = run.part(self.name), self.results(run.plan)

        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            (name,) = names_of(row)
            for slot in part.require(name):
                meta, clip = slot.meta, sample.copy()
                frames, height, width = meta["pixels"]
                bits, *variance = np.frombuffer(part.read(slot), np.uint16).reshape(-1, *meta["shape"])
                add_latent(
                    clip,
                    bits,
                    clip=sample.clip + slot.piece,
                    result=fingerprint(name, meta["conditions"]),
                    source=meta["source"],
                    width=width,
                    height=height,
                    num_frames=frames,
                    framerate=meta["fps"],
                    start=meta["start"],
                )
                if variance:
                    clip.tensors[LOG_VARIANCE] = variance[0].view(np.float16)
                yield clip

        return fill

    def estimate(self, example: Example) -> Size:
        clips, shape = expected_latents(self.recipe, example)
        return Size(size := (4 if self._has_variance else 2) * clips * math.prod(shape), size)

    def preview(self, storage: Storage, receipt: Receipt) -> Preview:
        return Preview(thumbnails=latent_thumbnails(storage, receipt))

    def conclude(self, storage: Storage, plan: Plan, receipts: Sequence[Receipt]) -> Contribution:
        clips: dict[str, list[int]] = {}
        for receipt in (receipt for receipt in receipts if receipt.facts.get("tiled_in_all")):
            with Part(storage, receipt.files["part"].path) as part:
                for name in part.fingerprints():
                    if slots := [slot for slot in part.slots(name) if "tiled" in slot.meta]:
                        clips[fingerprint(name, slots[0].meta["conditions"])] = [slot.piece for slot in slots]
        files = {TILED: json.dumps(clips, sort_keys=True).encode()} if clips else {}
        # A latent may have the same bytes with and without tiles, so the tars do not show that this file changed.
        unpacked = fingerprint(sorted(clips.items())) if clips else None
        tensors = {"latent": "bfloat16"} | ({LOG_VARIANCE: "float16"} if self._has_variance else {})
        return Contribution({self.role: plan.identity(self.role)}, tensors, files.copy, unpacked)

    def plan_warnings(self, plan: Plan) -> Iterable[str]:
        if self._pipeline:
            return model_mismatches(self.recipe, self._pipeline.family, plan.identity(self.role))
        return vae_mismatches(self.recipe, plan.identity(self.role))

    def warnings(self, receipts: Sequence[Receipt]) -> Iterator[str]:
        yield from latent_warnings(receipts)
        videos, is_one_frame = sum(each.facts.get("videos", 0) for each in receipts), self.recipe.media.most_frames == 1
        if videos and is_one_frame and self._pipeline:
            clips, stored = self.recipe.media.clips, "only the first frame is stored"
            if clips is True:
                stored = "each frame is a sample, since media.clips is true"
            elif clips > 1:
                stored = f"each of the first {clips} frames is a sample, since media.clips is {clips}"
            yield (
                f"{self._pipeline.family.name} trains on pictures, so of {counted(videos, 'video')} {stored}. "
                "To leave videos out, set filters.duration to [0, 0]."
            )
        elif videos and not is_one_frame:
            yield (
                f"The model is made for pictures, and the source has {counted(videos, 'video')}. A VAE of pictures "
                "encodes each frame by itself, as one latent frame. Set media.frames to 1 for samples of one frame."
            )

    def report(self, storage: Storage, receipts: Sequence[Receipt], packed: Sequence[Receipt]) -> Gallery:
        return latent_gallery(storage, receipts, packed)


def published_name(sample: PublishedSample) -> str | None:
    """The fingerprint of a sample's latent, if its clip is a whole file."""
    model = sample.manifest.models.get(VideoLatents.role)
    if not (model and model.get("grid")):
        return None
    return _name(model, sample.row["media_digest"], None, sample.manifest.has_log_variance)


def _name(model: Mapping[str, Any], media: str, span: object, has_variance: bool) -> str:
    """`model` is an identity, as a plan or a manifest has it."""
    of_clips = model["details"].get("fingerprint_of_clips", model["fingerprint"])
    return fingerprint(_VERSION, of_clips, media, span, *([LOG_VARIANCE] if has_variance else []))


def _still_mark(model: Mapping[str, Any], meta: Mapping[str, Any]) -> dict[str, str]:
    """For the meta of a latent of one frame, if the model scales those by statistics that `_name` leaves out."""
    is_apart = "fingerprint_of_clips" in model["details"] and "shape" in meta and meta["shape"][1] == 1
    return {_STILLS: model["fingerprint"]} if is_apart else {}


def _encode(run: ShardRun, rows: dict[str, Row], all_names: Iterable[str], used: dict[str, str]) -> Iterator[Entry]:
    """An entry's data is the latent, then its log-variance if there is one. Notes in `used` where the encoder ran."""
    identity = run.plan.identity(VideoLatents.role)
    grid = identity.grid or run.load_model().grid
    items = decode_clips(run, clips_of, rows, grid)
    encoder: VideoEncoder = run.load_model()
    used |= placement(encoder)
    previewer = Previewer(run, encoder, identity, all_names, len(rows))
    for result in encode_clips(run, items, encoder):
        if isinstance(result, Entry):
            yield result
            continue
        item, latent = result
        if (latent.log_variance is not None) != run.recipe.video_encoder.log_variance:
            raise RecipeError(f"{identity.model} does not follow video_encoder.log_variance. Remove that key.")
        meta = item.meta(grid, latent.bits.shape) | ({"tiled": True} if latent.tiled else {})
        meta |= _still_mark(run.plan.models[VideoLatents.role], meta)
        data = b"".join(array.tobytes() for array in (latent.bits, latent.log_variance) if array is not None)
        yield from run.timed("preview", previewer.add(Entry(item.name, meta, data, item.piece), item.clip, latent))
    yield from run.timed("preview", previewer.finish())
