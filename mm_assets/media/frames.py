"""A few evenly spaced frames of a video, for a vision-language model or a column."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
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


@dataclass(frozen=True)
class FrameRequest:
    """At most `count` frames of a span, from its first to its last; a single one is the middle one.

    They keep their aspect ratio, and are shrunk to `short_side` but never enlarged.
    """

    count: int
    short_side: int

    @property
    def folder(self) -> str:
        """In `work/`. No stage can have this name."""
        return f"frames-{self.count}x{self.short_side}"

    def geometry(self, source: Size) -> Geometry:
        scale = min(self.short_side / min(source), 1)
        size = round(source[0] * scale), round(source[1] * scale)
        return Geometry(size, size)


def spaced_frames(
    source: Source, spans: Sequence[Span | None], requests: Sequence[FrameRequest], limits: Limits
) -> Iterator[list[SpacedFrames] | BadSample]:
    """For each span in turn, the frames of each request, from one pass over the file.

    A picture is cheap to decode again, and answers only the first request. So does a span with damage in the others.
    """
    with open_media(source, limits) as media:
        if isinstance(media, Still):
            pixels = np.array(media.render(requests[0].geometry(media.size))[None], order="C")
            yield from [[SpacedFrames(pixels, media.size)]] * len(spans)
            return
        times, playhead = media.listed_times(), Playhead(media)
        for span in spans:
            try:
                found: list[SpacedFrames] = []
                with suppress(*([BadSample] if requests[1:] else [])):
                    found = _within(media, playhead, times, span, requests)
                if not found and requests[1:]:
                    found = _within(media, playhead := Playhead(media), times, span, requests[:1])
                if not found:
                    # The container listed frames that do not decode, so count those that do.
                    times = [frame.time for frame in media.frames(0)]
                    found = _within(media, playhead := Playhead(media), times, span, requests[:1])
                if not found:
                    raise damaged("video")
                yield found
            except BadSample as fault:
                yield fault


def _stacked(pixels: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(pixels, out=np.empty((len(pixels), *pixels[0].shape), np.uint8))


def _within(
    footage: Footage, playhead: Playhead, times: Sequence[float], span: Span | None, requests: Sequence[FrameRequest]
) -> list[SpacedFrames]:
    """Empty unless there is a frame at each of the chosen times."""
    start, end = span or (0.0, None)
    inside = times[bisect_left(times, start - SLACK) : bisect_left(times, (math.inf if end is None else end) - SLACK)]
    if times and not inside:
        raise no_frames(start, end)
    chosen = [_chosen(inside, request.count if request.count > 1 else "middle") for request in requests]
    pixels: list[list[np.ndarray]] = [[] for _ in requests]
    for time in sorted(set().union(*chosen)):
        frame = next(playhead.play(time), None)
        if frame is None or frame.time > time + SLACK:
            return []
        frame.check()
        for request, its_times, its_pixels in zip(requests, chosen, pixels, strict=True):
            if count := its_times.count(time):
                its_pixels += [frame.render(request.geometry(footage.size))] * count
    return [SpacedFrames(_stacked(each), footage.size) for each in pixels if each]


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
