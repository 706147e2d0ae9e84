"""Cosmos tokenizers as NVIDIA ships them: `encoder.jit` and perhaps `decoder.jit`, in TorchScript."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from mm_assets.encoders import devices
from mm_assets.encoders.checkpoints import Part
from mm_assets.encoders.factory import first
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.loading import reading
from mm_assets.encoders.normalization import Statistics, stored_statistics
from mm_assets.encoders.operators import Retargeted
from mm_assets.encoders.results import Shape
from mm_assets.encoders.video import BatchedVideoEncoder, VideoNetwork
from mm_assets.errors import RecipeError
from mm_assets.grid import Grid
from mm_assets.recipe.model import VideoEncoderSettings

# On the grid of every Cosmos tokenizer.
_PROBE_FRAMES, _PROBE_SIDE = 17, 64


def load_cosmos(part: Part, identity: Identity, settings: VideoEncoderSettings) -> BatchedVideoEncoder:
    device = devices.choose_device(settings.device)

    def make(dtype: torch.dtype) -> VideoNetwork:
        with reading(settings.model):
            network = CosmosNetwork(part, dtype, device)
        if identity.grid not in (None, network.grid):
            raise RecipeError(
                f"The name or config.json of {settings.model} says {identity.grid}, but its encoder.jit has "
                f"{network.grid}. Correct the name, or take the rates out of it."
            )
        return network

    encoder = BatchedVideoEncoder(make, settings)
    channels = encoder.grid.channels

    def read(name: str) -> Statistics:
        with reading(settings.model):
            tables = torch.load(part.repository.path(part.file(name)), map_location="cpu", weights_only=True)
            mean, std = (table.float().numpy() for table in tables)
        return Statistics.of(mean, std, channels)

    own = read(name) if (name := identity.details["statistics"]) else None
    if own and (name := identity.details.get("still_statistics")):
        own = replace(own, of_stills=read(name))
    encoder.statistics = stored_statistics(identity.details, channels, own)
    return encoder


class CosmosNetwork(VideoNetwork):
    def __init__(self, part: Part, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._part, self._device, self.dtype = part, device, dtype
        self.encoder = self._load("encoder.jit")
        self.decoder: torch.nn.Module | None = None
        self.grid, self._takes_pictures = self._probe()
        self.attention_items = 0 if self._takes_pictures else 1

    def encode(self, pixels: Tensor) -> Tensor:
        return self._call(self.encoder, pixels)

    def decode(self, latents: Tensor) -> Tensor:
        if self.decoder is None:
            with reading(self._part.repository.name):
                self.decoder = self._load("decoder.jit")
        return self._call(self.decoder, latents)

    def can_decode(self) -> bool:
        return self._part.repository.has(self._part.file("decoder.jit"))

    def working_values(self, shape: Shape) -> int:
        frames, height, width = shape
        _, steps, down, across = self.grid.latent_shape(*shape)
        # NVIDIA's attention holds the scores between all cells of a latent frame, before and after their softmax.
        scores = 2 * (1 if self._takes_pictures else steps) * (down * across) ** 2
        return 48 * (frames + 7) * height * width + scores

    def _load(self, name: str) -> torch.nn.Module:
        file = self._part.repository.path(self._part.file(name))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.load.*")
            # Straight to the device: a trace's constants do not move with its weights.
            module: torch.nn.Module = torch.jit.load(file, map_location=self._device)
        return module.eval().to(self.dtype)

    def _call(self, module: torch.nn.Module, clips: Tensor) -> Tensor:
        if not self._takes_pictures:
            return _script(module, clips)
        return torch.stack([_script(module, frame) for frame in clips.unbind(2)], dim=2)

    @torch.inference_mode()
    def _probe(self) -> tuple[Grid, bool]:
        """The grid, and whether this is a picture tokenizer, which takes `[B, 3, H, W]`."""
        clip = torch.zeros(1, 3, _PROBE_FRAMES, _PROBE_SIDE, _PROBE_SIDE, dtype=self.dtype, device=self._device)
        try:
            latent = _script(self.encoder, clip)
        except Exception:
            # An operator that is given one axis too many may raise a RuntimeError, an IndexError or a ValueError.
            with suppress(Exception):
                _, channels, _, width = _script(self.encoder, clip[:, :, 0]).shape
                return Grid(_PROBE_SIDE // width, 1, channels), True
            raise
        if latent.ndim != 5 or not latent.is_floating_point() or latent.shape[2] < 2:
            raise ValueError(f"encoder.jit gives {latent.dtype} {list(latent.shape)}, and no continuous latent")
        _, channels, frames, _, width = latent.shape
        return Grid(_PROBE_SIDE // width, (_PROBE_FRAMES - 1) // (frames - 1), channels), False


def _script(module: torch.nn.Module, tensor: Tensor) -> Tensor:
    # Optimised, a script fuses its operators after some calls, and a sample's bytes would depend on its turn.
    with torch.jit.optimized_execution(False), Retargeted(tensor):  # type: ignore[attr-defined]
        return first(module(tensor))
