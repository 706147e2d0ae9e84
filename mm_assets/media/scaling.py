"""Bicubic resizing with libswscale, turning upright, and cropping."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from mm_assets.media.geometry import Geometry, Size

# Without the last three, swscale halves the chroma's resolution and darkens by a level or so.
_FLAGS = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
_FULL_CHROMA = {f"yuv{full}{layout}p": f"yuv{full}444p" for full in ("", "j") for layout in (411, 420, 422, 440, 444)}


@dataclass(frozen=True)
class Orientation:
    """From stored to displayed: swap rows and columns, then mirror left to right, then flip top to bottom."""

    swap: bool = False
    mirror: bool = False
    flip: bool = False

    @staticmethod
    def from_exif(value: object) -> Orientation:
        return Orientation(value in (5, 6, 7, 8), value in (2, 3, 6, 7), value in (3, 4, 7, 8))

    def turn(self, size: Size) -> Size:
        """The displayed size of a stored one, or the reverse."""
        return (size[1], size[0]) if self.swap else size

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """A view of `[H, W, 3]`."""
        if self.swap:
            pixels = pixels.transpose(1, 0, 2)
        return pixels[:: -1 if self.flip else 1, :: -1 if self.mirror else 1]


UPRIGHT = Orientation()


class _Reformatters(threading.local):
    """One for each step, since a reformatter builds its filters again whenever its task changes."""

    def __init__(self) -> None:
        self.resizing = VideoReformatter()
        self.to_planes = VideoReformatter()
        self.converting = VideoReformatter()


_reformatters = _Reformatters()


def resized(frame: VideoFrame, size: Size, pixel_format: str) -> VideoFrame:
    return _reformatters.resizing.reformat(frame, *size, pixel_format, interpolation=_FLAGS, threads=1)


def converted(frame: VideoFrame, pixel_format: str) -> np.ndarray:
    frame = _reformatters.converting.reformat(frame, format=pixel_format, interpolation=_FLAGS, threads=1)
    return frame.to_ndarray()


def suits_swscale(stored: Size, orientation: Orientation, geometry: Geometry) -> bool:
    """swscale cannot crop first, and its filters do not fit tiny pictures or extreme factors."""
    target = orientation.turn(geometry.resized)
    return (
        target[0] * target[1] <= 4 * geometry.output[0] * geometry.output[1]
        and min(*stored, *target) >= 16
        and max(*stored, *target) <= 16384
        and all(1 / 32 <= old / new <= 32 for old, new in zip(stored, target, strict=True))
    )


def render_frame(frame: VideoFrame, orientation: Orientation, geometry: Geometry) -> np.ndarray:
    """An opaque frame as upright uint8 `[H, W, 3]` of the output size. The result may be a view."""
    if not suits_swscale((frame.width, frame.height), orientation, geometry):
        return render_pixels(converted(frame, "rgb24"), orientation, geometry)
    size = orientation.turn(geometry.resized)
    if size != (frame.width, frame.height):
        # Resizing the planes and then converting takes half the time of one step, which has no SIMD for RGB output.
        frame = resized(frame, size, _FULL_CHROMA.get(frame.format.name, "rgb24"))
    if frame.format.name in _FULL_CHROMA.values():
        # Only planar RGB has SIMD at this accuracy. The pixels are the same.
        frame = _reformatters.to_planes.reformat(frame, format="gbrp", interpolation=_FLAGS, threads=1)
    return cropped(orientation.upright(converted(frame, "rgb24")), geometry)


def render_pixels(pixels: np.ndarray, orientation: Orientation, geometry: Geometry) -> np.ndarray:
    """The same for uint8 `[H, W, 3]`."""
    stored = pixels.shape[1], pixels.shape[0]
    if orientation.turn(stored) == geometry.resized:
        return cropped(orientation.upright(pixels), geometry)
    if suits_swscale(stored, orientation, geometry):
        return render_frame(VideoFrame.from_ndarray(pixels, "rgb24"), orientation, geometry)
    image = Image.fromarray(orientation.upright(pixels))
    (left, top), (width, height) = geometry.corner, geometry.output
    across, down = geometry.resized
    box = (
        left * image.width / across,
        top * image.height / down,
        (left + width) * image.width / across,
        (top + height) * image.height / down,
    )
    return np.asarray(image.resize(geometry.output, Image.Resampling.BICUBIC, box))


def cropped(pixels: np.ndarray, geometry: Geometry) -> np.ndarray:
    (left, top), (width, height) = geometry.corner, geometry.output
    return pixels[top : top + height, left : left + width]
