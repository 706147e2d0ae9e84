"""What a file is, without turning it into samples."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice

from mm_assets.media.files import Source, damaged
from mm_assets.media.footage import Footage
from mm_assets.media.geometry import Geometry
from mm_assets.media.opening import first_picture, open_media
from mm_assets.media.pictures import Still
from mm_assets.recipe.model import Limits

_CHECKED_FRAMES = 250


@dataclass(frozen=True)
class Probe:
    """The size is as displayed, `duration` is None for a still picture, and `extension` goes by content."""

    width: int
    height: int
    duration: float | None
    extension: str


def probe(source: Source, limits: Limits) -> Probe:
    """Read the headers. A video's first frame is decoded for its rotation, and an animation for its length."""
    with open_media(source, limits) as media:
        return _described(media)


def check_decodes(source: Source, limits: Limits) -> Probe:
    """Also decode: a picture whole, a video's first 250 frames and its last second."""
    with open_media(source, limits) as media:
        described = _described(media)
        if isinstance(media, Still):
            media.check()
            return described
        opening = [frame.damaged for frame in islice(media.frames(0), _CHECKED_FRAMES)]
        ending = media.frames(max(0.0, (described.duration or 0) - 1)) if len(opening) == _CHECKED_FRAMES else ()
        if any(opening) or any(frame.damaged for frame in ending):
            raise damaged("video")
        first_picture(media, Geometry((64, 64), (64, 64)))
        return described


def _described(media: Still | Footage) -> Probe:
    return Probe(*media.size, None if isinstance(media, Still) else media.duration(), media.extension)
