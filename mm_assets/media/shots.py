"""A video's shots, and the clips that lie within them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from mm_assets.errors import BadSample
from mm_assets.grid import Grid
from mm_assets.media.decode import Span, at_rate, no_frames
from mm_assets.media.files import Source, damaged
from mm_assets.media.footage import SLACK, Frame
from mm_assets.media.geometry import Geometry, Size
from mm_assets.media.opening import open_media
from mm_assets.media.pictures import Still
from mm_assets.recipe.model import Limits, Media, Scenes

CHANGE = np.dtype([("time", "<f8"), ("change", "<f4"), ("damaged", "?")])
"""A frame's time, and by how many of 255 levels its pixels differ from those of the frame before, in the mean."""

_SMALL = Geometry((64, 36), (64, 36))
_FRAMES_AT_A_TIME = 100
_LEAST_CHANGE, _REPEAT = 6.0, 1.0
_LONGEST_HOLD_SECONDS = 0.25


@dataclass(frozen=True)
class Changes:
    """Of a stretch of a file. A picture has one, with no frames."""

    source: Size
    frames: NDArray[np.void]


@dataclass(frozen=True)
class Window:
    start: float
    end: float
    fault: BadSample | None = None
    """Why a shot gives no clip."""


def changes_in(source: Source, limits: Limits) -> Iterator[Changes]:
    """A stretch at a time, since `limits.decode_seconds` is the time for each."""
    with open_media(source, limits) as media:
        if isinstance(media, Still):
            yield Changes(media.size, np.empty(0, CHANGE))
            return
        frames, before = media.frames(0), None
        while stretch := [(f.time, f.damaged, f.render(_SMALL)) for f in islice(frames, _FRAMES_AT_A_TIME)]:
            times, faults, pixels = zip(*stretch, strict=True)
            steps = np.diff(np.array([pixels[0] if before is None else before, *pixels], np.int16), axis=0)
            found = zip(times, np.abs(steps).mean((1, 2, 3)), faults, strict=True)
            yield Changes(media.size, np.array(list(found), CHANGE))
            before = pixels[-1]
        if before is None:
            raise damaged("video")


def cuts(frames: NDArray[np.void], threshold: float) -> list[int]:
    """The frames that begin a shot. As in PySceneDetect's adaptive rule, fast motion is no cut, since it lasts.

    A stretch of damaged frames counts as a shot.
    """
    times, changes = frames["time"], frames["change"]
    around = np.convolve(np.pad(changes, 2), [0.25, 0.25, 0, 0.25, 0.25], "valid")

    def is_step(at: int) -> bool:
        """Animation, and film at a higher rate than its own, hold each picture for a few frames and then move on."""
        first, last = np.searchsorted(times, times[at] + np.array([-1, 1]) * _LONGEST_HOLD_SECONDS)
        # The start or the end of the file says nothing of the motion there.
        sides = [changes[first:at]] * bool(first) + [changes[at + 1 : last]] * bool(last < len(times))
        is_held = changes[at - 1] < _REPEAT or changes[at + 1 : at + 2].sum() < _REPEAT
        return bool(is_held and sides and all(changes[at] < threshold * side.max(initial=0) for side in sides))

    sudden = np.flatnonzero((changes >= _LEAST_CHANGE) & (changes >= threshold * around) & ~frames["damaged"]).tolist()
    return sorted(
        {*(at for at in sudden if not is_step(at)), *(np.flatnonzero(np.diff(frames["damaged"])) + 1).tolist()}
    )


def windows(
    frames: NDArray[np.void], span: Span | None, media: Media, scenes: Scenes, grid: Grid | None
) -> list[Window]:
    """The clips within `span`, in order. Each window holds just the frames that an encoder on `grid` will get."""
    times: NDArray[np.float64] = frames["time"]
    # Each frame lasts until the next, and the last as long as the one before it.
    edges = np.append(times, 2 * times[-1] - times[-2] if len(times) > 1 else times[-1] + 1).round(6)
    start, end = span or (0.0, None)
    first, last = np.searchsorted(times, [start - SLACK, np.inf if end is None else end - SLACK]).tolist()
    if first >= last:
        raise no_frames(start, end)
    step = grid.temporal if grid else 1
    lengths = range(1, media.frames + 1, step) if isinstance(media.frames, int) else media.frames
    found: list[Window] = []
    for begins, ends in pairwise((first, *(cut for cut in cuts(frames, scenes.threshold) if first < cut < last), last)):
        trimmed = edges[begins] + scenes.trim - SLACK, edges[ends] - scenes.trim + SLACK
        low, high = int(np.searchsorted(edges, trimmed[0])), int(np.searchsorted(edges, trimmed[1], "right")) - 1
        seconds = edges[high] - edges[low] if low < high else 0.0
        if frames["damaged"][begins]:
            fault = damaged(f"video, from {edges[begins]:.2f} s,")
        elif not seconds or seconds < scenes.min_seconds - SLACK:
            after = " after media.scenes.trim" if scenes.trim else ""
            detail = f"The shot lasts {seconds:.3g} s{after}, and media.scenes.min_seconds is {scenes.min_seconds:g}."
            fault = BadSample("filtered", detail)
        elif own := list(_windows_of(edges[low : high + 1], media, lengths)):
            found += own
            continue
        else:
            fault = BadSample("too_short", f"The shot's {seconds:.3g} s do not fill media.frames or media.min_frames.")
        found.append(Window(float(edges[begins]), float(edges[ends]), fault))
    return found


def _windows_of(edges: NDArray[np.float64], media: Media, lengths: Sequence[int]) -> Iterator[Window]:
    """`edges` are the times of a shot's frames, and then that of its end."""

    def chosen_of(times: NDArray[np.float64]) -> list[float]:
        frames: Iterator[Frame] = (Frame(float(time), _unrendered) for time in times)
        return [frame.time for frame in islice(at_rate(frames, media.fps) if media.fps else frames, lengths[-1] + 1)]

    first = 0
    for number in range(len(edges) if media.clips is True else media.clips or 1):
        chosen = chosen_of(edges[first:-1])
        length = max((length for length in lengths if length <= len(chosen)), default=0)
        if length < media.min_frames or (number and isinstance(media.frames, int) and 2 * length < lengths[-1]):
            return
        end = int(np.searchsorted(edges, chosen[length - 1])) + 1
        # At a variable rate, whether the decoder takes a frame depends on when the next one comes.
        end += len(chosen_of(edges[first:end])) < length
        yield Window(chosen[0], float(edges[end]))
        if length == len(chosen):
            return
        first = int(np.searchsorted(edges, chosen[length]))


def _unrendered(geometry: Geometry) -> np.ndarray:
    raise AssertionError("Only a frame's time is looked at.")
