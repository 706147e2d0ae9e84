"""What size a picture is resized to, what is cut from it, and whether the settings can be met."""

from __future__ import annotations

import math
from dataclasses import dataclass
from importlib.util import find_spec

from mm_assets.errors import BadSample, RecipeError
from mm_assets.grid import Grid
from mm_assets.recipe.model import Limits, Media

Size = tuple[int, int]


@dataclass(frozen=True)
class Geometry:
    """Resize to `resized`, then keep the centre `output`. Both are upright (width, height)."""

    resized: Size
    output: Size

    @property
    def corner(self) -> Size:
        """The left and top of the output within the resized picture."""
        return (self.resized[0] - self.output[0]) // 2, (self.resized[1] - self.output[1]) // 2


def check_settings(settings: Media, grid: Grid) -> None:
    """Refuse settings that no file could meet on this encoder's grid. Call it before any work."""
    if settings.decoder == "decord":
        require_decord()
    step = grid.side_multiple
    if settings.size and any(side % step for side in settings.size):
        nearest = [max(step, round(side / step) * step) for side in settings.size]
        raise RecipeError(
            f"media.size is {list(settings.size)}, but the video encoder takes sides that are a multiple of {step}; "
            f"use {nearest}"
        )
    if settings.buckets:
        for ratio in settings.buckets.aspect_ratios:
            if not all(_bucket(settings.buckets.pixels, ratio, step)):
                raise RecipeError(
                    f"media.buckets.pixels ({settings.buckets.pixels}) leaves the aspect ratio {ratio:.3g} a side "
                    f"below {step}, the least that the video encoder takes; raise it or drop that ratio"
                )
    for name, side in (("short_side", settings.short_side), ("image_short_side", settings.image_short_side)):
        if side is not None and side < step:
            raise RecipeError(f"media.{name} is {side}, but the video encoder takes sides of {step} or more")
    for length in () if isinstance(settings.frames, int) else settings.frames:
        if (below := grid.longest_clip(length)) != length:
            raise RecipeError(
                f"media.frames lists {length}, but the video encoder takes {grid.temporal}n + 1 frames; "
                f"use {below} or {below + grid.temporal}"
            )
    longest = grid.longest_clip(settings.most_frames)
    if longest < settings.min_frames:
        raise RecipeError(
            f"the video encoder takes {grid.temporal}n + 1 frames, so media.frames ({settings.frames}) gives clips of "
            f"{longest}, below media.min_frames ({settings.min_frames}); use frames: {longest + grid.temporal}"
        )


def require_decord() -> None:
    if find_spec("decord") is None:
        raise RecipeError("the decoder `decord` is not installed; run `pip install decord` or use `pyav`")


def check_pixels(size: Size, limits: Limits, what: str = "It is") -> None:
    if size[0] * size[1] > limits.pixels:
        raise BadSample("too_large", f"{what} {size[0]}×{size[1]}, above limits.pixels ({limits.pixels:,}).")


def output_size(width: int, height: int, still: bool, settings: Media, grid: Grid) -> Size:
    """The width and height that the encoder gets for a source of this displayed size."""
    return fit((width, height), still, settings, grid.side_multiple, settings.upscale).output


def fit(source: Size, still: bool, settings: Media, step: int, upscale: bool) -> Geometry:
    """The geometry for a source of this displayed size, with output sides that are a multiple of `step`."""
    own_side = settings.image_short_side if still else None
    if settings.size and not own_side:
        scale = 1.0 if upscale else min(1.0, source[0] / settings.size[0], source[1] / settings.size[1])
        output = _floored((round(settings.size[0] * scale), round(settings.size[1] * scale)), step)
        resized = _covering(source, output) if scale == 1 else source
    elif settings.buckets and not own_side:
        ratio = min(settings.buckets.aspect_ratios, key=lambda ratio: abs(math.log(ratio * source[1] / source[0])))
        pixels = settings.buckets.pixels
        output = _bucket(pixels, ratio, step)
        # Halving the area, rather than following each small picture's own size, keeps the shapes few.
        while not upscale and (output[0] > source[0] or output[1] > source[1]):
            pixels //= 2
            output = _bucket(pixels, ratio, step)
        resized = _covering(source, output)
    else:
        side = own_side or settings.short_side
        resized = _covering(source, (side, side)) if upscale or min(source) > side else source
        output = _floored(resized, step)
    if not all(output):
        raise BadSample(
            "too_small", f"It is {source[0]}×{source[1]}, which leaves a side below {step} without being enlarged."
        )
    return Geometry(resized, output)


def _covering(source: Size, box: Size) -> Size:
    scale = max(box[0] / source[0], box[1] / source[1])
    return max(box[0], round(source[0] * scale)), max(box[1], round(source[1] * scale))


def _floored(size: Size, step: int) -> Size:
    return size[0] // step * step, size[1] // step * step


def _bucket(pixels: int, ratio: float, step: int) -> Size:
    """The shape on the grid, of at most `pixels`, that is nearest to `ratio` and to the whole budget."""
    ideal = math.sqrt(pixels * ratio), math.sqrt(pixels / ratio)
    width, height = _floored((int(ideal[0] + 1e-6), int(ideal[1] + 1e-6)), step)
    if not width or not height:
        return 0, 0
    shapes = [(w, h) for w in (width, width + step) for h in (height, height + step) if w * h <= pixels]
    return min(shapes, key=lambda shape: math.hypot(math.log(shape[0] / ideal[0]), math.log(shape[1] / ideal[1])))
