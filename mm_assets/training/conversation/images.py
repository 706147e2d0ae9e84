"""A conversation's pictures and frames as the input of a vision tower."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from PIL import Image

from mm_assets.errors import UsageError
from mm_assets.training.pixels import Normalization, Size, as_tensor, resize_and_centre_crop

ImageMode = Literal["square", "pad", "keep"]

KEEP_LONG, KEEP_SHORT = 448, 224
LARGEST_CANVAS = 4096


@dataclass(frozen=True)
class ImageInput:
    """`square` crops the middle, `pad` adds bars of the mean colour, and `keep` only resizes.

    A `processor` takes over the resizing and normalising: one of transformers', or a function from picture to tensor.
    """

    mode: ImageMode
    size: Size
    normalize: Normalization
    processor: Any = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(ImageMode):
            raise UsageError(f"image_mode should be 'square', 'pad' or 'keep', not {self.mode!r}.")
        if self.processor is not None and not callable(self.processor):
            raise UsageError("image_processor should be one of transformers', or a function from picture to tensor.")

    def __call__(self, picture: Image.Image) -> torch.Tensor:
        """`[tiles, 3, H, W]`. There is one tile, unless the processor makes more."""
        if self.mode == "pad":
            mean = getattr(self.processor, "image_mean", None) or self.normalize.mean
            picture = _padded(picture, self.size, tuple(int(255 * channel) for channel in mean))
        elif self.mode == "keep":
            picture = picture.resize(_kept_size(*picture.size), Image.Resampling.BICUBIC)
        if self.processor is None:
            if self.mode != "keep":
                picture = resize_and_centre_crop(picture, self.size)
            return self.normalize(as_tensor(picture))[None]
        if hasattr(self.processor, "preprocess"):
            as_it_is = {"do_resize": False, "do_center_crop": False} if self.mode == "keep" else {}
            result = self.processor.preprocess(picture, return_tensors="pt", **as_it_is)
        else:
            result = self.processor(picture)
        pixels = torch.as_tensor(result["pixel_values"] if isinstance(result, Mapping) else result)
        if pixels.ndim < 3:
            raise UsageError(f"image_processor should give [3, H, W] for a picture, not {list(pixels.shape)}.")
        return pixels.reshape(-1, *pixels.shape[-3:])


def _padded(picture: Image.Image, size: Size, colour: tuple[int, ...]) -> Image.Image:
    """Centred on the smallest canvas with the shape of `size`."""
    if max(picture.size) > LARGEST_CANVAS:
        # The canvas of a long strip would be gigabytes of bars.
        picture = picture.reduce(-(-max(picture.size) // LARGEST_CANVAS))
    height, width = size
    shape = (max(picture.width, picture.height * width // height), max(picture.height, picture.width * height // width))
    canvas = Image.new("RGB", shape, colour)
    canvas.paste(picture, ((canvas.width - picture.width) // 2, (canvas.height - picture.height) // 2))
    return canvas


def _kept_size(width: int, height: int) -> tuple[int, int]:
    short, long = sorted((width, height))
    new_short = max(min(KEEP_LONG * short // long, KEEP_SHORT), 1)
    new_long = min(new_short * long // short, KEEP_LONG)
    return (new_long, new_short) if width > height else (new_short, new_long)
