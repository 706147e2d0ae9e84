"""Frames to latents through a torch model: batches, precision, and what to do when memory or a number overflows."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from mm_assets.encoders import devices, tiling
from mm_assets.encoders.devices import Resident, Shortage
from mm_assets.encoders.normalization import Statistics
from mm_assets.encoders.results import Frames, Latent, Pixels, Shape, checked_latent, clip_shape
from mm_assets.encoders.tiling import Floats
from mm_assets.errors import BadSample, RecipeError
from mm_assets.grid import Grid
from mm_assets.recipe.model import VideoEncoderSettings

_LARGEST_BATCH = 64
# On CUDA, torch 2.6 and 2.7 refuse an attention over a larger batch.
_LARGEST_ATTENTION_BATCH = 65_535
# A CPU gains from a batch only while the pictures are small, and loses once the activations are large.
_CPU_PIXELS, _CPU_VALUES, _CPU_BATCH = 2**18, 2**27, 16
# `auto` takes bf16 only if the latents of a trial picture and a trial clip stay this near to fp32's, by relative error.
BF16_TOLERANCE = 0.03

R = TypeVar("R")
_log = logging.getLogger(__name__)


class VideoNetwork(torch.nn.Module):
    """A model as the encoder sees it: `[B, 3, T, H, W]` in [-1, 1] to `[B, C, t, h, w]`, and back."""

    grid: Grid
    dtype: torch.dtype
    tiles_in_time = tiles_in_space = True
    attention_items = 0
    """How many items each cell of each sample's latent frame adds to the batch of an attention over time."""
    gives_log_variance = False
    """Whether `encode` gives `2 * C` channels: the latent, then its log-variance."""
    statistics: Statistics | None = None
    """The latent's statistics, for a model that has them among its weights."""

    def encode(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        raise NotImplementedError

    def can_decode(self) -> bool:
        return True

    def working_values(self, shape: Shape) -> int:
        """About how many numbers are alive at once while one clip of `(T, H, W)` is encoded."""
        return 64 * math.prod(shape)


class BatchedVideoEncoder:
    """`make` gives the network in a dtype, from its original weights. `bf16_on_trial` says what `auto` means."""

    def __init__(
        self,
        make: Callable[[torch.dtype], VideoNetwork],
        settings: VideoEncoderSettings,
        *,
        bf16_on_trial: bool = True,
    ) -> None:
        self._make, self._settings = make, settings
        self._batches_that_fit: dict[Shape, int] = {}
        self._tiles: dict[tuple[str, Shape, torch.dtype], Shape] = {}
        self.device = device = devices.choose_device(settings.device)
        self._network = Resident(make(devices.DTYPES.get(settings.precision, torch.float32)), device)
        self.grid, self.statistics = self._network.module.grid, self._network.module.statistics
        # The grid of what `encode` of the network gives.
        self._output = replace(self.grid, channels=self.grid.channels * (1 + self._network.module.gives_log_variance))
        if settings.precision == "auto" and bf16_on_trial and devices.has_native_bf16(device):
            half = Resident(make(torch.bfloat16), device)
            # Stills and clips take different ways through a model.
            trials = (_trial_clip(frames, 4 * self.grid.side_multiple) for frames in (1, self.grid.temporal + 1))
            if all(self._is_near(half, clip) for clip in trials):
                self._network = half
        self.dtype = self._network.module.dtype

    def batch_size(self, shape: Shape) -> int:
        size = self._settings.batch_size
        if size == "auto":
            self._network.on_device()
            if room := devices.memory(self._network.device):
                size = min(_LARGEST_BATCH, devices.power_of_two(0.7 * room[0] / _bytes(self._network, shape)))
            else:
                values = max(self._network.module.working_values(shape), 1)
                size = min(_CPU_BATCH, devices.power_of_two(min(_CPU_PIXELS / math.prod(shape), _CPU_VALUES / values)))
            if items := self._network.module.attention_items:
                cells = math.prod(self.grid.latent_shape(*shape)[2:])
                size = min(size, devices.power_of_two(_LARGEST_ATTENTION_BATCH / (items * cells)))
        return min(size, self._batches_that_fit.get(shape, size))

    def forget_shortages(self) -> None:
        self._batches_that_fit.clear()
        self._tiles.clear()

    def take_gpu_seconds(self) -> float:
        return self._network.take_gpu_seconds()

    def encode(self, clips: Sequence[Pixels]) -> list[Latent | BadSample]:
        return list(self.start(clips)()) if clips else []

    def start(self, clips: Sequence[Pixels]) -> Callable[[], Iterator[Latent | BadSample]]:
        shape = clip_shape(clips, self.grid)
        if len(clips) > (size := self.batch_size(shape)):
            return lambda: iter(
                [one for at in range(0, len(clips), size) for one in self.encode(clips[at : at + size])]
            )
        if len(clips) == 1:
            latent, tiled = self._run_alone(self._network, clips[0])
            return lambda: map(self._checked, clips, _fetched(latent), [tiled])
        latents = devices.attempt(functools.partial(self._run, self._network, clips))
        if not isinstance(latents, Shortage):
            return lambda: self._checked_batch(clips, _fetched(latents))
        if not self._network.evict_others():
            self._batches_that_fit[shape] = len(clips) // 2
        return self.start(clips)

    def decode(self, latent: Latent) -> Frames | None:
        if not self._network.module.can_decode():
            return None
        values = self.statistics.undo(latent.floats()) if self.statistics else latent.floats()
        work = functools.partial(tiling.decode_in_tiles, self._run_decoder, values, self.grid)
        return self._in_tiles("decode", self._network, values.shape[1:], work)[0]

    def _is_near(self, half: Resident[VideoNetwork], clip: Pixels) -> bool:
        rough, fine = (_fetched(self._run(one, [clip]))[0, : self.grid.channels] for one in (half, self._network))
        return bool(np.linalg.norm(rough - fine) <= BF16_TOLERANCE * np.linalg.norm(fine))

    @functools.cached_property
    def _exact(self) -> Resident[VideoNetwork]:
        return Resident(self._make(torch.float32), self._network.device)

    def _checked_batch(self, clips: Sequence[Pixels], latents: Floats) -> Iterator[Latent | BadSample]:
        if any(np.isfinite(latent).all() for latent in latents):
            yield from map(self._checked, clips, latents)
        else:
            # A model that mixes its batch spreads one sample's NaN to all.
            yield from (self.encode([clip])[0] for clip in clips)

    def _checked(self, clip: Pixels, latent: Floats, tiled: bool = False) -> Latent | BadSample:
        if self.dtype != torch.float32 and not np.isfinite(latent).all():
            exact, tiled = self._run_alone(self._exact, clip)
            latent = _fetched(exact)[0]
        mode, *rest = np.split(latent, len(latent) // self.grid.channels)
        if self.statistics:
            mode, rest = self.statistics.apply(mode), [*map(self.statistics.apply_to_log_variance, rest)]
        result = checked_latent(mode, *rest)
        return replace(result, tiled=True) if tiled and isinstance(result, Latent) else result

    def _run_alone(self, network: Resident[VideoNetwork], clip: Pixels) -> tuple[Tensor, bool]:
        """`[1, C, t, h, w]`, and whether it was made in tiles."""
        whole = self.grid.latent_shape(*clip.shape[:3])[1:]

        def work(tile: Shape) -> Tensor:
            if tile == whole:
                return self._run(network, [clip])
            latent = tiling.encode_in_tiles(
                lambda piece: _fetched(self._run(network, [piece]))[0], clip, self._output, tile
            )
            return torch.from_numpy(latent)[None]

        return self._in_tiles("encode", network, whole, work)

    def _in_tiles(
        self, job: str, network: Resident[VideoNetwork], whole: Shape, work: Callable[[Shape], R]
    ) -> tuple[R, bool]:
        """Do the work whole if it fits, else in the largest tiles that do. Says whether it took tiles."""
        key = job, whole, network.module.dtype
        tile = first = self._tiles.get(key, whole)
        frames, height, width = tiling.pixel_shape(whole, self.grid)
        module = network.module
        while True:
            smaller = tiling.smaller_tile(tile, whole, in_time=module.tiles_in_time, in_space=module.tiles_in_space)
            # Linux kills a process that outgrows the host's memory, so there the estimate has to decide beforehand.
            needed = _bytes(network, tiling.pixel_shape(tiling.extent(tile, whole), self.grid))
            worth_trying = network.device.type == "cuda" or needed <= host_memory() / 2 or smaller is None
            result = devices.attempt(functools.partial(work, tile)) if worth_trying else _foreseen(needed)
            if not isinstance(result, Shortage):
                break
            if network.evict_others():
                continue
            if smaller is None:
                raise result.error(
                    f"Out of memory on {network.device}: cannot {job} even one sample of {frames} × {width}×{height}. "
                    "Lower media.short_side or media.frames, or use a larger device."
                )
            if job == "encode" and not self._settings.tiling:
                raise result.error(
                    f"A sample of {frames} × {width}×{height} does not fit in memory on {network.device}, and "
                    "video_encoder.tiling is false. Lower media.short_side or media.frames, use a larger device, "
                    "or allow tiling."
                )
            tile = smaller
        if tile != first:
            self._tiles[key] = tile
            _log.warning(
                "Samples of %d × %d×%d do not fit in memory, and are %sd in tiles.", frames, width, height, job
            )
        return result, tile != whole

    @torch.inference_mode()
    @devices.without_tf32()
    def _run(self, network: Resident[VideoNetwork], clips: Sequence[Pixels]) -> Tensor:
        """`[T, H, W, 3]` each, to `[B, C, t, h, w]` on the device, which may still be at work on it."""
        module = network.on_device()
        pixels = devices.model_input(clips, network.device).to(module.dtype)
        with network.clocked():
            latents = module.encode(pixels)
        self._check_shape("encode", pixels, latents, (len(clips), *self._output.latent_shape(*pixels.shape[2:])))
        # The model runs again before these are read, and may write into the tensor that it gave.
        return latents.clone()

    @torch.inference_mode()
    @devices.without_tf32()
    def _run_decoder(self, latent: Floats) -> Frames:
        module = self._network.on_device()
        latents = devices.send([latent], self._network.device).to(module.dtype)
        pixels = module.decode(latents)
        self._check_shape("decode", latents, pixels, (1, 3, *tiling.pixel_shape(latent.shape[1:], self.grid)))
        levels = pixels[0].float().nan_to_num().add(1).mul(127.5).round().clamp(0, 255)
        frames: Frames = levels.byte().permute(1, 2, 3, 0).contiguous().cpu().numpy()
        return frames

    def _check_shape(self, job: str, given: Tensor, result: object, expected: tuple[int, ...]) -> None:
        if not isinstance(result, Tensor) or result.shape != expected:
            found = list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise RecipeError(
                f"`{job}` of {self._settings.model} turned {list(given.shape)} into {found}, where its {self.grid} "
                f"calls for a tensor of {list(expected)}. Correct the model or its grid."
            )


@functools.cache
def host_memory() -> int:
    """All the memory that this process could have. What is free would differ between runs, and the tiles with it."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def _foreseen(needed: int) -> Shortage:
    return Shortage(f"it would need about {needed / 1e9:.1f} GB, over half of the {host_memory() / 1e9:.1f} GB here.")


def _fetched(latents: Tensor) -> Floats:
    return latents.cpu().float().numpy()


def _bytes(network: Resident[VideoNetwork], shape: Shape) -> int:
    return network.module.working_values(shape) * network.module.dtype.itemsize


def _trial_clip(frames: int, side: int) -> Frames:
    """Moving rings that grow finer outwards, in shifting colours: flat areas, edges and texture."""
    across = np.linspace(0, 1, side)
    time, y, x, colour = np.meshgrid(np.arange(frames), across, across, np.arange(3), indexing="ij")
    return np.asarray(127.5 + 110 * np.sin(20 * (x**2 + y**2) + 2 * colour * x + time / 2), np.uint8)
