"""Clips that do not fit in memory, cut into tiles in space and time.

A tile is run with a margin of its surroundings, which is then thrown away. Models are causal, so in time the margin
lies only before it. All sizes here are in latent cells, as (T, H, W).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from mm_assets.encoders.results import Frames, Pixels, Shape
from mm_assets.grid import Grid

MARGIN = (8, 16, 16)
_SHORTEST, _NARROWEST = 2, 8
# Time is cut only once tiles are this narrow, since it changes the result more.
_NARROW = 32

Box = tuple[slice, slice, slice]
Floats = NDArray[np.float32]


def extent(tile: Shape, whole: Shape) -> Shape:
    """The largest piece that is run at once: a tile with its margins."""
    runs = [run for run, _ in _boxes(tile, whole)]
    frames, height, width = (max(run[axis].stop - run[axis].start for run in runs) for axis in range(3))
    return frames, height, width


def smaller_tile(tile: Shape, whole: Shape, *, in_time: bool, in_space: bool) -> Shape | None:
    """The next tile to try, or None when no smaller one would save memory."""
    frames, height, width = tile
    while True:
        side = max(height, width) if in_space else 0
        if in_time and frames > _SHORTEST and side <= _NARROW:
            frames = -(-frames // 2)
        elif side <= _NARROWEST:
            return None
        elif side == height:
            height = _even_half(height)
        else:
            width = _even_half(width)
        if extent((frames, height, width), whole) != extent(tile, whole):
            return frames, height, width


def encode_in_tiles(encode: Callable[[Pixels], Floats], clip: Pixels, grid: Grid, tile: Shape) -> Floats:
    """`[T, H, W, 3]` to `[C, T, H, W]`."""
    latent = np.empty(grid.latent_shape(*clip.shape[:3]), np.float32)
    for run, kept in _boxes(tile, latent.shape[1:]):
        latent[:, *kept] = encode(clip[_pixels(run, grid, alone=True)])[:, *_within(kept, run)]
    return latent


def decode_in_tiles(decode: Callable[[Floats], Frames], latent: Floats, grid: Grid, tile: Shape) -> Frames:
    """`[C, T, H, W]` to `[T, H, W, 3]`."""
    _, frames, height, width = latent.shape
    clip = np.empty((*pixel_shape((frames, height, width), grid), 3), np.uint8)
    for run, kept in _boxes(tile, (frames, height, width)):
        pixels = _pixels(kept, grid, alone=False)
        clip[pixels] = decode(latent[:, *run])[_within(pixels, _pixels(run, grid, alone=True))]
    return clip


def pixel_shape(cells: Shape, grid: Grid) -> Shape:
    return (cells[0] - 1) * grid.temporal + 1, cells[1] * grid.spatial, cells[2] * grid.spatial


def _even_half(side: int) -> int:
    return max(_NARROWEST, -(-side // 4) * 2)


def _boxes(tile: Shape, whole: Shape) -> Iterator[tuple[Box, Box]]:
    """The cells that are run, and those of them that are kept."""
    axes = []
    for step, size, before, after in zip(tile, whole, MARGIN, (0, *MARGIN[1:]), strict=True):
        kept = [slice(start, min(start + step, size)) for start in range(0, size, step)]
        axes.append([(slice(max(0, part.start - before), min(size, part.stop + after)), part) for part in kept])
    for time, rows, columns in itertools.product(*axes):
        yield (time[0], rows[0], columns[0]), (time[1], rows[1], columns[1])


def _pixels(box: Box, grid: Grid, *, alone: bool) -> Box:
    """The pixels of these cells. In a clip that is run `alone`, the first latent frame stands for one frame."""
    time, rows, columns = box
    first = time.start * grid.temporal if alone else max(0, (time.start - 1) * grid.temporal + 1)
    down, across = (slice(side.start * grid.spatial, side.stop * grid.spatial) for side in (rows, columns))
    return slice(first, (time.stop - 1) * grid.temporal + 1), down, across


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
