"""Whether latents are stored scaled by the model's own statistics, and by which."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mm_assets.errors import RecipeError, UsageError

Table = dict[str, list[float]]
"""`mean` and `std`, such that trainers take `(latent - mean) / std`."""

IN_WEIGHTS = "weights"
"""Stands for a table that is among the model's weights, where only loading the model finds it."""


@dataclass(frozen=True)
class Statistics:
    """`mean` and `std` are `[C, F]`: one column for all latent frames, or one for each."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    of_stills: Statistics | None = None
    """For latents of one frame, if the model scales those in another way."""

    @classmethod
    def of(cls, mean: ArrayLike, std: ArrayLike, channels: int) -> Statistics:
        means, stds = np.asarray(mean, np.float32), np.asarray(std, np.float32)
        if means.size % channels or not means.size or stds.size != means.size or not (stds > 0).all():
            raise RecipeError(
                f"The model's latent statistics ({means.size} means, {stds.size} deviations) are not positive "
                f"deviations for its {channels} channels. Set video_encoder.normalize to false."
            )
        return cls(means.reshape(channels, -1), stds.reshape(channels, -1))

    def times(self, scale: float) -> Statistics:
        """The statistics whose scaled latents are `scale` times these."""
        return Statistics(self.mean, self.std / scale, self.of_stills and self.of_stills.times(scale))

    def apply(self, latent: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[C, T, H, W]`"""
        mean, std = self._for_frames(latent.shape[1])
        return (latent - mean) / std

    def apply_to_log_variance(self, log_variance: NDArray[np.float32]) -> NDArray[np.float32]:
        """The log-variance of the scaled latent, from that of the raw one."""
        _, std = self._for_frames(log_variance.shape[1])
        return np.asarray(log_variance - 2 * np.log(std), np.float32)

    def undo(self, latent: NDArray[np.float32]) -> NDArray[np.float32]:
        mean, std = self._for_frames(latent.shape[1])
        return latent * std + mean

    def _for_frames(self, frames: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        if frames == 1 and self.of_stills:
            return self.of_stills._for_frames(1)
        # Frames beyond the table take its last column.
        columns = np.minimum(np.arange(frames), self.mean.shape[1] - 1)
        return self.mean[:, columns, None, None], self.std[:, columns, None, None]


def should_normalize(setting: Literal["auto"] | bool, model: str, *, available: bool, customary: bool = True) -> bool:
    if setting is True and not available:
        raise RecipeError(f"{model} comes with no latent statistics. Set video_encoder.normalize to auto or false.")
    return available and customary if setting == "auto" else setting is True


def stored_statistics(details: Mapping[str, Any], channels: int, loaded: Statistics | None = None) -> Statistics | None:
    """All the scaling that an identity's `details` call for, or None for raw latents.

    Where `details` name a file of the model in place of a table, `loaded` is what that file holds.
    """
    table, scale = details.get("statistics"), details.get("scale", 1)
    if isinstance(table, str) and loaded is None:
        raise UsageError(
            f"These latents are scaled by statistics that are in the model's {table}, and not in the manifest. "
            "For raw latents, build with `video_encoder.normalize: false`."
        )
    if table is None:
        return None if scale == 1 else Statistics.of([0] * channels, [1 / scale] * channels, channels)
    return (loaded or Statistics.of(table["mean"], table["std"], channels)).times(scale)


def raw_latent(details: Mapping[str, Any], latent: NDArray[np.float32]) -> NDArray[np.float32]:
    """A stored `[C, T, H, W]` latent as the VAE gave it. `details` are those of the manifest's video model."""
    statistics = stored_statistics(details, len(latent))
    return statistics.undo(latent) if statistics else latent
