"""Choosing a reader by a file's content."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal

import numpy as np
from PIL import Image

from mm_assets.errors import BadSample
from mm_assets.media.animations import Animation, is_animation
from mm_assets.media.decord_videos import DecordVideo
from mm_assets.media.files import Source, damaged, open_file, read_at
from mm_assets.media.footage import Footage
from mm_assets.media.geometry import Geometry
from mm_assets.media.pictures import Still, open_image
from mm_assets.media.videos import Video
from mm_assets.picture_formats import picture_format
from mm_assets.recipe.model import Limits

Decoder = Literal["pyav", "decord"]

_POINTERS = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer; run `git annex get`",
}


@contextmanager
def open_media(source: Source, limits: Limits, decoder: Decoder = "pyav") -> Iterator[Still | Footage]:
    with open_file(source) as file:
        head = read_at(file, 0, 64)
        if not head:
            raise BadSample("unreadable", "The file is empty.")
        for start, pointer in _POINTERS.items():
            if head.startswith(start):
                raise BadSample("unreadable", f"The file is {pointer} to fetch its content.")
        if kind := picture_format(head):
            image = open_image(file, kind, limits)
            yield Animation(file, kind, image, limits) if is_animation(image, kind) else Still(file, kind, image)
        else:
            with closing(Video(file, limits)) as video:
                yield DecordVideo(source, video) if decoder == "decord" else video


def first_picture(media: Still | Footage, geometry: Geometry) -> np.ndarray:
    """uint8 `[H, W, 3]`: the picture, or the first frame."""
    if isinstance(media, Still):
        return media.render(geometry)
    frame = next(media.frames(0), None)
    if frame is None or frame.damaged:
        raise damaged("video")
    return frame.render(geometry)


def open_picture(source: Source) -> Image.Image:
    """Upright 8-bit sRGB at full size; of an animation or a video, the first frame."""
    with open_media(source, Limits()) as media:
        return Image.fromarray(first_picture(media, Geometry(media.size, media.size)))
