"""The loader of latents and text embeddings."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from mm_assets.errors import UsageError
from mm_assets.training.blend import Paths
from mm_assets.training.diffusion_batch import Batching, Item, make_batch
from mm_assets.training.loader import Batch, Feed, Loader, LoaderOptions, Rows, Source
from mm_assets.training.more_tensors import Tensors
from mm_assets.training.samples import Samples, open_dataset


def diffusion_loader(
    path: Paths,
    batch_size: int = 1,
    *,
    split: str = "train",
    seq_length: int | None = None,
    max_seq_length: int | None = None,
    pad_to_multiple_of: int | None = None,
    max_frames: int | None = None,
    patch_spatial: int = 2,
    patch_temporal: int = 1,
    text_embedding_padding_size: int = 512,
    aesthetic_score: float | None = 0.0,
    caption_dropout: float = 0.0,
    empty_prompt: torch.Tensor | NDArray[Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **options: Unpack[LoaderOptions],
) -> Loader:
    """Batches for a diffusion trainer, under NeMo's names. `Loader` describes the order and its options.

    - With `seq_length`, each row of a batch is one sample's patches, padded to that length.
    - With `max_seq_length`, each row is a pack of samples, and `seq_length` only limits one sample.
    - With neither, a batch is unpatched `latents` of one shape.

    `pad_to_multiple_of` rounds up a row's length, and each sample's place in a pack. `max_frames` keeps the first
    latent frames. Samples that are then too long, or score below `aesthetic_score`, are counted in `left_out`.
    With probability `caption_dropout` a training sample gets the empty prompt's embedding: the dataset's own,
    or `empty_prompt` (`[L, D]`).
    """
    batching = Batching(
        max_frames=max_frames,
        text_embedding_padding_size=text_embedding_padding_size,
        seq_length=seq_length,
        max_seq_length=max_seq_length,
        patch_spatial=patch_spatial,
        patch_temporal=patch_temporal,
        pad_to_multiple_of=pad_to_multiple_of,
    )
    captions = Captions(caption_dropout, None if empty_prompt is None else torch.as_tensor(empty_prompt))
    prepare = partial(
        _prepare, partial(open_dataset, split=split, cache_dir=cache_dir), batching, captions, aesthetic_score
    )
    return Loader(path, prepare, batch_size, split, **options)


@dataclass(frozen=True)
class Captions:
    """Which embedding a sample gets."""

    dropout: float = 0.0
    empty_prompt: torch.Tensor | None = None  # [L, D]

    def __post_init__(self) -> None:
        if not 0 <= self.dropout <= 1:
            raise UsageError(f"caption_dropout is a probability, from 0 to 1, not {self.dropout!r}.")
        if self.empty_prompt is not None and self.empty_prompt.ndim != 2:
            raise UsageError(f"empty_prompt must be [L, D], not {list(self.empty_prompt.shape)}.")

    def of(self, samples: Samples) -> Captions:
        """With the empty prompt that this dataset stores, where one is needed and none was given."""
        if not self.dropout or self.empty_prompt is not None:
            return self
        if samples.dataset is None:
            raise UsageError(
                f"caption_dropout needs the empty prompt's embedding, which {samples.path} does not store. "
                "Encode '' with the same text encoder and pass it as `empty_prompt`."
            )
        return Captions(self.dropout, torch.from_numpy(samples.dataset.empty_prompt()))

    def choose(
        self, sample: Mapping[str, Any], tensors: Tensors, rng: Callable[[], np.random.Generator] | None
    ) -> Item:
        """One of the sample's captions, or none. Without `rng`, as in evaluation, the first."""
        texts, info = sample["texts"], sample["json"]
        number = 0
        if rng is not None and (self.dropout or len(texts) > 1):
            drop, pick = rng().random(2)
            if drop < self.dropout and self.empty_prompt is not None:
                return Item(sample["key"], sample["latent"], self.empty_prompt, "", info, tensors, dropped=True)
            number = int(pick * len(texts))
        caption = info["captions"][number] if number else sample["caption"]
        return Item(sample["key"], sample["latent"], texts[number], caption, info, tensors)


@dataclass(frozen=True)
class _Usable:
    """A dataset without the samples that are left out."""

    samples: Samples
    numbers: NDArray[np.intp]
    captions: Captions


def _prepare(
    open_samples: Callable[[Any], Samples],
    batching: Batching,
    captions: Captions,
    least_score: float | None,
    paths: list[Any],
    training: bool,
) -> Feed:
    datasets, sources, shapes = [], [], []
    for samples in map(open_samples, paths):
        facts = samples.diffusion_facts()
        low = facts.valid & (facts.aesthetic_score < np.float32(-np.inf if least_score is None else least_score))
        long = facts.valid & ~low & (batching.tokens(facts.latent_shape) > batching.longest)
        numbers = np.flatnonzero(facts.valid & ~low & ~long)
        left_out = Counter(facts.reason[~facts.valid]) + Counter(low_score=int(low.sum()), too_long=int(long.sum()))
        datasets.append(_Usable(samples, numbers, captions.of(samples) if training else captions))
        sources.append(replace(Source.of(samples), size=len(numbers), left_out=dict(left_out)))
        shapes.append(batching.cropped(facts.latent_shape[numbers]))
    if len(channels := np.unique(np.concatenate(shapes)[:, 0])) > 1:
        raise UsageError(
            f"The latents of {', '.join(source.path for source in sources)} have {channels.tolist()} channels. "
            "Datasets that are read together must come from the same encoders."
        )

    collate = partial(_collate, datasets, batching, training)
    if batching.max_seq_length is not None:
        lengths = [batching.pack_share(batching.tokens(each)) for each in shapes]
        return Feed(sources, collate, lengths=lengths, capacity=batching.pack_capacity)
    return Feed(sources, collate, shapes=shapes if batching.bucketed else None)


def _collate(datasets: Sequence[_Usable], batching: Batching, training: bool, rows: Rows) -> Batch:
    items: list[list[Item]] = [[] for _ in rows]
    for chosen, row in zip(items, rows, strict=True):
        for draw in row:
            dataset = datasets[draw.source]
            sample = dataset.samples[dataset.numbers[draw.sample]]
            tensors = {name: sample[name] for name in dataset.samples.more_tensors}
            chosen.append(dataset.captions.choose(sample, tensors, draw.rng if training else None))
    return make_batch(items, batching) | {"sources": [draw.source for row in rows for draw in row]}
