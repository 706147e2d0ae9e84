"""A few frames of a video at full size, for a vision-language model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from mm_assets.errors import UsageError
from mm_assets.media.files import Source, damaged
from mm_assets.media.footage import SLACK, Footage, Playhead
from mm_assets.media.geometry import Geometry
from mm_assets.media.opening import Decoder, first_picture, open_media
from mm_assets.media.pictures import Still
from mm_assets.recipe.model import Limits

Frames = Literal["first", "middle", "last", "all"] | int


def sample_frames(source: Source, frames: Frames, decoder: Decoder = "pyav") -> np.ndarray:
    """Upright uint8 `[T, H, W, 3]`. A number of frames is evenly spaced; a shorter video repeats its last frame."""
    if frames not in ("first", "middle", "last", "all") and not (type(frames) is int and frames > 0):
        raise UsageError(f"frames should be first, middle, last, all or a number above 0, not {frames!r}")
    if decoder not in ("pyav", "decord"):
        raise UsageError(f"decoder should be pyav or decord, not {decoder!r}")
    with open_media(source, Limits(), decoder) as media:
        whole = Geometry(media.size, media.size)
        if isinstance(media, Still) or frames in ("first", 1):
            pixels = [first_picture(media, whole)]
        elif frames == "all":
            pixels = [frame.render(whole) for frame in media.frames(0)]
        else:
            pixels = _at_times(media, _chosen(media.listed_times(), frames), whole)
            # The container listed frames that do not decode, so count those that do.
            pixels = pixels or _at_times(media, _chosen([frame.time for frame in media.frames(0)], frames), whole)
    if not pixels:
        raise damaged("video")
    if isinstance(frames, int):
        pixels += pixels[-1:] * (frames - len(pixels))
    return np.stack(pixels, out=np.empty((len(pixels), *pixels[0].shape), np.uint8))


def _chosen(times: Sequence[float], frames: Frames) -> list[float]:
    if not times:
        return []
    if isinstance(frames, int):
        return [times[number] for number in np.linspace(0, len(times) - 1, min(frames, len(times)), dtype=int)]
    return [times[len(times) // 2 if frames == "middle" else -1]]


def _at_times(footage: Footage, times: Sequence[float], geometry: Geometry) -> list[np.ndarray]:
    """Empty unless there is a frame at each of the times."""
    playhead, pixels = Playhead(footage), []
    for time in times:
        frame = next(playhead.play(time), None)
        if frame is None or frame.time > time + SLACK:
            return []
        pixels.append(frame.render(geometry))
    return pixels
