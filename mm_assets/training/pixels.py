"""From a stored picture to a model's input: where to crop, how to resize, and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from mm_assets.errors import BadSample, DatasetError, UsageError
from mm_assets.media.opening import open_picture
from mm_assets.training.loader import whole_number

OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)

Size = tuple[int, int]  # height, width
Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Normalization:
    """`(pixels / 255 - mean) / std`, by channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: float | Sequence[float], std: float | Sequence[float]) -> Normalization:
        means, stds = ((value,) * 3 if isinstance(value, int | float) else tuple(value) for value in (mean, std))
        if len(means) != 3 or len(stds) != 3 or min(stds) <= 0:
            raise UsageError(f"mean and std should be one number or three, and std above 0; got {mean} and {std}.")
        return cls(means, stds)

    def __call__(self, pixels: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """uint8 `[H, W, 3]` to float32 `[3, H, W]`."""
        planes = pixels.permute(2, 0, 1)
        out = torch.empty(planes.shape) if out is None else out
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float32)[:, :, None, None]
        return out.copy_(planes).mul_(1 / (255 * std)).sub_(mean / std)


def read_size(image_size: int | Sequence[int]) -> Size:
    sides = list(image_size) if isinstance(image_size, Sequence) else [image_size, image_size]
    if len(sides) != 2:
        raise UsageError(f"image_size should be one number or (height, width), not {image_size!r}.")
    return whole_number("image_size", sides[0], 1), whole_number("image_size", sides[1], 1)


def read_picture(content: bytes, name: str) -> Image.Image:
    """Upright sRGB. A loader skips nothing, as ranks would fall out of step, so a bad picture is an error."""
    try:
        return open_picture(content)
    except BadSample as fault:
        raise DatasetError(f"{name} cannot be read: {fault.detail} A build sets such pictures aside.") from None


def as_tensor(picture: Image.Image) -> torch.Tensor:
    """`[H, W, C]`."""
    return torch.from_numpy(np.array(picture))


def resize_and_centre_crop(
    picture: Image.Image, size: Size, resample: Image.Resampling = Image.Resampling.BICUBIC
) -> Image.Image:
    """Shrink or enlarge until `size` is just covered, and take the middle, with transformers' rounding."""
    height, width = size
    if picture.width * height >= picture.height * width:
        full = (picture.width * height // picture.height, height)
    else:
        full = (width, picture.height * width // picture.width)
    left, top = (full[0] - width) // 2, (full[1] - height) // 2
    if full[0] * full[1] <= 8 * width * height:
        return picture.resize(full, resample).crop((left, top, left + width, top + height))
    # A thin strip would be enlarged to gigabytes. Resizing only the middle differs by a level at most.
    x, y = picture.width / full[0], picture.height / full[1]
    box = (left * x, top * y, min((left + width) * x, picture.width), min((top + height) * y, picture.height))
    return picture.resize((width, height), resample, box)


def random_box(width: int, height: int, size: Size, scale: tuple[float, float], rng: np.random.Generator) -> Box:
    """A random share `scale` of the area, with 3/4 to 4/3 of the aspect ratio of `size`.

    A picture too long for that gets its middle, at the nearest ratio allowed, as in the usual random resized crop.
    """
    least, most = size[1] / size[0] * 3 / 4, size[1] / size[0] * 4 / 3
    for share, slant, across, down in rng.random((10, 4)).tolist():
        area = width * height * (scale[0] + share * (scale[1] - scale[0]))
        ratio = least * (most / least) ** slant
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(across * (width - w + 1)), int(down * (height - h + 1))
            return left, top, left + w, top + h
    w, h = max(min(width, round(height * most)), 1), max(min(height, round(width / least)), 1)
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def resized_crop(picture: Image.Image, box: Box, size: Size) -> torch.Tensor:
    """uint8 `[H, W, 3]`: Pillow's bicubic resize within two levels, by torch's kernel, which is five times as fast."""
    pixels = as_tensor(picture.crop(box)).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0)
