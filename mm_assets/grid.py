"""The shapes that a video encoder takes and gives."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """An encoder turns `[3, temporal * n + 1, H, W]` into `[channels, n + 1, H / spatial, W / spatial]`."""

    spatial: int = 8
    temporal: int = 4
    channels: int = 16
    patch: int = 2
    """The side of the square patches that the model's transformer cuts a latent frame into."""

    @property
    def side_multiple(self) -> int:
        """What width and height are a multiple of, so that a latent frame holds whole patches."""
        return self.patch * self.spatial

    def longest_clip(self, frames: int) -> int:
        """The longest length that the encoder takes, of at most `frames`."""
        return (frames - 1) // self.temporal * self.temporal + 1

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return self.channels, (frames - 1) // self.temporal + 1, height // self.spatial, width // self.spatial
