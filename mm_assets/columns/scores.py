"""Numbers to filter on, from a clip's frames."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_assets.items import Item

_SIDE = 256
"""Motion and sharpness are measured at this short side, so that they compare between sources of any size."""
_LONGEST = 4 * _SIDE
_LUMA = np.array([0.299, 0.587, 0.114])
_BLACK = 24
"""The highest level of a bar: ffmpeg's `cropdetect` has the same."""


def brightness(items: list[Item]) -> list[float]:
    """The mean luma, from 0 to 255."""
    return [_mean([frame.mean(axis=(0, 1)) @ _LUMA for frame in item.frames]) for item in items]


def sharpness(items: list[Item]) -> list[float]:
    """The variance of the luma's Laplacian."""

    def of(luma: NDArray[np.float32]) -> float:
        around = luma[:-2, 1:-1] + luma[2:, 1:-1] + luma[1:-1, :-2] + luma[1:-1, 2:]
        return float(np.var(around - 4 * luma[1:-1, 1:-1], dtype=np.float64))

    return [_mean([of(luma.astype(np.float32)) for luma in _lumas(item)]) for item in items]


def motion(items: list[Item]) -> list[float]:
    """The mean length, in pixels, of the optical flow from each frame to the next."""
    import cv2

    def of(before: Any, after: Any) -> float:
        flow = cv2.calcOpticalFlowFarneback(before, after, np.empty((*before.shape, 2), np.float32), *_FARNEBACK)
        return float(np.hypot(flow[..., 0], flow[..., 1]).mean(dtype=np.float64))

    return [_mean([of(*pair) for pair in pairwise(_lumas(item))]) for item in items]


# The pyramid's scale and levels, the window, the iterations, the polynomial's size and sigma, and no flags.
_FARNEBACK = (0.5, 3, 15, 3, 5, 1.2, 0)


def borders(items: list[Item]) -> list[float]:
    """The share of the frame that is bars at its edges, which are black in all the frames."""

    def of(frames: NDArray[np.uint8]) -> float:
        levels = frames.max(axis=(0, 3))
        # A few bright pixels, such as the ringing at a bar's edge, do not end a bar.
        lines = (np.flatnonzero(np.quantile(levels, 0.98, axis=axis) > _BLACK) for axis in (0, 1))
        width, height = (lit[-1] - lit[0] + 1 if len(lit) else 0 for lit in lines)
        return float(1 - width * height / levels.size)

    return [_mean([of(item.frames)] if len(item.frames) else []) for item in items]


def _lumas(item: Item) -> list[NDArray[np.uint8]]:
    height, width = item.frames.shape[1:3]
    size = [min(round(side * _SIDE / max(min(width, height), 1)), _LONGEST) for side in (width, height)]
    pictures = (Image.fromarray(frame).convert("L") for frame in item.frames)
    return [np.asarray(picture.resize((size[0], size[1]), Image.Resampling.BICUBIC)) for picture in pictures]


def _mean(values: list[Any]) -> float:
    return round(float(np.mean(values)), 4) if values else 0.0
