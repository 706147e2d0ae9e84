"""Small pictures as data URIs, so that a page which shows them needs no other file."""

from __future__ import annotations

import base64
import io
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_assets.encoders.results import Frames

SIDE = 256
_SHEET_CHANNELS = 16


def thumbnail(frames: Frames, fps: float = 1.0, side: int = SIDE) -> str:
    """uint8 `[T, H, W, 3]` as a JPEG, or with several frames as a looping WebP."""
    first, *rest = (_shrunk(Image.fromarray(frame), side) for frame in frames)
    if not rest:
        return _uri(first, "jpeg", quality=80)
    # A few frames at their true rate would only flicker.
    milliseconds = min(max(round(1000 / fps), 100), 500)
    return _uri(first, "webp", save_all=True, append_images=rest, duration=milliseconds, loop=0, quality=70, method=0)


def first_frame(uri: str, side: int) -> str:
    """A thumbnail made smaller, and still."""
    with Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) as image:
        return _uri(_shrunk(image.convert("RGB"), side), "jpeg", quality=75)


def channel_sheet(latent: NDArray[np.float32]) -> str:
    """The first channels of `[C, T, H, W]`, in its last frame, tiled in grey; each is scaled to its own range."""
    planes = latent[:_SHEET_CHANNELS, -1]
    mean, deviation = planes.mean(axis=(1, 2), keepdims=True), planes.std(axis=(1, 2), keepdims=True)
    levels = (127.5 + 51 * (planes - mean) / np.maximum(deviation, 1e-6)).clip(0, 255).astype(np.uint8)
    across = math.ceil(math.sqrt(len(planes)))
    scale = SIDE / across / max(planes.shape[1:])
    height, width = (max(2, round(side * scale)) for side in planes.shape[1:])
    sheet = Image.new("L", (across * width - 1, math.ceil(len(planes) / across) * height - 1), 255)
    for number, plane in enumerate(levels):
        tile = Image.fromarray(plane).resize((width - 1, height - 1), Image.Resampling.BOX)
        sheet.paste(tile, (number % across * width, number // across * height))
    return _uri(sheet, "jpeg", quality=75)


def _shrunk(image: Image.Image, side: int) -> Image.Image:
    image.thumbnail((side, side), Image.Resampling.BILINEAR, reducing_gap=1.0)
    return image


def _uri(image: Image.Image, kind: str, **options: object) -> str:
    content = io.BytesIO()
    image.save(content, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
