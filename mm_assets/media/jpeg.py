"""The pictures that the `clip` and `control` tasks store."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import Image

from mm_assets.errors import BadSample
from mm_assets.media.files import Source, read_at
from mm_assets.media.geometry import Geometry, Size, fit
from mm_assets.media.hints import blaming_hint, open_hint
from mm_assets.media.opening import first_picture, open_media
from mm_assets.media.pictures import Still
from mm_assets.media.scaling import UPRIGHT, resized, suits_swscale
from mm_assets.recipe.model import Limits, Media

_LONGEST_JPEG_SIDE = 65500


@dataclass
class Picture:
    data: bytes
    width: int
    height: int
    source_width: int
    source_height: int
    hint: bytes | None


def make_picture(source: Source, settings: Media, limits: Limits, hint: Source | None = None) -> Picture:
    """An upright sRGB JPEG that is never enlarged, and its hint as a PNG of the same size. Raises BadSample."""
    with open_media(source, limits) as media:
        size = media.size
        geometry = fit(size, True, settings, step=1, upscale=False)
        if max(geometry.output) > _LONGEST_JPEG_SIDE:
            raise BadSample("too_large", f"It is {size[0]}×{size[1]}; a JPEG's side is at most {_LONGEST_JPEG_SIDE}.")
        data = _without_rgb(media, geometry, settings.quality) if isinstance(media, Still) else None
        if data is None:
            pixels = np.ascontiguousarray(first_picture(media, geometry))
            data = simplejpeg.encode_jpeg(pixels, settings.quality, colorsubsampling="420")
    return Picture(data, *geometry.output, *size, None if hint is None else _hint(hint, size, geometry, limits))


def _without_rgb(still: Still, geometry: Geometry, quality: int) -> bytes | None:
    """An upright sRGB JPEG as it is, or resized from YCbCr to YCbCr. None where neither will do."""
    if not still.is_srgb_jpeg or still.orientation != UPRIGHT:
        return None
    if geometry.output == still.size:
        still.check()
        return read_at(still.file, 0)
    if geometry.output != geometry.resized or not suits_swscale(still.size, UPRIGHT, geometry):
        return None
    frame = still.planes(geometry)
    if frame is None:
        return None
    planes = [
        np.frombuffer(memoryview(plane), np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]
        for plane in resized(frame, geometry.output, "yuvj420p").planes
    ]
    width, height = geometry.output
    # libjpeg-turbo reads luma up to even sides, and would encode whatever lies in memory there.
    if height % 2 or width % 2:
        luma = np.empty((height + 1, width + 1), np.uint8)
        luma[:height, :width], luma[:height, width] = planes[0], planes[0][:, -1]
        luma[height] = luma[height - 1]
        planes[0] = luma[:height, :width]
    data: bytes = simplejpeg.encode_jpeg_yuv_planes(*planes, quality=quality)
    return data


def _hint(source: Source, size: Size, geometry: Geometry, limits: Limits) -> bytes:
    with blaming_hint(), open_hint(source, size, limits) as hint:
        pixels = first_picture(hint, geometry)
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG", compress_level=3)
    return png.getvalue()
