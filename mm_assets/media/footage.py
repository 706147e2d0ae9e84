"""What videos and animations have in common: frames in time order."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mm_assets.media.files import damaged
from mm_assets.media.geometry import Geometry, Size

SLACK = 0.0015
"""Seconds by which two times may differ and be the same: tables and Matroska both round to milliseconds."""


@dataclass(frozen=True)
class Frame:
    time: float
    """Seconds after the first frame."""
    render: Callable[[Geometry], np.ndarray]
    """Gives upright uint8 `[H, W, 3]`. Frames that are passed over are never converted."""
    damaged: bool = False
    cropped: bool = False
    """Whether `render` shows only a part of the stored frame, whatever the geometry."""

    def check(self) -> None:
        if self.damaged:
            raise damaged(f"video, at {self.time:.2f} s,")


class Footage(Protocol):
    size: Size
    """As displayed."""
    extension: str
    rate: float
    """The frame rate that the file states."""
    key_times: Sequence[float]
    """Of the key frames, where `listed_times` has come across them."""

    @property
    def seeks(self) -> bool:
        """Whether `frames` can skip to a time without decoding all that is before it."""

    def duration(self) -> float: ...

    def listed_times(self) -> list[float]:
        """Each frame's time, without decoding where the format allows. A listed frame may fail to decode."""

    def frames(self, start: float) -> Iterator[Frame]:
        """From `start` or earlier, to the end. A new call ends the iterator of the one before."""


class Playhead:
    """Reads stretches of footage, going on from the last one where that is cheaper than seeking."""

    _NEAR = 2.0

    def __init__(self, footage: Footage) -> None:
        self._footage = footage
        self._frames: Iterator[Frame] | None = None
        self._recent: list[Frame] = []

    def play(self, start: float) -> Iterator[Frame]:
        """The frames from the first at or after `start`."""
        behind = bool(self._recent) and self._recent[0].time <= start + SLACK
        far = behind and self._is_far(self._recent[-1].time, start) and self._footage.seeks
        if self._frames is None or not behind or far:
            self._recent = []
            self._frames = self._footage.frames(start)
        yield from [frame for frame in self._recent if frame.time >= start - SLACK]
        while True:
            try:
                frame = next(self._frames, None)
            except Exception:
                self._frames = None
                raise
            if frame is None:
                return
            # A reader looks a frame or two past its end, and the next stretch often starts there.
            self._recent = [*self._recent[-2:], frame]
            if frame.time >= start - SLACK:
                yield frame

    def _is_far(self, now: float, start: float) -> bool:
        """With no key frame between the two, a seek would go back and decode the same frames again."""
        keys = self._footage.key_times
        return start - now > self._NEAR and (not keys or bisect_right(keys, now) < bisect_right(keys, start + SLACK))

    def nearest(self, time: float) -> Frame:
        """Of two frames that are equally near, the earlier. Raises BadSample if the footage is damaged there."""
        after = next(self.play(time), None)
        if not self._recent:
            raise damaged("video")
        # Damage shows on the frame after those that were lost.
        (after or self._recent[-1]).check()
        frame = min(self._recent, key=lambda frame: abs(frame.time - time + SLACK / 2))
        frame.check()
        return frame
