"""The VAEs of diffusers: AutoencoderKLCosmos, AutoencoderKLWan, and AutoencoderKL frame by frame."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mm_assets.encoders.checkpoints import Part
from mm_assets.encoders.folding import fold_for_stills
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.loading import reading
from mm_assets.encoders.normalization import Statistics
from mm_assets.encoders.operators import cpu_pooling
from mm_assets.encoders.results import Shape
from mm_assets.encoders.video import BatchedVideoEncoder, VideoNetwork
from mm_assets.grid import Grid
from mm_assets.recipe.model import VideoEncoderSettings


def load_autoencoder(part: Part, identity: Identity, settings: VideoEncoderSettings) -> BatchedVideoEncoder:
    grid, table = identity.grid, identity.details["statistics"]
    assert grid is not None
    network = _NETWORKS[part.config["_class_name"]]

    def make(dtype: torch.dtype) -> VideoNetwork:
        with reading(settings.model):
            return network(_read(part), grid, dtype)

    statistics = Statistics.of(table["mean"], table["std"], grid.channels) if table else None
    return BatchedVideoEncoder(make, settings, statistics)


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
    def __init__(self, vae: Any, grid: Grid, dtype: torch.dtype) -> None:
        super().__init__()
        self.vae, self.grid, self.dtype = vae, grid, dtype
        # Folded before the cast, so that Cosmos's sums over time are rounded once.
        fold_for_stills(vae.encoder)
        self.to(dtype)

    def encode(self, pixels: Tensor) -> Tensor:
        latents: Tensor = self.vae.encode(pixels).latent_dist.mode()
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        pixels: Tensor = self.vae.decode(latents).sample
        return pixels


class Wan(Autoencoder):
    # Wan already steps through time, exactly, and remembers further back than a margin reaches.
    tiles_in_time = False

    def working_values(self, shape: Shape) -> int:
        # Wan goes through a clip four frames at a time, and each convolution keeps two of the past.
        frames, height, width = shape
        return int(self.vae.config.base_dim * (8 if frames == 1 else 56) + 8 * frames) * height * width


class Cosmos(Autoencoder):
    attends_in_time = True

    def encode(self, pixels: Tensor) -> Tensor:
        with cpu_pooling(pixels):
            return super().encode(pixels)

    def working_values(self, shape: Shape) -> int:
        frames, height, width = shape
        return 48 * (frames + 7) * height * width


class FrameByFrame(Autoencoder):
    # Its group norms take their statistics from the whole frame, so tiles would give another latent.
    tiles_in_space = False

    def encode(self, pixels: Tensor) -> Tensor:
        return torch.stack([Autoencoder.encode(self, frame) for frame in pixels.unbind(2)], dim=2)

    def decode(self, latents: Tensor) -> Tensor:
        return torch.stack([Autoencoder.decode(self, frame) for frame in latents.unbind(2)], dim=2)

    def working_values(self, shape: Shape) -> int:
        frames, height, width = shape
        return int(8 * self.vae.config.block_out_channels[0] + 8 * frames) * height * width


_NETWORKS = {"AutoencoderKLWan": Wan, "AutoencoderKLCosmos": Cosmos, "AutoencoderKL": FrameByFrame}
