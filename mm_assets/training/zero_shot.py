"""Zero-shot classification: pictures from a folder for each class, and the prompts that describe the classes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import torch
from PIL import Image

from mm_assets.errors import UsageError
from mm_assets.picture_formats import EXTENSIONS
from mm_assets.training import transport
from mm_assets.training.captions import CaptionTokens
from mm_assets.training.loader import Batch, Feed, Loader, LoaderOptions, Rows, Source
from mm_assets.training.pixels import (
    OPENAI_MEAN,
    OPENAI_STD,
    Normalization,
    Size,
    as_tensor,
    read_picture,
    read_size,
    resize_and_centre_crop,
)


def zero_shot_image_loader(
    path: str | os.PathLike[str],
    batch_size: int,
    *,
    image_size: int | Sequence[int] = 224,
    mean: float | Sequence[float] = OPENAI_MEAN,
    std: float | Sequence[float] = OPENAI_STD,
    classes: Sequence[str] | None = None,
    **options: Unpack[LoaderOptions],
) -> Loader:
    """Batches of `images`, as `clip_loader` makes them for evaluation, and `labels`, int64 `[B]`.

    A label is the place of the picture's subfolder in `classes`, by default `class_folders(path)`.
    """
    size, normalize = read_size(image_size), Normalization.of(mean, std)

    def prepare(paths: list[Any], training: bool) -> Feed:
        folder = Path(paths[0]).absolute()
        found = class_folders(folder)
        if missing := [name for name in classes or () if name not in found]:
            raise UsageError(f"{folder} has no subfolder for the class {missing[0]!r}.")
        pictures = [(key, label) for label, name in enumerate(classes or found) for key in _pictures(folder, name)]
        if not pictures:
            raise UsageError(f"{folder} has no pictures in subfolders. It should hold one subfolder for each class.")
        source = Source(str(folder), _digest(pictures), len(pictures))
        return Feed([source], ClassPictures(folder, pictures, size, normalize))

    return Loader(path, prepare, batch_size, "val", **options)


def zero_shot_text_loader(
    class_names: Sequence[str],
    templates: Sequence[str | Callable[[str], str]] = ("a photo of a {}.",),
    *,
    tokenizer: Any = None,
    context_length: int = 77,
    **options: Unpack[LoaderOptions],
) -> Loader:
    """One batch for each class: `captions` with a row for each template, and `labels`, the class's number for each.

    A template is text with `{}` for the name, or a function of the name. Every rank gets every class.
    """
    if isinstance(class_names, str) or isinstance(templates, str) or not len(class_names) or not len(templates):
        raise UsageError("class_names and templates should each be a list with at least one entry.")
    if bare := [template for template in templates if isinstance(template, str) and "{}" not in template]:
        raise UsageError(f"The template {bare[0]!r} has no {{}} for the class's name.")
    prompts = [
        [template.replace("{}", name) if isinstance(template, str) else template(name) for template in templates]
        for name in class_names
    ]
    batches = ClassPrompts(prompts, CaptionTokens(tokenizer, context_length))
    feed = Feed([Source("prompts", _digest(prompts), len(prompts))], batches)
    options.setdefault("world_size", 1)
    return Loader("prompts", lambda paths, training: feed, 1, "val", **options)


def class_folders(path: str | os.PathLike[str]) -> list[str]:
    """The names of a folder's subfolders, sorted, without hidden ones."""
    if not os.path.isdir(path):
        raise UsageError(f"{os.fspath(path)} is not a folder. It should hold one subfolder of pictures for each class.")
    return sorted(entry.name for entry in Path(path).iterdir() if entry.is_dir() and not entry.name.startswith("."))


@dataclass(frozen=True)
class ClassPictures:
    folder: Path
    pictures: Sequence[tuple[str, int]]  # path within the folder, label
    size: Size
    normalize: Normalization

    def __call__(self, rows: Rows) -> Batch:
        chosen = [self.pictures[draw.sample] for (draw,) in rows]
        specs = {"images": ((len(rows), 3, *self.size), torch.float32), "labels": ((len(rows),), torch.int64)}
        batch = transport.zeros(specs)
        for row, (key, label) in enumerate(chosen):
            picture = read_picture((self.folder / key).read_bytes(), str(self.folder / key))
            self.normalize(as_tensor(resize_and_centre_crop(picture, self.size)), out=batch["images"][row])
            batch["labels"][row] = label
        return {**batch, "keys": [key for key, _ in chosen]}


@dataclass(frozen=True)
class ClassPrompts:
    prompts: Sequence[list[str]]
    captions: CaptionTokens

    def __call__(self, rows: Rows) -> Batch:
        label = rows[0][0].sample
        prompts = self.prompts[label]
        return {"captions": self.captions(prompts), "labels": torch.full((len(prompts),), label), "keys": list(prompts)}


def _pictures(folder: Path, name: str) -> list[str]:
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in EXTENSIONS}
    readable |= {".heic", ".heif", ".jxl"}
    files = (file.relative_to(folder) for file in (folder / name).rglob("*") if file.suffix.lower() in readable)
    return sorted(file.as_posix() for file in files if not any(part.startswith(".") for part in file.parts))


def _digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]
