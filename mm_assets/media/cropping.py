"""The part of a video's frames that is shown."""

from __future__ import annotations

import re
import threading
from fractions import Fraction
from typing import NamedTuple, cast

import av
from av.container import InputContainer
from av.filter import Graph
from av.video.frame import VideoFrame

from mm_assets.media.geometry import Size

# The sizes of an adaptive stream are rounded, so their aspect ratios differ a little.
_ASPECT_TOLERANCE = 0.01
_CROPPING = re.compile(r"^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.MULTILINE | re.IGNORECASE)
_LOG_LEVEL = threading.Lock()


class Margins(NamedTuple):
    """Stored pixels that are not shown."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0

    def inside(self, size: Size) -> Size:
        return size[0] - self.left - self.right, size[1] - self.top - self.bottom


def stated_margins(container: InputContainer, stream: int) -> Margins:
    """From QuickTime's `clap` box or Matroska's `PixelCrop`. The decoder applies only the crop that a codec states."""
    # PyAV has no attribute for these. They are in FFmpeg's description of the file, which goes through its log.
    with _LOG_LEVEL:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            description = container.dumps_format()  # type: ignore[attr-defined]
        finally:
            av.logging.set_level(level)
    sections = re.split(r"^ +Stream #0:", description, flags=re.MULTILINE)
    found = _CROPPING.search(next((text for text in sections if re.match(rf"{stream}\b", text)), ""))
    return Margins(*map(int, found.groups())) if found else Margins()


def margins_to_fill(size: Size, pixel_aspect: Fraction, aspect: Fraction) -> Margins:
    """What a centre crop takes from a frame so that it is displayed at the aspect ratio `aspect`."""
    excess = size[0] * pixel_aspect / size[1] / aspect
    if abs(excess - 1) <= _ASPECT_TOLERANCE:
        return Margins()
    across, down = (int(size[0] * (1 - 1 / excess) / 2), 0) if excess > 1 else (0, int(size[1] * (1 - excess) / 2))
    return Margins(across, across, down, down)


def without_margins(frame: VideoFrame, margins: Margins) -> VideoFrame:
    """No pixels are copied, and the colour tags stay."""
    if not any(margins):
        return frame
    width, height = margins.inside((frame.width, frame.height))
    graph = Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)),
        graph.add("crop", f"{width}:{height}:{margins.left}:{margins.top}:exact=1"),
        graph.add("buffersink"),
    ).configure()
    graph.push(frame)
    return cast(VideoFrame, graph.pull())
