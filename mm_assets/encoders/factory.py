"""The user's own video encoder: any object with `grid`, `encode` and perhaps `decode`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple
from typing import Any, Self

import torch
from torch import Tensor

from mm_assets.encoders.devices import is_out_of_memory
from mm_assets.encoders.video import BatchedVideoEncoder, VideoNetwork
from mm_assets.errors import BuildError, RecipeError
from mm_assets.grid import Grid
from mm_assets.recipe.model import VideoEncoderSettings

Around = Callable[[], AbstractContextManager[None]]


def load_factory(
    factory: Callable[[], Any], settings: VideoEncoderSettings, around: Around = nullcontext
) -> BatchedVideoEncoder:
    """Each call of the user's code is made inside `around()`."""

    def make(dtype: torch.dtype) -> VideoNetwork:
        try:
            with around():
                model = factory()
        except Exception as error:
            kind = BuildError if is_out_of_memory(error) else RecipeError
            raise kind(f"Calling {settings.model}() failed: {type(error).__name__}: {error}") from error
        with around():
            return FactoryNetwork(model, settings.model, dtype, around)

    # Nothing is known about what this model can bear, so `auto` is fp32.
    return BatchedVideoEncoder(make, settings, bf16_on_trial=False)


class FactoryNetwork(VideoNetwork):
    def __init__(self, model: Any, name: str, dtype: torch.dtype, around: Around) -> None:
        super().__init__()
        grid = getattr(model, "grid", None)
        if not callable(getattr(model, "encode", None)):
            raise RecipeError(
                f"{name} gave a {type(model).__name__} with no `encode` method. "
                "It needs one that turns [B, 3, T, H, W] in [-1, 1] into [B, C, t, h, w]."
            )
        if not isinstance(grid, Grid) or not all(isinstance(size, int) and size > 0 for size in astuple(grid)):
            raise RecipeError(
                f"The `grid` of {name} is {grid!r}. Set it to a mm_assets.grid.Grid of positive integers, "
                "such as Grid(spatial=8, temporal=4, channels=16)."
            )
        self.model, self.grid, self.dtype, self._around = model, grid, dtype, around
        self.eval().to(dtype)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A model that is no torch module may have a `to` of its own."""
        if hasattr(self.model, "to"):
            with self._around():
                self.model.to(*args, **kwargs)
        return self

    def encode(self, pixels: Tensor) -> Tensor:
        with self._around():
            return first(self.model.encode(pixels))

    def decode(self, latents: Tensor) -> Tensor:
        with self._around():
            return first(self.model.decode(latents))

    def can_decode(self) -> bool:
        return callable(getattr(self.model, "decode", None))


def first(result: Any) -> Tensor:
    """Models return a tensor, or a tuple that starts with it."""
    tensor: Tensor = result[0] if isinstance(result, tuple) and result else result
    return tensor
