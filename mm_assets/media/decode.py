"""A file as clips on an encoder's grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, count, islice, pairwise, takewhile

import numpy as np

from mm_assets.errors import BadSample
from mm_assets.grid import Grid
from mm_assets.media.files import Source
from mm_assets.media.footage import SLACK, Footage, Frame, Playhead
from mm_assets.media.geometry import Geometry, check_pixels, fit
from mm_assets.media.hints import Renderer, blaming_hint, rendering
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


@dataclass
class FirstFrame:
    clip: Clip
    """Its `frames` is only the first, `[1, H, W, 3]`."""
    length: int
    """How many frames the whole clip has."""


@dataclass
class _Cut:
    clip: Clip
    """With only as many frames as were asked for."""
    times: list[float]
    """Of all the clip's frames."""
    geometry: Geometry


def decode(
    source: Source, settings: Media, grid: Grid, limits: Limits, spans: Sequence[Span | None] = (None,)
) -> Iterator[tuple[int, Clip | BadSample]]:
    """Yield (index into `spans`, clip), with the spans in order of their start. The file is opened once.

    Each span yields at least one item. A BadSample is its span's last, and with `settings.clips` may follow good clips.
    """
    for index, cut in _cuts(source, settings, grid, limits, spans, rendered=settings.most_frames):
        yield index, cut if isinstance(cut, BadSample) else cut.clip


def decode_first_frames(
    source: Source, settings: Media, grid: Grid, limits: Limits, spans: Sequence[Span | None]
) -> Iterator[tuple[int, FirstFrame | BadSample]]:
    """The items of `decode`, with only the first frame of each clip."""
    for index, cut in _cuts(source, settings, grid, limits, spans, rendered=1):
        yield index, cut if isinstance(cut, BadSample) else FirstFrame(cut.clip, len(cut.times))


def decode_hints(
    source: Source, hint: Source, settings: Media, grid: Grid, limits: Limits, spans: Sequence[Span | None]
) -> Iterator[tuple[int, Clip | BadSample]]:
    """The items of `decode`, one for one. Each clip has the hint's frames, or is replaced by the hint's fault."""
    render: Renderer | None = None
    with ExitStack() as opened:
        for index, cut in _cuts(source, settings, grid, limits, spans, rendered=0):
            if isinstance(cut, BadSample):
                yield index, cut
                continue
            size = cut.clip.source_width, cut.clip.source_height
            try:
                with blaming_hint():
                    if render is None:
                        render = opened.enter_context(rendering(hint, size, cut.geometry, limits, settings.decoder))
                    yield index, replace(cut.clip, frames=render(cut.times))
            except BadSample as fault:
                yield index, fault


def _cuts(
    source: Source, settings: Media, grid: Grid, limits: Limits, spans: Sequence[Span | None], rendered: int
) -> Iterator[tuple[int, _Cut | BadSample]]:
    """Choose each clip's frames, and render the first `rendered` of them."""
    waiting = sorted(range(len(spans)), key=lambda index: (spans[index] or (0.0,))[0])
    try:
        with open_media(source, limits, settings.decoder) as media:
            geometry = fit(media.size, isinstance(media, Still), settings, grid.side_multiple, settings.upscale)
            check_pixels(geometry.output, limits, f"It is {media.size[0]}×{media.size[1]} and would be resized to")
            if isinstance(media, Still):
                if not rendered:
                    media.check()
                pixels = _stacked([media.render(geometry)] if rendered else [], geometry)
                picture = _Cut(Clip(pixels, 1.0, *media.size, 0.0, True), [0.0], geometry)
                yield from ((index, picture) for index in waiting)
                return
            playhead = Playhead(media)
            for index in waiting:
                try:
                    for cut in _clips(media, playhead, spans[index] or (0.0, None), geometry, settings, grid, rendered):
                        yield index, cut
                except BadSample as fault:
                    yield index, fault
    except BadSample as fault:
        for index in waiting:
            yield index, fault


def _clips(
    footage: Footage, playhead: Playhead, span: Span, geometry: Geometry, settings: Media, grid: Grid, rendered: int
) -> Iterator[_Cut]:
    start, end = span[0], math.inf if span[1] is None else span[1]
    frames: Iterator[Frame] = takewhile(lambda frame: frame.time < end - SLACK, playhead.play(start))
    if settings.fps:
        frames = at_rate(frames, settings.fps)
    full = grid.longest_clip(settings.most_frames)
    # What a short clip leaves over stays in these for the next.
    times: list[float] = []
    pixels: list[np.ndarray] = []
    for window in count() if settings.clips is True else range(settings.clips or 1):
        for frame in islice(frames, full):
            frame.check()
            if len(times) < rendered:
                pixels.append(frame.render(geometry))
            times.append(frame.time)
        length = _longest(len(times), settings, grid)
        if window and length < full and length < max(2, settings.min_frames):
            return
        if not times:
            raise no_frames(*span)
        if length < settings.min_frames:
            raise _too_short(len(times), length, settings)
        # Only at the end of the span is it known where a clip of left-over frames starts, so go back for that frame.
        pixels += [playhead.nearest(time).render(geometry) for time in times[len(pixels) : min(length, rendered)]]
        stacked, chosen = _stacked(pixels[:length], geometry), times[:length]
        rate = _rate(chosen if length > 1 else times, footage.rate, settings.fps)
        del pixels[:length], times[:length]
        yield _Cut(Clip(stacked, rate, *footage.size, round(chosen[0], 6), False), chosen, geometry)


def _longest(available: int, settings: Media, grid: Grid) -> int:
    """The longest allowed length that so many frames fill, or 0."""
    if isinstance(settings.frames, int):
        return grid.longest_clip(available) if available else 0
    return max((length for length in settings.frames if length <= available), default=0)


def _too_short(available: int, length: int, settings: Media) -> BadSample:
    if isinstance(settings.frames, int):
        why = f", of which the encoder takes {length}; media.min_frames is {settings.min_frames}"
    elif length:
        why = f", which fill {length} of media.frames; media.min_frames is {settings.min_frames}"
    else:
        why = f"; the shortest length in media.frames is {settings.frames[0]}"
    return BadSample("too_short", f"The clip has {available} frames{why}.")


def _stacked(pixels: Sequence[np.ndarray], geometry: Geometry) -> np.ndarray:
    stacked = np.empty((len(pixels), geometry.output[1], geometry.output[0], 3), np.uint8)
    return np.stack(pixels, out=stacked) if pixels else stacked


def no_frames(start: float, end: float | None) -> BadSample:
    until = "on" if end is None else f"to {end:g} s"
    return BadSample("too_short", f"The video has no frames from {start:g} s {until}.")


def at_rate(frames: Iterator[Frame], fps: float) -> Iterator[Frame]:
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
