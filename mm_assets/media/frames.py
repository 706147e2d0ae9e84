"""A few evenly spaced frames of a video, for a vision-language model or a column."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mm_assets.errors import BadSample, UsageError
from mm_assets.media.decode import Span, no_frames
from mm_assets.media.files import Source, damaged
from mm_assets.media.footage import SLACK, Footage, Playhead
from mm_assets.media.geometry import Geometry, Size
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
    return _stacked(pixels)


def frame_numbers(source: Source, frames: Frames, decoder: Decoder = "pyav") -> tuple[list[int], int, float]:
    """Which of the container's frames `sample_frames` takes, how many it lists, and their mean rate."""
    with open_media(source, Limits(), decoder) as media:
        times = [] if isinstance(media, Still) else media.listed_times() or [frame.time for frame in media.frames(0)]
    if len(times) < 2 or times[-1] <= times[0]:
        return [0], 1, 1.0
    every = range(len(times))
    chosen = every if frames == "all" else _chosen(every, 1 if frames == "first" else frames)
    return [int(number) for number in chosen], len(times), (len(times) - 1) / (times[-1] - times[0])


@dataclass(frozen=True)
class SpacedFrames:
    pixels: np.ndarray
    """Upright uint8 `[T, H, W, 3]`."""
    source: Size


def spaced_frames(
    source: Source, spans: Sequence[Span | None], count: int, short_side: int, limits: Limits
) -> Iterator[SpacedFrames | BadSample]:
    """For each span in turn, at most `count` frames from its first to its last; a single one is the middle one.

    They keep their aspect ratio, and are shrunk to `short_side` but never enlarged. The file is opened once.
    """
    with open_media(source, limits) as media:
        scale = min(short_side / min(media.size), 1)
        size = round(media.size[0] * scale), round(media.size[1] * scale)
        geometry = Geometry(size, size)
        if isinstance(media, Still):
            yield from [SpacedFrames(np.array(media.render(geometry)[None], order="C"), media.size)] * len(spans)
            return
        times = media.listed_times()
        for span in spans:
            try:
                if not (pixels := _within(media, times, span, count, geometry)):
                    # The container listed frames that do not decode, so count those that do.
                    times = [frame.time for frame in media.frames(0)]
                    pixels = _within(media, times, span, count, geometry)
                if not pixels:
                    raise damaged("video")
                yield SpacedFrames(_stacked(pixels), media.size)
            except BadSample as fault:
                yield fault


def _stacked(pixels: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(pixels, out=np.empty((len(pixels), *pixels[0].shape), np.uint8))


def _within(
    footage: Footage, times: Sequence[float], span: Span | None, count: int, geometry: Geometry
) -> list[np.ndarray]:
    start, end = span or (0.0, None)
    inside = [time for time in times if start - SLACK <= time < (math.inf if end is None else end) - SLACK]
    if times and not inside:
        raise no_frames(start, end)
    return _at_times(footage, _chosen(inside, count if count > 1 else "middle"), geometry, whole=True)


def _chosen(times: Sequence[float], frames: Frames) -> list[float]:
    if not times:
        return []
    if isinstance(frames, int):
        return [times[number] for number in np.linspace(0, len(times) - 1, min(frames, len(times)), dtype=int)]
    return [times[len(times) // 2 if frames == "middle" else -1]]


def _at_times(footage: Footage, times: Sequence[float], geometry: Geometry, whole: bool = False) -> list[np.ndarray]:
    """Empty unless there is a frame at each of the times. With `whole`, a damaged frame is a fault."""
    playhead, pixels = Playhead(footage), []
    for time in times:
        frame = next(playhead.play(time), None)
        if frame is None or frame.time > time + SLACK:
            return []
        if whole:
            frame.check()
        pixels.append(frame.render(geometry))
    return pixels
