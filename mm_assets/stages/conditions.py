"""`condition`, `image_embeds` and `hint_latents`: what a transformer is given beside the text, for each clip."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mm_assets.encoders.identity import Identity
from mm_assets.encoders.models import Model
from mm_assets.encoders.pipeline_models import VisionModel, video_model
from mm_assets.encoders.pipelines import NamedPipeline
from mm_assets.encoders.results import Latent, placement
from mm_assets.engine.checks import Check, all_finite
from mm_assets.engine.clips import (
    Decoded,
    clip_conditions,
    clip_settings,
    decode_clips,
    encode_clips,
    expected_latents,
    is_tiled_against,
    published_meta,
)
from mm_assets.engine.lookup import Conditions
from mm_assets.engine.parts import Entry, Slot
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.recovery import PublishedSample, Recovered
from mm_assets.engine.rows import Row
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import CachedStage, Contribution, Example, Filler, Size, Stage
from mm_assets.engine.store import update_part
from mm_assets.errors import BadSample, RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.grid import Grid
from mm_assets.media.jobs import first_frames_of, hints_of, probed
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import EncoderSettings
from mm_assets.shards.layouts import read_more_tensors
from mm_assets.shards.sample import Sample
from mm_assets.shards.tensors import BFLOAT16
from mm_assets.stages.video_latents import VideoLatents, published_name
from mm_assets.storage import Storage
from mm_assets.words import counted, some

_VERSION = 1
_HINT_PIXELS = "hint_pixels"
_BLANK = 127.5
"""The level that a model sees as 0."""
_ONE = Latent.from_floats(np.ones(1, np.float32)).bits[0]

Models = Mapping[str, Mapping[str, Any]]
"""Identities by role, as a plan or a manifest has them."""


class ClipTensor(CachedStage):
    """A bf16 tensor for each clip that `video_latents` cuts, stored under the stage's name."""

    role = VideoLatents.role
    counts_as = "values"
    recovers = True
    job: Callable[[Any], Iterator[Any]] = staticmethod(first_frames_of)
    files = 1
    """How many of a row's files it is made from."""
    repeats_stills = False
    """For a sample of one frame, the tensor gives away the whole latent."""

    def __init__(self, recipe: Recipe, follows: Stage, pipeline: NamedPipeline | None) -> None:
        super().__init__(recipe, follows)
        self._pipeline = pipeline
        self.checks = (Check(f"{self.name}_finite", "No NaN or Inf.", all_finite),)

    def shaped_by(self, models: Models) -> object:
        """All that shapes the tensor, apart from the files and how they are cut into clips."""
        return models[self.role]["fingerprint"]

    def prepared(self, item: Decoded) -> Decoded:
        """With the frames that the encoder gets."""
        return item

    def finished(self, latent: Latent, identity: Identity, grid: Grid) -> Latent:
        """What is stored of the encoder's result."""
        return latent

    def model(self) -> Model[Any]:
        return video_model(self.recipe, self._pipeline)

    def settings(self, plan: Plan) -> object:
        return _VERSION, self.shaped_by(plan.models), *clip_settings(self.recipe)

    def results(self, plan: Plan) -> Callable[[Row], list[str]]:
        name_of = functools.partial(fingerprint, _VERSION, self.name, self.shaped_by(plan.models))
        return lambda row: [name_of([ref.digest for ref in row.media[: self.files]], row.span)]

    def conditions(self) -> Conditions:
        return clip_conditions(self.recipe)

    def accepts(self, slot: Slot, is_foreign: bool, plan: Plan) -> bool:
        return not is_tiled_against(self.recipe, slot)

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        def meta(latent: str) -> dict[str, Any]:
            shape = read_more_tensors(sample.files())[self.name].shape
            return published_meta(self.recipe, sample, latent) | {"shape": list(shape)}

        # A column may have the stage's name, but no column is bf16.
        if sample.manifest.tensors.get(self.name) == "bfloat16" and (latent := published_name(sample)):
            name = fingerprint(_VERSION, self.name, self.shaped_by(sample.manifest.models), self._digests(sample), None)
            yield Recovered(name, functools.partial(meta, latent), f"tensor {self.name}", sample.row["clip"])

    def run(self, run: ShardRun) -> Outcome:
        names_of = self.results(run.plan)
        wanted = {names_of(row)[0]: row for row in run.rows}
        facts: dict[str, Any] = {}
        results = update_part(run, self, wanted, lambda missing: self._encode(run, missing, facts))
        good = {name: results.directory[name] for name in wanted if not results.fault(name)}
        if tiled := sum("tiled" in slot.meta for slots in good.values() for slot in slots):
            facts["tiled_in_all"] = tiled
        samples = (slot for row in run.rows for slot in good.get(names_of(row)[0], ()))
        if self.repeats_stills and (stills := sum(slot.meta["pixels"][0] == 1 for slot in samples)):
            facts["stills"] = stills
        return replace(results.outcome(run.rows, names_of), facts=facts)

    def filler(self, run: ShardRun) -> Filler:
        part, names_of = run.part(self.name), self.results(run.plan)

        def fill(row: Row, sample: Sample) -> Iterator[Sample]:
            slot = part.require(names_of(row)[0])[sample.clip if row.clip is None else 0]
            sample.tensors[self.name] = np.frombuffer(part.read(slot), BFLOAT16).reshape(slot.meta["shape"])
            if self.files > 1:
                sample.info["hint_digest"] = row.media[1].digest
            yield sample

        return fill

    def estimate(self, example: Example) -> Size:
        clips, shape = expected_latents(self.recipe, example)
        return Size(size := 2 * clips * self._values(shape, example), size)

    def conclude(self, storage: Storage, plan: Plan, receipts: Sequence[Receipt]) -> Contribution:
        return Contribution({self.role: plan.identity(self.role)}, {self.name: "bfloat16"})

    def warnings(self, receipts: Sequence[Receipt]) -> Iterator[str]:
        if tiled := {each.shard: each.facts["tiled_in_all"] for each in receipts if "tiled_in_all" in each.facts}:
            yield (
                f"`{self.name}` of {counted(sum(tiled.values()), 'sample')} in {some(list(tiled))} is encoded in "
                "tiles, for lack of memory. With more memory, materialize those shards with `force: true`."
            )
        if stills := sum(each.facts.get("stills", 0) for each in receipts):
            yield (
                f"The model is for image to video, and {counted(stills, 'sample')} {'has' if stills == 1 else 'have'} "
                "only one frame. The condition of such a sample is all that there is to predict. "
                "Take the pictures out of the source, or name the text-to-video pipeline."
            )

    def _values(self, latent: Sequence[int], example: Example) -> int:
        return math.prod(latent)

    def _digests(self, sample: PublishedSample) -> list[str]:
        hint = [json.loads(sample.files()["json"])["hint_digest"]] if self.files > 1 else []
        return [sample.row["media_digest"], *hint]

    def _grid(self, run: ShardRun) -> Grid:
        return run.plan.identity(self.role).grid or run.load_model().grid

    def _encode(self, run: ShardRun, rows: dict[str, Row], facts: dict[str, Any]) -> Iterator[Entry]:
        """Notes in `facts` where the encoder ran."""
        identity, grid = run.plan.identity(self.role), self._grid(run)
        decoded = decode_clips(run, self.job, rows, grid, self.files)
        encoder = run.load_model()
        facts |= placement(encoder)
        items: Iterable[Decoded | Entry] = (
            each if isinstance(each, Entry) else self.prepared(each) for each in decoded
        )
        for result in encode_clips(run, items, encoder):
            if isinstance(result, Entry):
                yield result
                continue
            item, latent = result
            bits = self.finished(latent, identity, grid).bits
            meta = item.meta(grid, bits.shape) | ({"tiled": True} if latent.tiled else {})
            yield Entry(item.name, meta, bits.tobytes(), item.piece)


