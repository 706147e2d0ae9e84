"""A row's second picture or video, shown with the crop and at the times of its first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from mm_assets.errors import BadSample
from mm_assets.media.files import Source
from mm_assets.media.footage import SLACK, Footage, Playhead
from mm_assets.media.geometry import Geometry, Size
from mm_assets.media.opening import Decoder, open_media
from mm_assets.media.pictures import Still
from mm_assets.recipe.model import Limits

# Hints are often made at another resolution, whose sides were rounded.
_ASPECT_TOLERANCE = 0.01

Renderer = Callable[[Sequence[float]], np.ndarray]
"""From times in seconds to uint8 `[T, H, W, 3]`."""


@contextmanager
def blaming_hint() -> Iterator[None]:
    """Make a fault's detail say that it is about the hint."""
    try:
        yield
    except BadSample as fault:
        detail = f"The hint: {fault.detail[0].lower()}{fault.detail[1:]}"
        raise BadSample(fault.reason, detail, fault.lasting) from fault


@contextmanager
def open_hint(source: Source, size: Size, limits: Limits, decoder: Decoder = "pyav") -> Iterator[Still | Footage]:
    """Open the hint for media of this displayed size."""
    with open_media(source, limits, decoder) as hint:
        width, height = hint.size
        if abs(width * size[1] / (height * size[0]) - 1) > max(_ASPECT_TOLERANCE, 0.5 / min(width, height)):
            raise BadSample(
                "unreadable",
                f"It is {width}×{height} and the picture is {size[0]}×{size[1]}; they need the same aspect ratio.",
            )
        yield hint


@contextmanager
def rendering(source: Source, size: Size, geometry: Geometry, limits: Limits, decoder: Decoder) -> Iterator[Renderer]:
    """A still is repeated. Footage gives its nearest frame, up to the end of its last one."""
    with open_hint(source, size, limits, decoder) as hint:
        if isinstance(hint, Still):
            picture = hint.render(geometry)
            yield lambda times: np.repeat(picture[None], len(times), axis=0)
        else:
            yield _nearest_frames(hint, geometry)


def _nearest_frames(hint: Footage, geometry: Geometry) -> Renderer:
    playhead, duration = Playhead(hint), cache(hint.duration)

    def render(times: Sequence[float]) -> np.ndarray:
        pixels = np.empty((len(times), geometry.output[1], geometry.output[0], 3), np.uint8)
        for number, time in enumerate(times):
            frame = playhead.nearest(time)
            if time > frame.time + SLACK and time > duration() - SLACK:
                raise BadSample(
                    "too_short", f"It ends at {duration():.2f} s, and the clip has a frame at {times[-1]:.2f} s."
                )
            pixels[number] = frame.render(geometry)
        return pixels

    return render
