"""Video through decord, for those who need the frames that it gives."""

from __future__ import annotations

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from mm_assets.errors import BadSample
from mm_assets.media.files import Source
from mm_assets.media.footage import SLACK, Frame, Playhead
from mm_assets.media.geometry import Geometry, require_decord
from mm_assets.media.scaling import UPRIGHT, render_pixels
from mm_assets.media.videos import Video


class DecordVideo:
    """`video` is the same file as PyAV sees it: decord reports no tags, and would follow a playlist."""

    seeks = True

    key_times: Sequence[float] = ()

    def __init__(self, source: Source, video: Video) -> None:
        require_decord()
        import decord

        turn = video.orientation
        if not video.is_plain or (turn.swap + turn.mirror + turn.flip) % 2:
            raise BadSample("unreadable", "decord cannot show HDR, transparent or mirrored video; use `decoder: pyav`.")
        if video.is_joined:
            raise BadSample("unreadable", "decord mixes up the frames of joined recordings; use `decoder: pyav`.")
        self._playhead = Playhead(video)
        self._plain_keys: set[int] = set()
        self.size, self.extension, self.rate = video.size, video.extension, video.rate
        self._errors = (decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError, IndexError)
        with self._reading():
            file = io.BytesIO(source) if isinstance(source, bytes) else str(source.absolute())
            # By default it hands out an earlier frame in place of one that does not decode.
            self._reader = decord.VideoReader(file, num_threads=1, fault_tol=1e-9)
            stamps = self._reader.get_frame_timestamp(range(len(self._reader)))[:, 0].astype(float)
            self._times: list[float] = (stamps - stamps[0]).tolist()
            self._keys: list[int] = sorted({0, *self._reader.get_key_indices()})
            height, width, channels = self._reader[0].shape
        # It takes the padding of a narrow frame's rows for further channels, and scrambles the pixels.
        if channels != 3:
            raise BadSample("unreadable", f"decord misreads frames {width} pixels wide; use `decoder: pyav`.")
        if (width, height) != turn.turn(video.stored):
            raise BadSample("unreadable", "decord does not turn this video upright; use `decoder: pyav`.")
        if not video.seeks or np.any(np.diff(stamps) <= 0):
            self._times = [number / self.rate for number in range(len(stamps))]

    def duration(self) -> float:
        return self._times[-1] + 1 / self.rate

    def listed_times(self) -> list[float]:
        return self._times

    def frames(self, start: float) -> Iterator[Frame]:
        for number in range(max(0, bisect_right(self._times, start - SLACK) - 1), len(self._times)):
            yield Frame(self._times[number], partial(self._render, number))

    def _render(self, number: int, geometry: Geometry) -> np.ndarray:
        self._refuse_cropped(self._keys[bisect_right(self._keys, number) - 1])
        with self._reading():
            pixels = self._reader[number].asnumpy()
        return render_pixels(pixels, UPRIGHT, geometry)

    def _refuse_cropped(self, key: int) -> None:
        """decord stretches each whole frame to the size of the first. A key frame stands for those that follow it."""
        if key not in self._plain_keys:
            frame = next(self._playhead.play(self._times[key]), None)
            if frame and frame.cropped:
                raise BadSample(
                    "unreadable", "decord cannot show video that states a crop or changes shape; use `decoder: pyav`."
                )
            self._plain_keys.add(key)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            if "bad_alloc" in str(error):
                raise MemoryError("decord ran out of memory") from error
            raise BadSample("unreadable", "decord cannot read this video; try `decoder: pyav`.") from error
