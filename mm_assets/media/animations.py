"""Animated GIF, PNG, WebP and AVIF, which Pillow composes as a browser does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, count
from typing import BinaryIO

import numpy as np
from PIL import Image

from mm_assets.media.colour import to_srgb
from mm_assets.media.files import decoding, file_size, read_at
from mm_assets.media.footage import Frame
from mm_assets.media.geometry import Geometry, check_pixels
from mm_assets.media.pictures import exif_orientation, open_image
from mm_assets.media.scaling import render_pixels
from mm_assets.picture_formats import EXTENSIONS
from mm_assets.recipe.model import Limits

_ENDINGS = {"GIF": b"\0;", "PNG": b"IEND\xaeB`\x82"}


def is_animation(image: Image.Image, kind: str) -> bool:
    """The further pictures of an MPO or a TIFF are other views or pages, not later moments."""
    with decoding(f"{kind} picture"):
        return kind in ("GIF", "PNG", "WEBP", "AVIF") and bool(getattr(image, "is_animated", False))


class Animation:
    seeks = False

    key_times: Sequence[float] = ()

    def __init__(self, file: BinaryIO, kind: str, image: Image.Image, limits: Limits) -> None:
        self._file, self._kind, self._limits = file, kind, limits
        self._orientation = exif_orientation(image)
        self.size = self._orientation.turn(image.size)
        self.extension = EXTENSIONS[kind]
        self.rate = 1 / _delay(image)
        ending = _ENDINGS.get(kind, b"")
        if read_at(file, file_size(file) - len(ending)) != ending:
            self.duration()  # It may be cut short beyond the frames that a clip takes: decode all of it to see.

    @cached_property
    def _times(self) -> list[float]:
        return list(accumulate((_delay(image) for image in self._images()), initial=0.0))

    def duration(self) -> float:
        return round(self._times[-1], 6)

    def listed_times(self) -> list[float]:
        return self._times[:-1]

    def frames(self, start: float) -> Iterator[Frame]:
        time = 0.0
        for image in self._images():
            yield Frame(time, partial(self._render, image.copy()))
            time += _delay(image)

    def _images(self) -> Iterator[Image.Image]:
        image = open_image(self._file, self._kind, self._limits)
        # An animated PNG may begin with a picture that is only for viewers that cannot animate.
        for number in count(1 if image.info.get("default_image") else 0):
            with decoding(f"{self._kind} animation"):
                try:
                    image.seek(number)
                except EOFError:
                    if number < getattr(image, "n_frames", 0):
                        raise
                    return
                check_pixels(image.size, self._limits)
                image.load()
            yield image

    def _render(self, image: Image.Image, geometry: Geometry) -> np.ndarray:
        return render_pixels(np.asarray(to_srgb(image)), self._orientation, geometry)


def _delay(image: Image.Image) -> float:
    """Browsers show a frame that states 10 ms or less for 100 ms."""
    milliseconds = float(image.info.get("duration") or 0)
    return milliseconds / 1000 if milliseconds > 10 else 0.1
