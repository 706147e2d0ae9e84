"""How far a decoded latent is from the frames that were encoded, and whether that is a fault."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_assets.encoders.results import Frames

FAULTS = {
    "channel_order": "The colour channels come back in another order. The encoder is given RGB.",
    "value_range": "The contrast comes back halved or doubled, as when 0..1 is taken for -1..1. "
    "The encoder is given -1..1, and the decoder must return -1..1.",
    "far": "The decoded samples are far from their sources. Check the weights, the precision and `normalize`.",
}

_BEST_PSNR = 99.0
# In levels of 255. A sound encoder loses detail, but keeps each block's mean colour within a few levels.
_NOTICEABLE = 4.0
_POOR_PSNR = 20.0

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class RoundTrip:
    psnr: float
    colour_error: float
    """Root mean square difference of the blocks' mean colours, in levels of 255."""
    fault: str | None
    """A key of `FAULTS`."""


def compare(source: Frames, decoded: Frames, block: int = 8) -> RoundTrip:
    """Both are uint8 `[T, H, W, 3]`. PSNR alone cannot judge: a sound encoder gets 11 dB on noise."""
    squared = _mean_square(source.astype(np.int16) - decoded)
    psnr = min(_BEST_PSNR, 10 * math.log10(255**2 / max(squared, 1e-9)))
    given, got = _blocks(source, block), _blocks(decoded, block)
    error = _distance(given, got)
    fault = None
    if error > _NOTICEABLE:
        doubled = (2 * source.astype(np.int16) - 255).clip(0, 255).astype(np.uint8)
        fault = _explanation(given, _blocks(doubled, block), got, error)
    # Painting each block in its mean colour is the least that an encoder can do.
    if not fault and psnr < _POOR_PSNR and squared > 2 * _detail(source, given):
        fault = "far"
    return RoundTrip(round(psnr, 2), round(error, 2), fault)


def warning(trips: Sequence[RoundTrip]) -> str | None:
    """What is wrong with the encoder, if anything. A grey sample cannot show a channel order, so one sign is enough."""
    faults = [trip.fault for trip in trips if trip.fault]
    if explained := [fault for fault in faults if fault != "far"]:
        return FAULTS[max(sorted(set(explained)), key=explained.count)]
    return FAULTS["far"] if faults and 2 * len(faults) >= len(trips) else None


def _explanation(given: Floats, doubled: Floats, got: Floats, error: float) -> str | None:
    """The known mistake that accounts for most of the error."""
    mistakes = [("channel_order", given[..., order]) for order in itertools.permutations(range(3))]
    mistakes += [("value_range", (given + 255) / 2), ("value_range", doubled)]
    left, name = min((_distance(mistaken, got), name) for name, mistaken in mistakes)
    return name if left < error / 3 else None


def _blocks(frames: Frames, block: int) -> Floats:
    """`[H / block, W / block, 3]`: the mean over each block and over time."""
    means: Floats = np.mean([np.asarray(Image.fromarray(frame).reduce(block)) for frame in frames], 0, np.float32)
    return means


def _detail(source: Frames, blocks: Floats) -> float:
    return max(0.0, _mean_square(source) - _mean_square(blocks))


def _distance(first: Floats, second: Floats) -> float:
    return math.sqrt(_mean_square(first - second))


def _mean_square(values: NDArray[np.generic]) -> float:
    rows = values.astype(np.float32).reshape(-1, values.shape[-2] * values.shape[-1])
    return float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64)) / rows.size
