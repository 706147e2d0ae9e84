"""What encoders give, as numpy arrays, and the checks that every result passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from mm_assets.errors import BadSample
from mm_assets.grid import Grid

LARGEST_LATENT = 1e3

Frames = NDArray[np.uint8]
Pixels = NDArray[np.uint8 | np.float16]
"""`[T, H, W, 3]` levels from 0 to 255. float16 has the levels in between, such as 127.5, which models see as 0."""
Shape = tuple[int, int, int]


@dataclass
class Embedding:
    """`states` is fp16 `[L, D]`, unpadded. `offsets` holds each token's characters; the end token has (0, 0)."""

    states: NDArray[np.float16]
    truncated: bool
    offsets: list[tuple[int, int]]
    beside: dict[str, NDArray[Any]] | None = None
    """A pipeline's other tensors of the prompt. With them, `states` is padded as it gives them, and has no offsets.
    bf16 is held as bit patterns in uint16."""


@dataclass(frozen=True)
class Latent:
    """`[C, T, H, W]` in bf16, held as bit patterns because numpy has no such type."""

    bits: NDArray[np.uint16]
    tiled: bool = False
    """Whether the clip was encoded in tiles, which gives a latent near the whole clip's and not equal to it."""
    log_variance: NDArray[np.float16] | None = None
    """If the settings ask for it: `latent + exp(log_variance / 2) * noise` is a sample of the scaled posterior."""

    def floats(self) -> NDArray[np.float32]:
        return (self.bits.astype(np.uint32) << 16).view(np.float32)

    @classmethod
    def from_floats(cls, values: NDArray[np.float32]) -> Latent:
        """Finite values, rounded to the nearest and ties to even, as torch rounds."""
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
        return cls(((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16))


class TextEncoder(Protocol):
    def encode(self, texts: Sequence[str]) -> Iterator[tuple[int, Embedding | BadSample]]:
        """Each text's index and result, in an order that depends only on the texts."""


class VideoEncoder(Protocol):
    grid: Grid

    def batch_size(self, shape: Shape) -> int:
        """How many clips of `(T, H, W)` to give `encode` at once."""

    def encode(self, clips: Sequence[Pixels]) -> list[Latent | BadSample]:
        """Clips of one shape and dtype."""

    def decode(self, latent: Latent) -> Frames | None:
        """uint8 `[T, H, W, 3]`, or None if the model has no decoder."""


@runtime_checkable
class DeviceEncoder(Protocol):
    """What a video encoder may offer besides, if it has a device that works beside the host."""

    def start(self, clips: Sequence[Pixels]) -> Callable[[], Iterator[Latent | BadSample]]:
        """`encode` in steps: this queues the work, calling the result waits for it, and iterating checks it."""

    def forget_shortages(self) -> None:
        """Try whole batches and whole clips again."""


def works_ahead(encoder: object) -> TypeGuard[DeviceEncoder]:
    """Not a wrapper or subclass that has an `encode` of its own, which `start` would pass by."""
    owner = next((kind for kind in type(encoder).__mro__ if "encode" in vars(kind)), object)
    return (
        isinstance(encoder, DeviceEncoder)
        and "start" in vars(owner)
        and "encode" not in getattr(encoder, "__dict__", ())
    )


def placement(encoder: object) -> dict[str, str]:
    """The `device` and `dtype` of a torch encoder, such as `cuda` and `bfloat16`. Nothing for any other."""
    device, dtype = getattr(encoder, "device", None), getattr(encoder, "dtype", None)
    return {"device": str(device).partition(":")[0], "dtype": str(dtype).removeprefix("torch.")} if device else {}


def checked_latent(values: NDArray[np.float32], log_variance: NDArray[np.float32] | None = None) -> Latent | BadSample:
    largest = float(np.abs(values).max())
    if not np.isfinite(largest) or (log_variance is not None and not np.isfinite(log_variance).all()):
        return BadSample("non_finite", "The video encoder gave NaN or Inf.")
    if largest > LARGEST_LATENT:
        return BadSample("out_of_range", f"The latent reaches {largest:.2g}; the limit is {LARGEST_LATENT:g}.")
    latent = Latent.from_floats(values)
    return latent if log_variance is None else replace(latent, log_variance=log_variance.astype(np.float16))


def clip_shape(clips: Sequence[Pixels], grid: Grid) -> Shape:
    """The `(T, H, W)` that the clips share."""
    shape, dtype = clips[0].shape, clips[0].dtype
    alike = all(clip.shape == shape and clip.dtype == dtype for clip in clips)
    if len(shape) != 4 or shape[3] != 3 or dtype not in (np.uint8, np.float16) or not alike:
        found = sorted({f"{clip.dtype} {list(clip.shape)}" for clip in clips})
        raise ValueError(
            f"A batch holds float16 or uint8 [T, H, W, 3] clips of one shape and dtype, not {', '.join(found)}."
        )
    frames, height, width, _ = shape
    if not clips[0].size or (frames - 1) % grid.temporal or height % grid.spatial or width % grid.spatial:
        raise ValueError(
            f"The encoder takes {grid.temporal}n + 1 frames whose sides are multiples of {grid.spatial}, "
            f"not {frames} of {width}×{height}."
        )
    return frames, height, width