class HintLatents(ClipTensor):
    name = "hint_latents"
    description = "The latent of each row's hint, with the crop and the timestamps of its media."
    job = staticmethod(hints_of)
    files = 2
    has_own_file = True

    def accepts(self, slot: Slot, is_foreign: bool, plan: Plan) -> bool:
        return slot.meta.get(_HINT_PIXELS, 0) <= self.recipe.limits.pixels and super().accepts(slot, is_foreign, plan)

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        for found in super().recover(sample):
            # A version does not record a hint's size, only the limit that it was within.
            yield replace(found, meta=functools.partial(_with_limit, found.meta, sample))

    def _encode(self, run: ShardRun, rows: dict[str, Row], facts: dict[str, Any]) -> Iterator[Entry]:
        limits, names = self.recipe.limits, list(rows)
        probes = run.decode(probed, ((run.media(row.media[1]), limits) for row in rows.values()))
        pixels = {names[at]: found.width * found.height for at, found in probes if not isinstance(found, BadSample)}
        for entry in super()._encode(run, rows, facts):
            size = {} if "reason" in entry.meta else {_HINT_PIXELS: pixels.get(entry.fingerprint, limits.pixels)}
            yield replace(entry, meta=entry.meta | size)


def _with_limit(meta: Callable[[], dict[str, Any]], sample: PublishedSample) -> dict[str, Any]:
    return meta() | {_HINT_PIXELS: sample.manifest.recipe["limits"]["pixels"]}


