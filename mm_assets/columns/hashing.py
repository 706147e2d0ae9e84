"""The perceptual hash behind `duplicates: near`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_assets.items import Item

_SIDE, _FREQUENCIES = 64, 16
_NOISE = 0.2
"""In levels of 255. A smooth picture has little but noise at the higher frequencies."""
_COSINES = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE)
_COARSEST_FIRST = np.argsort(np.add.outer(*[np.arange(_FREQUENCIES)] * 2), axis=None, kind="stable")


def perceptual_hash(items: list[Item]) -> list[NDArray[np.uint8]]:
    """uint8 `[145]`: 256 bits each of the middle, first and last frame; the middle as 4×4 RGB; and 1 for a video."""

    def of(frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if not len(frames):
            return np.zeros(145, np.uint8)
        chosen = len(frames) // 2, 0, len(frames) - 1
        bits = {number: _bits(frames[number]) for number in set(chosen)}
        colours = np.asarray(Image.fromarray(frames[chosen[0]]).resize((4, 4), Image.Resampling.BILINEAR)).ravel()
        return np.concatenate([*map(bits.__getitem__, chosen), colours, [len(frames) > 1]]).astype(np.uint8)

    return [of(item.frames) for item in items]


def _bits(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Which of the luma's lowest frequencies are above their median, and above a codec's noise."""
    luma = np.asarray(Image.fromarray(frame).convert("F").resize((_SIDE, _SIDE), Image.Resampling.LANCZOS))
    levels = (_COSINES @ luma @ _COSINES.T).ravel()[_COARSEST_FIRST] * 4 / _SIDE**2
    return np.packbits(levels > max(np.median(levels), _NOISE))
