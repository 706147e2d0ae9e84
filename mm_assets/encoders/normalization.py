"""Whether latents are stored scaled by the model's own statistics, and by which."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mm_assets.errors import RecipeError
from mm_assets.grid import Grid


@dataclass(frozen=True)
class Statistics:
    """`mean` and `std` are `[C, F]`: one column for all latent frames, or one for each."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]

    @classmethod
    def of(cls, mean: ArrayLike, std: ArrayLike, channels: int) -> Statistics:
        means, stds = np.asarray(mean, np.float32), np.asarray(std, np.float32)
        if means.size % channels or not means.size or stds.size != means.size or not (stds > 0).all():
            raise RecipeError(
                f"The model's latent statistics ({means.size} means, {stds.size} deviations) are not positive "
                f"deviations for its {channels} channels. Set video_encoder.normalize to false."
            )
        return cls(means.reshape(channels, -1), stds.reshape(channels, -1))

    def apply(self, latent: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[C, T, H, W]`"""
        mean, std = self._for_frames(latent.shape[1])
        return (latent - mean) / std

    def undo(self, latent: NDArray[np.float32]) -> NDArray[np.float32]:
        mean, std = self._for_frames(latent.shape[1])
        return latent * std + mean

    def _for_frames(self, frames: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        # Frames beyond the table take its last column.
        columns = np.minimum(np.arange(frames), self.mean.shape[1] - 1)
        return self.mean[:, columns, None, None], self.std[:, columns, None, None]


def should_normalize(setting: Literal["auto"] | bool, model: str, *, available: bool, customary: bool = True) -> bool:
    if setting is True and not available:
        raise RecipeError(f"{model} comes with no latent statistics. Set video_encoder.normalize to auto or false.")
    return available and customary if setting == "auto" else setting is True


def config_statistics(
    config: dict[str, Any], grid: Grid, setting: Literal["auto"] | bool, model: str
) -> dict[str, list[float]] | None:
    """The `mean` and `std` of a diffusers VAE, such that its trainers take `(latent - mean) / std`; None for raw."""
    mean, std = config.get("latents_mean"), config.get("latents_std")
    if config["_class_name"] == "AutoencoderKL":
        mean = mean or [config.get("shift_factor") or 0.0] * grid.channels
        std = [deviation / (config.get("scaling_factor") or 0.18215) for deviation in std or [1.0] * grid.channels]
    # diffusers puts CV8x8x8's statistics in every Cosmos config, and trainers take the other tokenizers raw.
    customary = config["_class_name"] != "AutoencoderKLCosmos" or (grid.temporal, grid.spatial) == (8, 8)
    if not should_normalize(setting, model, available=bool(mean and std), customary=customary) or not mean or not std:
        return None
    Statistics.of(mean, std, grid.channels)
    return {"mean": mean, "std": std}
