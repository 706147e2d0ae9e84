"""Each task's stages, in an order in which they can run."""

from __future__ import annotations

import functools

from mm_assets.stages.captions import CAPTIONS
from mm_assets.stages.conversations import CONVERSATIONS
from mm_assets.stages.packed_shards import (
    Packer,
    conversation_samples,
    diffusion_samples,
    packing_stage,
    picture_samples,
)
from mm_assets.stages.pictures import PICTURES
from mm_assets.stages.raw_parquet import RAW_PARQUET
from mm_assets.stages.stage import Stage
from mm_assets.stages.text_embeddings import TEXT_EMBEDDINGS
from mm_assets.stages.video_latents import VIDEO_LATENTS


@functools.cache
def inputs_of(task: str, stage: str) -> list[str]:
    """All the stages that lead to this one, in their order."""
    follows = TASKS[task][stage].follows
    earlier = {*follows, *(name for before in follows for name in inputs_of(task, before))}
    return [name for name in TASKS[task] if name in earlier]


def _task(samples: Packer, *middle: Stage) -> dict[str, Stage]:
    earlier = (RAW_PARQUET, *middle)
    return {stage.name: stage for stage in (*earlier, packing_stage(earlier, samples))}


TASKS: dict[str, dict[str, Stage]] = {
    "diffusion": _task(diffusion_samples, CAPTIONS, TEXT_EMBEDDINGS, VIDEO_LATENTS),
    "clip": _task(picture_samples, CAPTIONS, PICTURES),
    "control": _task(picture_samples, CAPTIONS, PICTURES),
    "conversation": _task(conversation_samples, CONVERSATIONS),
}
