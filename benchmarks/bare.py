"""The bare model: diffusers' own module, on tensors that are decoded and on its device already."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Sequence
from pathlib import Path

import diffusers
import numpy as np
import torch

from mm_assets.encoders import devices
from mm_assets.grid import Grid
from mm_assets.media.decode import decode
from mm_assets.recipe import Recipe


class Bare:
    def __init__(self, recipe: Recipe, media: Sequence[Path], device: torch.device) -> None:
        """The recipe's video encoder, at its precision, and `media` as the recipe has it decoded."""
        folder, dtype = Path(recipe.video_encoder.model), devices.DTYPES[recipe.video_encoder.precision]
        architecture = getattr(diffusers, json.loads((folder / "config.json").read_text())["_class_name"])
        self._vae = torch.nn.Module.to(architecture.from_pretrained(folder), device, dtype)
        decoded = np.stack([next(decode(file, recipe.media, Grid(), recipe.limits))[1].frames for file in media])
        self.ready = (torch.from_numpy(decoded).to(device).permute(0, 4, 1, 2, 3).contiguous() / 127.5 - 1).to(dtype)
        self.latents: list[torch.Tensor] = []

    @torch.inference_mode()
    def seconds(self, batch_size: int, count: int | None = None) -> float:
        """For the first `count` samples, whose `latents` are kept."""
        start = time.perf_counter()
        self.latents = [self._vae.encode(batch).latent_dist.mode() for batch in self.ready[:count].split(batch_size)]
        if self.ready.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def best_batch_size(self, largest: int) -> int:
        sizes = [size for size in (1, 2, 4, 8, 16, 32, 64) if size <= min(largest, len(self.ready))]
        times = {}
        for size in sizes:
            # The first batch of each shape also chooses its algorithms.
            tried = [devices.attempt(functools.partial(self.seconds, size, count)) for count in (size, sizes[-1])]
            if not any(isinstance(result, devices.Shortage) for result in tried):
                times[size] = tried[-1]
        return min(times, key=times.get)
