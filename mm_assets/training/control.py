"""Pictures with their hints and captions, for ControlNet-style training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import numpy as np
import torch
from PIL import Image

from mm_assets.errors import UsageError
from mm_assets.training import transport
from mm_assets.training.blend import Paths
from mm_assets.training.captions import pick_caption
from mm_assets.training.clip import open_pictures, picture_member
from mm_assets.training.loader import Batch, Feed, Loader, LoaderOptions, Rows, Source
from mm_assets.training.more_tensors import collate_tensors
from mm_assets.training.narrow import Ints, narrow
from mm_assets.training.pixels import Normalization, Size, as_tensor, read_size, resize_and_centre_crop
from mm_assets.training.samples import Samples

_RESAMPLING = {"bicubic": Image.Resampling.BICUBIC, "nearest": Image.Resampling.NEAREST}
_UNIT_RANGE = Normalization.of(0, 1)


def control_loader(
    path: Paths,
    batch_size: int,
    *,
    image_size: int | Sequence[int] | None = 512,
    mean: float | Sequence[float] = 0.5,
    std: float | Sequence[float] = 0.5,
    hint_resample: Literal["bicubic", "nearest"] = "bicubic",
    split: str = "train",
    cache_dir: str | None = None,
    **options: Unpack[LoaderOptions],
) -> Loader:
    """Batches of `images` in [-1, 1] and `hint` in [0, 1], both float32 `[B, 3, H, W]`, and the captions as `txt`.

    Both get the same resize and centre crop to `image_size`, a side or (height, width). With None they stay as stored,
    and each batch is of one size. `hint_resample="nearest"` keeps a segmentation map's colours.
    """
    size, normalize = None if image_size is None else read_size(image_size), Normalization.of(mean, std)
    if hint_resample not in _RESAMPLING:
        raise UsageError(f"hint_resample should be 'bicubic' or 'nearest', not {hint_resample!r}.")

    def prepare(paths: list[Any], training: bool) -> Feed:
        datasets = [open_pictures(each, split, cache_dir, ("control",)) for each in paths]
        sources = [Source.of(samples) for samples in datasets]
        batches = ControlBatches(datasets, size, normalize, _RESAMPLING[hint_resample], training)
        return Feed(sources, batches, shapes=None if size else [_stored_sizes(samples) for samples in datasets])

    return Loader(path, prepare, batch_size, split, **options)


@dataclass(frozen=True)
class ControlBatches:
    datasets: Sequence[Samples]
    size: Size | None
    normalize: Normalization
    hint_resample: Image.Resampling
    training: bool

    def __call__(self, rows: Rows) -> Batch:
        batch: Batch = {"txt": [], "keys": []}
        tensors = []
        for row, (draw,) in enumerate(rows):
            samples = self.datasets[draw.source]
            key, files = samples.read(draw.sample)
            name = f"Sample {key!r} of {samples.path}"
            picture, hint = picture_member(files, ("jpg", "jpeg"), name), picture_member(files, ("png",), name)
            size = self.size or (picture.height, picture.width)
            if not row:
                batch |= transport.zeros(dict.fromkeys(("images", "hint"), ((len(rows), 3, *size), torch.float32)))
            self.normalize(as_tensor(resize_and_centre_crop(picture, size)), out=batch["images"][row])
            _UNIT_RANGE(as_tensor(resize_and_centre_crop(hint, size, self.hint_resample)), out=batch["hint"][row])
            batch["txt"].append(pick_caption(files, name, draw.rng() if self.training else None))
            batch["keys"].append(key)
            tensors.append(samples.decode_tensors(draw.sample, files))
        return batch | collate_tensors(tensors)


def _stored_sizes(samples: Samples) -> Ints:
    """`[N, 2]`, from the index."""
    if samples.dataset is None:
        raise UsageError(f"{samples.path} has no index of its pictures' sizes, so `image_size` cannot be None.")
    tables = samples.dataset.index_parts(["height", "width"], samples.split)
    return np.concatenate([narrow(np.column_stack([side.to_numpy() for side in table.columns])) for table in tables])
