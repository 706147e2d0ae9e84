"""A file as clips on an encoder's grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, pairwise, takewhile

import numpy as np

from mm_assets.errors import BadSample
from mm_assets.grid import Grid
from mm_assets.media.files import Source, damaged
from mm_assets.media.footage import SLACK, Footage, Frame, Playhead
from mm_assets.media.geometry import Geometry, check_pixels, fit
from mm_assets.media.opening import open_media
from mm_assets.media.pictures import Still
from mm_assets.recipe.model import Limits, Media

Span = tuple[float, float | None]


@dataclass
class Clip:
    frames: np.ndarray
    """uint8 `[T, H, W, 3]`, on the grid."""
    fps: float
    source_width: int
    source_height: int
    start: float
    """Seconds from the file's first frame to this clip's."""
    still: bool


def decode(
    source: Source, settings: Media, grid: Grid, limits: Limits, spans: Sequence[Span | None] = (None,)
) -> Iterator[tuple[int, Clip | BadSample]]:
    """Yield (index into `spans`, clip), with the spans in order of their start. The file is opened once.

    Each span yields at least one item. A BadSample is its span's last, and with `settings.clips` may follow good clips.
    """
    waiting = sorted(range(len(spans)), key=lambda index: (spans[index] or (0.0,))[0])
    try:
        with open_media(source, limits, settings.decoder) as media:
            geometry = fit(media.size, isinstance(media, Still), settings, grid.side_multiple, settings.upscale)
            check_pixels(geometry.output, limits, f"It is {media.size[0]}×{media.size[1]} and would be resized to")
            if isinstance(media, Still):
                picture = Clip(np.array(media.render(geometry)[None], order="C"), 1.0, *media.size, 0.0, True)
                yield from ((index, picture) for index in waiting)
                return
            playhead = Playhead(media)
            for index in waiting:
                try:
                    for clip in _clips(media, playhead, spans[index] or (0.0, None), geometry, settings, grid):
                        yield index, clip
                except BadSample as fault:
                    yield index, fault
    except BadSample as fault:
        for index in waiting:
            yield index, fault


def _clips(
    footage: Footage, playhead: Playhead, span: Span, geometry: Geometry, settings: Media, grid: Grid
) -> Iterator[Clip]:
    start, end = span[0], math.inf if span[1] is None else span[1]
    frames: Iterator[Frame] = takewhile(lambda frame: frame.time < end - SLACK, playhead.play(start))
    if settings.fps:
        frames = _at_rate(frames, settings.fps)
    full = grid.longest_clip(settings.most_frames)
    for window in count() if settings.clips is True else range(settings.clips or 1):
        times, pixels = [], []
        for frame in islice(frames, full):
            if frame.damaged:
                raise damaged(f"video, at {frame.time:.2f} s,")
            times.append(frame.time)
            pixels.append(frame.render(geometry))
        length = grid.longest_clip(len(times)) if times else 0
        if window and length < full and length < max(2, settings.min_frames):
            return
        if not times:
            raise no_frames(*span)
        if length < settings.min_frames:
            raise BadSample(
                "too_short",
                f"The clip has {len(times)} frames, of which the encoder takes {length}; "
                f"media.min_frames is {settings.min_frames}.",
            )
        stacked = np.stack(pixels[:length], out=np.empty((length, *pixels[0].shape), np.uint8))
        pixels.clear()
        rate = _rate(times[:length] if length > 1 else times, footage.rate, settings.fps)
        yield Clip(stacked, rate, *footage.size, round(times[0], 6), False)


def no_frames(start: float, end: float | None) -> BadSample:
    until = "on" if end is None else f"to {end:g} s"
    return BadSample("too_short", f"The video has no frames from {start:g} s {until}.")


def _at_rate(frames: Iterator[Frame], fps: float) -> Iterator[Frame]:
    """The frame nearest to each tick of a clock at `fps`, each frame at most once: slower footage is kept whole."""
    first = next(frames, None)
    if first is None:
        return
    yield first
    before, covered = first.time, None
    for frame, following in pairwise(chain(frames, [None])):
        assert frame is not None
        after = following.time if following else 2 * frame.time - before
        # A tick half-way between two frames goes to the earlier one, however the timestamps were rounded.
        ticks = [math.floor(((frame.time + other) / 2 - first.time + SLACK / 2) * fps) for other in (before, after)]
        if ticks[1] > (ticks[0] if covered is None else covered):
            yield frame
        before, covered = frame.time, ticks[1]


def _rate(times: Sequence[float], stated: float, asked: float | None) -> float:
    """The rate at which these frames play at their true speed: the stated or the asked one if the timestamps agree."""
    steps, seconds = len(times) - 1, times[-1] - times[0]
    if not steps:
        return min(stated, asked or stated)
    if abs(seconds - steps / stated) <= SLACK and (not asked or stated <= asked):
        return stated
    # Picking the nearest frames moves each end by up to half a frame of the source.
    if asked and asked < stated and abs(seconds - steps / asked) <= 1 / stated + SLACK:
        return asked
    return round(steps / seconds, 3) or steps / seconds
