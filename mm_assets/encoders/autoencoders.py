"""Running a diffusers VAE as its row in `architectures.py` describes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mm_assets.encoders.architectures import describe
from mm_assets.encoders.checkpoints import Part
from mm_assets.encoders.folding import fold_convolutions
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.loading import reading
from mm_assets.encoders.normalization import IN_WEIGHTS, Statistics, stored_statistics
from mm_assets.encoders.operators import cpu_pooling
from mm_assets.encoders.results import Shape
from mm_assets.encoders.video import BatchedVideoEncoder, VideoNetwork
from mm_assets.recipe.model import VideoEncoderSettings


def load_autoencoder(part: Part, identity: Identity, settings: VideoEncoderSettings) -> BatchedVideoEncoder:
    def make(dtype: torch.dtype) -> Autoencoder:
        with reading(settings.model):
            return Autoencoder(_read(part), part.config, dtype, settings.log_variance)

    encoder = BatchedVideoEncoder(make, settings, bf16_on_trial=describe(part.config)[0].may_take_bf16)
    encoder.statistics = stored_statistics(identity.details, encoder.grid.channels, encoder.statistics)
    return encoder


def _read(part: Part) -> Any:
    import diffusers

    config, *weights = (part.repository.path(file) for file in part.files)
    vae, report = getattr(diffusers, part.config["_class_name"]).from_pretrained(
        config.parent,
        local_files_only=True,
        use_safetensors=weights[-1].suffix == ".safetensors",
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ValueError(f"its weights lack {min(report['missing_keys'])}")
    return vae.float().eval().requires_grad_(False)


class Autoencoder(VideoNetwork):
    def __init__(self, vae: Any, config: dict[str, Any], dtype: torch.dtype, log_variance: bool) -> None:
        super().__init__()
        self._architecture, self._config = architecture, _ = describe(config)
        self.vae, self.dtype, self.gives_log_variance = vae, dtype, log_variance
        self.grid, self.attention_items = architecture.grid(self._config), architecture.attention_items
        self.tiles_in_time, self.tiles_in_space = architecture.tiles_in_time, architecture.tiles_in_space
        if architecture.statistics(self._config) == IN_WEIGHTS:
            # Read before the cast, which would round them.
            std = vae.latents_std / vae.config.scaling_factor
            self.statistics = Statistics.of(vae.latents_mean.numpy().copy(), std.numpy(), self.grid.channels)
        for name, weight in vae.decoder.named_parameters():
            # Some of LTX's decoders add noise by these weights, and a report must come out the same each time.
            if "per_channel_scale" in name:
                weight.zero_()
        # Folded before the cast, so that Cosmos's sums over time are rounded once.
        fold_convolutions(vae)
        self.to(dtype)

    def encode(self, pixels: Tensor) -> Tensor:
        return self._as_it_takes(self._encode, pixels)

    def decode(self, latents: Tensor) -> Tensor:
        # From an even number of latent frames, CogVideoX makes a whole block of frames out of the first.
        frames = (latents.shape[2] - 1) * self.grid.temporal + 1
        return self._as_it_takes(self._decode, latents)[:, :, -frames:]

    def working_values(self, shape: Shape) -> int:
        frames, height, width = shape
        return int(self._architecture.working_values(self._config, frames, height * width) * height * width)

    def _as_it_takes(self, run: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
        if self._architecture.takes == "stills":
            return torch.stack([run(picture) for picture in clips.unbind(2)], dim=2)
        if self._architecture.takes == "clips of one frame":
            return torch.cat([run(still) for still in clips.split(1, dim=2)], dim=2)
        return run(clips)

    def _encode(self, pixels: Tensor) -> Tensor:
        with cpu_pooling(pixels) if self._config["_class_name"] == "AutoencoderKLCosmos" else nullcontext():
            (found,) = self.vae.encode(pixels, return_dict=False)
        if self.gives_log_variance:
            return torch.cat([found.mode(), found.logvar], dim=1)
        latents: Tensor = found if isinstance(found, Tensor) else found.mode()
        return latents

    def _decode(self, latents: Tensor) -> Tensor:
        # LTX's later decoders also denoise. At timestep 0, the pipeline's default, they take the latent as it is.
        timestep = [latents.new_zeros(len(latents))] if self._config.get("timestep_conditioning") else []
        pixels: Tensor = self.vae.decode(latents, *timestep).sample
        return pixels
