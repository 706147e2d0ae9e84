"""Picture and caption pairs for contrastive training, and the two loaders of a zero-shot evaluation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from PIL import Image

from mm_assets.errors import DatasetError, UsageError
from mm_assets.training import transport
from mm_assets.training.blend import Paths
from mm_assets.training.captions import CaptionTokens, pick_caption
from mm_assets.training.loader import Batch, Feed, Loader, LoaderOptions, Rows, Source
from mm_assets.training.more_tensors import collate_tensors
from mm_assets.training.pixels import (
    OPENAI_MEAN,
    OPENAI_STD,
    Normalization,
    Size,
    as_tensor,
    random_box,
    read_picture,
    read_size,
    resize_and_centre_crop,
    resized_crop,
)
from mm_assets.training.samples import Samples, open_samples
from mm_assets.training.zero_shot import zero_shot_image_loader, zero_shot_text_loader

__all__ = ["clip_loader", "zero_shot_image_loader", "zero_shot_text_loader"]

PICTURE_SUFFIXES = ("jpg", "jpeg", "png", "webp")


def clip_loader(
    path: Paths,
    batch_size: int,
    *,
    tokenizer: Any = None,
    image_size: int | Sequence[int] = 224,
    context_length: int = 77,
    mean: float | Sequence[float] = OPENAI_MEAN,
    std: float | Sequence[float] = OPENAI_STD,
    scale: tuple[float, float] = (0.9, 1.0),
    split: str = "train",
    cache_dir: str | None = None,
    **options: Unpack[LoaderOptions],
) -> Loader:
    """Batches of `images`, float32 `[B, 3, H, W]`, and `captions`, int64 `[B, context_length]` or strings.

    `path` is a `clip` or `control` build, or WebDataset tars such as img2dataset's. `image_size` is a side or
    (height, width). Training crops a random share `scale` of each picture and picks one of its captions, by seed,
    sample and epoch. Evaluation resizes, crops the middle and takes the first caption. See `Loader` for `options`.
    """
    size, normalize = read_size(image_size), Normalization.of(mean, std)
    captions = CaptionTokens(tokenizer, context_length)
    if not 0 < scale[0] <= scale[1] <= 1:
        raise UsageError(f"scale should be (least, most) shares of the area, above 0 and at most 1, not {scale}.")

    def prepare(paths: list[Any], training: bool) -> Feed:
        datasets = [open_pictures(each, split, cache_dir, ("clip", "control")) for each in paths]
        sources = [Source.of(samples) for samples in datasets]
        return Feed(sources, ClipBatches(datasets, size, normalize, captions, scale if training else None))

    return Loader(path, prepare, batch_size, split, **options)


@dataclass(frozen=True)
class ClipBatches:
    datasets: Sequence[Samples]
    size: Size
    normalize: Normalization
    captions: CaptionTokens
    scale: tuple[float, float] | None  # None in evaluation

    def __call__(self, rows: Rows) -> Batch:
        specs: dict[str, transport.Spec] = {"images": ((len(rows), 3, *self.size), torch.float32)}
        if self.captions.tokenizer is not None:
            specs["captions"] = ((len(rows), self.captions.context_length), torch.int64)
        batch: Batch = transport.zeros(specs)
        keys, texts, tensors = [], [], []
        for image, (draw,) in zip(batch["images"], rows, strict=True):
            samples = self.datasets[draw.source]
            key, files = samples.read(draw.sample)
            name = f"Sample {key!r} of {samples.path}"
            picture = picture_member(files, PICTURE_SUFFIXES, name)
            if self.scale is None:
                rng = None
                pixels = as_tensor(resize_and_centre_crop(picture, self.size))
            else:
                rng = draw.rng()
                pixels = resized_crop(picture, random_box(*picture.size, self.size, self.scale, rng), self.size)
            self.normalize(pixels, out=image)
            keys.append(key)
            texts.append(pick_caption(files, name, rng))
            tensors.append(samples.decode_tensors(draw.sample, files))
        captions = self.captions(texts)
        batch["captions"] = batch["captions"].copy_(captions) if "captions" in batch else captions
        return batch | {"keys": keys} | collate_tensors(tensors)


def open_pictures(path: Any, split: str, cache_dir: str | None, tasks: Sequence[str]) -> Samples:
    samples = open_samples(path, split, cache_dir)
    if samples.task is not None and samples.task not in tasks:
        raise UsageError(f"{samples.path} is a `{samples.task}` dataset. Read it with {samples.task}_loader.")
    return samples


def picture_member(files: Mapping[str, bytes], suffixes: Sequence[str], name: str) -> Image.Image:
    for suffix in suffixes:
        if suffix in files:
            return read_picture(files[suffix], name)
    raise DatasetError(f"{name} has no .{suffixes[0]} member; it has {', '.join(files)}.")
