"""A first frame to the `image_embeds` of an image-to-video pipeline."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image

from mm_assets.encoders import devices
from mm_assets.encoders.checkpoints import Part
from mm_assets.encoders.components import OnDemand, load_component
from mm_assets.encoders.devices import CPU, Shortage
from mm_assets.encoders.loading import reading
from mm_assets.encoders.pipelines import NamedPipeline
from mm_assets.encoders.results import Frames, Latent, Shape
from mm_assets.errors import BadSample
from mm_assets.recipe.model import EncoderSettings

_CPU_BATCH, _GPU_BATCH = 4, 32


class VisionEncoder:
    """Always in fp32, as diffusers runs Wan's tower. It costs little beside the VAE."""

    dtype = torch.float32

    def __init__(self, pipeline: NamedPipeline, parts: Mapping[str, Part], settings: EncoderSettings) -> None:
        self.device, classes = devices.choose_device(settings.device), pipeline.components
        self._batch_size = _CPU_BATCH if self.device == CPU else _GPU_BATCH
        with reading(settings.model):
            self._processor = load_component(classes["image_processor"], parts["image_processor"])
            tower = load_component(classes["image_encoder"], parts["image_encoder"], self.dtype)
        self._tower = OnDemand(tower, self.device)

    def batch_size(self, shape: Shape) -> int:
        return self._batch_size

    def encode(self, clips: Sequence[Frames]) -> list[Latent | BadSample]:
        """For each clip's first frame, the states before the tower's last layer: `[tokens, D]`."""
        states = devices.attempt(functools.partial(self._run, clips))
        if not isinstance(states, Shortage):
            fault = BadSample("non_finite", "The image encoder gave NaN or Inf.")
            return [Latent.from_floats(each) if np.isfinite(each).all() else fault for each in states.numpy()]
        if self._tower.evict_others():
            return self.encode(clips)
        if len(clips) == 1:
            raise states.error(f"Out of memory on {self.device} for the image encoder. Use a larger device.")
        return self.encode(clips[: len(clips) // 2]) + self.encode(clips[len(clips) // 2 :])

    @torch.inference_mode()
    @devices.without_tf32()
    def _run(self, clips: Sequence[Frames]) -> torch.Tensor:
        pixels = self._processor(images=[Image.fromarray(clip[0]) for clip in clips], return_tensors="pt")
        states: torch.Tensor = self._tower.module(**pixels, output_hidden_states=True).hidden_states[-2]
        return states.cpu()
