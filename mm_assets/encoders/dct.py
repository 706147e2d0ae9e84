"""The encoder without weights: 16 low frequencies of a 3-D DCT over blocks of 4×8×8, in YCbCr. It needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mm_assets.encoders.results import Frames, Latent, Pixels, Shape, checked_latent, clip_shape
from mm_assets.errors import BadSample
from mm_assets.grid import Grid

Floats = NDArray[np.float32]

_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])

# The channels, in order. Each row is one frequency in time and in height, with (plane, frequency in width, gain) for
# each of its channels. A gain brings that coefficient's deviation on natural footage near 1.
_BANDS = (
    (0, 0, ((0, 0, 2), (1, 0, 8), (2, 0, 8), (0, 1, 12), (0, 2, 24), (0, 3, 32))),
    (0, 1, ((0, 0, 12), (0, 1, 24), (0, 2, 32))),
    (0, 2, ((0, 0, 24), (0, 1, 32))),
    (0, 3, ((0, 0, 32),)),
    (1, 0, ((0, 0, 16), (0, 1, 32))),
    (1, 1, ((0, 0, 32),)),
    (2, 0, ((0, 0, 32),)),
)
_STILL_BANDS = 4


def _cosine(frequency: int, length: int) -> NDArray[np.float64]:
    """A DCT-II basis vector with a mean square of 1."""
    wave = np.cos(np.pi * frequency * (np.arange(length) + 0.5) / length)
    return wave * (np.sqrt(2) if frequency else 1)


def _along_width(colours: NDArray[np.float64], scale: float, power: int) -> list[Floats]:
    """For each band, `[channels, 8 * 3]` over one block's row of RGB pixels."""
    return [
        np.array([np.kron(_cosine(x, 8), colours[plane]) * scale * gain**power for plane, x, gain in channels], "f4")
        for _, _, channels in _BANDS
    ]


# The transform is separable. Time and height go first, [bands, 4 * 8], since whole rows of pixels can then be
# multiplied as they lie in memory. The first frame stands for four equal ones, which leaves [4, 8].
_TALL = np.array([np.kron(_cosine(t, 4), _cosine(y, 8)) for t, y, _ in _BANDS], np.float32)
_TALL_STILL = np.array([_cosine(y, 8) for _, y, _ in _BANDS[:_STILL_BANDS]], np.float32)
_WIDE = _along_width(_YCBCR, 1 / (8 * 127.5), 1)
_WIDE_INVERSE = _along_width(np.linalg.inv(_YCBCR).T, 127.5, -1)
_STARTS = np.cumsum([0] + [len(channels) for _, _, channels in _BANDS])


class DctEncoder:
    """Causal like Cosmos CV4x8x8, and with its shapes. It always runs on the CPU, in fp32."""

    def __init__(self, batch_size: Literal["auto"] | int = "auto") -> None:
        self.grid = Grid(spatial=8, temporal=4, channels=16)
        self._batch_size = 1 if batch_size == "auto" else batch_size

    def batch_size(self, shape: Shape) -> int:
        return self._batch_size

    def encode(self, clips: Sequence[Pixels]) -> list[Latent | BadSample]:
        if not clips:
            return []
        shape = self.grid.latent_shape(*clip_shape(clips, self.grid))
        results = []
        for clip in clips:
            latent = np.zeros(shape, np.float32)
            _transform(clip[:1], _TALL_STILL, latent[:, 0])
            for step in range(1, shape[1]):
                _transform(clip[4 * step - 3 : 4 * step + 1], _TALL, latent[:, step])
            results.append(checked_latent(latent))
        return results

    def decode(self, latent: Latent) -> Frames:
        steps = latent.floats().swapaxes(0, 1)
        return np.concatenate([_invert(steps[0], _TALL_STILL), *(_invert(step, _TALL) for step in steps[1:])])


def _transform(frames: Pixels, tall: Floats, latent: Floats) -> None:
    """Fill one latent frame `[16, H / 8, W / 8]` from `[1 or 4, H, W, 3]`."""
    count, height, width, _ = frames.shape
    rows = frames.reshape(count, height // 8, 8, width * 3).swapaxes(0, 1)
    mean = tall / np.float32(count * 8)
    bands = np.empty((height // 8, len(tall), width * 3), np.float32)
    # A few rows of blocks at a time, so that the pixels are still in the cache when they are multiplied.
    step = max(1, 65536 // rows[0].size)
    for top in range(0, len(rows), step):
        pixels = rows[top : top + step].astype(np.float32, order="C")
        np.matmul(mean, pixels.reshape(-1, count * 8, width * 3), out=bands[top : top + step])
    bands[:, 0] -= 127.5
    for band in range(len(tall)):
        blocks = bands[:, band].reshape(height // 8, width // 8, 24)
        latent[_STARTS[band] : _STARTS[band + 1]] = (blocks @ _WIDE[band].T).transpose(2, 0, 1)


def _invert(latent: Floats, tall: Floats) -> Frames:
    """`[16, H / 8, W / 8]` to `[1 or 4, H, W, 3]`."""
    _, down, across = latent.shape
    cells = latent.transpose(1, 2, 0)
    bands = [cells[..., _STARTS[band] : _STARTS[band + 1]] @ _WIDE_INVERSE[band] for band in range(len(tall))]
    rows = tall.T @ np.stack(bands, axis=1).reshape(down, len(tall), across * 24) + 127.5
    frames = rows.reshape(down, -1, 8, across * 24).swapaxes(0, 1).reshape(-1, down * 8, across * 8, 3)
    return np.asarray(np.rint(frames).clip(0, 255), np.uint8)