class FirstFrameCondition(ClipTensor):
    name = "condition"
    description = "The latent of each clip's first frame, for image to video."
    repeats_stills = True

    def shaped_by(self, models: Models) -> object:
        model = models[self.role]
        return model["fingerprint"], model["details"].get("condition_scale", 1)

    def finished(self, latent: Latent, identity: Identity, grid: Grid) -> Latent:
        return Latent.from_floats(latent.floats() * identity.details.get("condition_scale", 1))

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        if _condition_of(sample) == "first frame":
            yield from super().recover(sample)

    def _values(self, latent: Sequence[int], example: Example) -> int:
        return latent[0] * math.prod(latent[2:])


class MaskedClipCondition(ClipTensor):
    name = "condition"
    description = "For image to video: a mask, then the latent of each clip's first frame followed by blank frames."
    repeats_stills = True

    def prepared(self, item: Decoded) -> Decoded:
        frames = np.full((item.length, *item.clip.frames.shape[1:]), _BLANK, np.float16)
        frames[0] = item.clip.frames[0]
        return replace(item, clip=replace(item.clip, frames=frames))

    def finished(self, latent: Latent, identity: Identity, grid: Grid) -> Latent:
        # A channel for each frame that a latent frame covers. The first latent frame covers only the given one.
        mask = np.zeros((grid.temporal, *latent.bits.shape[1:]), np.uint16)
        mask[:, 0] = _ONE
        return Latent(np.concatenate([mask, latent.bits]))

    def recover(self, sample: PublishedSample) -> Iterator[Recovered]:
        if _condition_of(sample) == "masked clip":
            yield from super().recover(sample)


class ImageEmbeds(ClipTensor):
    name = "image_embeds"
    description = "The vision tower's states for each clip's first frame, for image to video."
    role = "image"

    def model(self) -> VisionModel:
        recipe = self.recipe
        assert recipe.model and self._pipeline
        device = recipe.video_encoder.device
        settings = EncoderSettings(model=recipe.model, revision=recipe.revision, precision="fp32", device=device)
        return VisionModel(settings, recipe.folder, self._pipeline)

    def shaped_by(self, models: Models) -> object:
        return models[self.role]["fingerprint"], models[VideoLatents.role]["grid"]

    def _values(self, latent: Sequence[int], example: Example) -> int:
        model = example.models.get(self.role)
        return model.details["tokens"] * (model.width or 0) if model else 0

    def _grid(self, run: ShardRun) -> Grid:
        if not (grid := (vae := run.plan.identity(VideoLatents.role)).grid):
            raise RecipeError(f"`image_embeds` needs the grid of {vae.model}, which only loading it tells. Name a VAE.")
        return grid


def condition_stages(recipe: Recipe, follows: Stage, pipeline: NamedPipeline | None) -> list[Stage]:
    """The stages that share the VAE come first, so that it stays on the device between them."""
    kinds: list[type[ClipTensor]] = [HintLatents] if recipe.source.hint else []
    if pipeline and pipeline.family.condition:
        kinds.append(
            {"masked clip": MaskedClipCondition, "first frame": FirstFrameCondition}[pipeline.family.condition]
        )
    if pipeline and pipeline.has_vision_tower:
        kinds.append(ImageEmbeds)
    return [kind(recipe, follows, pipeline) for kind in kinds]


def _condition_of(sample: PublishedSample) -> str | None:
    """Which kind a published `condition` is: a masked clip has more channels than the latent."""
    if sample.manifest.tensors.get("condition") != "bfloat16":
        return None
    channels = len(read_more_tensors(sample.files())["condition"])
    return "masked clip" if channels > sample.row["latent_shape"][0] else "first frame"
