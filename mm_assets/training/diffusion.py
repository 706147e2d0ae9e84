"""The loader of latents and text embeddings."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from mm_assets.errors import UsageError
from mm_assets.shards.layouts import LOG_VARIANCE
from mm_assets.shards.manifest import Prompt
from mm_assets.training.blend import Paths
from mm_assets.training.diffusion_batch import Batching, make_batch
from mm_assets.training.items import Chooser, Item, shared_prompt
from mm_assets.training.loader import Batch, Feed, Loader, LoaderOptions, Rows, Source
from mm_assets.training.narrow import Ints, counting, histogram, narrow
from mm_assets.training.samples import Samples, open_samples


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
    sample_latents: bool = True,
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
    or `empty_prompt` (`[L, D]`). Where the dataset stores the log-variance, training draws each latent from the
    posterior, unless `sample_latents` is off. A dataset built with `model` adds its pipeline's tensors.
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
    chooser = Chooser.from_options(caption_dropout, empty_prompt, sample_latents)
    prepare = partial(
        _prepare, partial(open_samples, split=split, cache_dir=cache_dir), batching, chooser, aesthetic_score
    )
    return Loader(path, prepare, batch_size, split, **options)


@dataclass(frozen=True)
class _Usable:
    """A dataset without the samples that are left out."""

    samples: Samples
    numbers: Ints | range
    chooser: Chooser


def _prepare(
    open_split: Callable[[Any], Samples],
    batching: Batching,
    chooser: Chooser,
    least_score: float | None,
    paths: list[Any],
    training: bool,
) -> Feed:
    datasets, sources, shapes = [], [], []
    for samples in map(open_split, paths):
        numbers, own_shapes, left_out = _sift(samples, batching, least_score)
        own = _chooser_of(samples, chooser, training)
        # The log-variance is not in the batch, so a blend may have it for some of its datasets.
        tensors = {n: kind for n, kind in samples.more_tensors.items() if n != LOG_VARIANCE or not own.has_log_variance}
        datasets.append(_Usable(samples, numbers, own))
        sources.append(replace(Source.of(samples), size=len(numbers), left_out=left_out, tensors=tensors))
        shapes.append(own_shapes)
    opened = (dataset.samples for dataset in datasets)
    prompt = shared_prompt({each.path: each.dataset.manifest if each.dataset else None for each in opened})
    used = np.unique(np.concatenate([own[np.flatnonzero(histogram(which))] for own, which in shapes]), axis=0)
    if len(channels := np.unique(used[:, 0])) > 1:
        raise UsageError(
            f"The latents of {', '.join(source.path for source in sources)} have {channels.tolist()} channels. "
            "Datasets that are read together must come from the same encoders."
        )

    collate = partial(_collate, datasets, batching, prompt, training)
    if batching.max_seq_length is not None:
        lengths = [narrow(batching.pack_share(batching.tokens(own)))[which] for own, which in shapes]
        return Feed(sources, collate, lengths=lengths, capacity=batching.pack_capacity)
    if not batching.bucketed:
        return Feed(sources, collate)
    # A shape's place among the sorted shapes stands for it.
    places = {tuple(shape): place for place, shape in enumerate(used.tolist())}
    own_places = (np.array([places.get(tuple(shape), 0) for shape in own.tolist()]) for own, _ in shapes)
    return Feed(
        sources, collate, shapes=[narrow(own)[which, None] for own, (_, which) in zip(own_places, shapes, strict=True)]
    )


def _sift(
    samples: Samples, batching: Batching, least_score: float | None
) -> tuple[Ints | range, tuple[Ints, Ints], dict[str, int]]:
    """The usable samples' numbers; the cropped shapes, with which of them each has; and the others' reasons."""
    facts = samples.diffusion_facts()
    low = facts.valid & (facts.aesthetic_score < np.float32(-np.inf if least_score is None else least_score))
    long = facts.valid & ~low & (batching.tokens(facts.shapes) > batching.longest)[facts.shape_numbers]
    left_out = Counter(facts.reason[~facts.valid]) + Counter(low_score=int(low.sum()), too_long=int(long.sum()))
    shapes, which, usable = batching.cropped(facts.shapes), facts.shape_numbers, facts.valid & ~low & ~long
    if not left_out:
        return range(len(samples)), (shapes, which), {}
    return counting(len(samples))[usable], (shapes, which[usable]), dict(left_out)


def _chooser_of(samples: Samples, chooser: Chooser, training: bool) -> Chooser:
    if samples.dataset is not None:
        return chooser.of(samples.dataset, training)
    if training and chooser.dropout and chooser.empty_prompt is None:
        raise UsageError(
            f"caption_dropout needs the empty prompt's embedding, which {samples.path} does not store. "
            "Encode '' with the same text encoder and pass it as `empty_prompt`."
        )
    return chooser


def _collate(
    datasets: Sequence[_Usable], batching: Batching, prompt: Prompt | None, training: bool, rows: Rows
) -> Batch:
    items: list[list[Item]] = [[] for _ in rows]
    for chosen, row in zip(items, rows, strict=True):
        for draw in row:
            dataset = datasets[draw.source]
            sample = dataset.samples[dataset.numbers[draw.sample]]
            tensors = {name: sample[name] for name in dataset.samples.more_tensors}
            chosen.append(dataset.chooser.choose(sample, tensors, draw.rng if training else None))
    return make_batch(items, batching, prompt) | {"sources": [draw.source for row in rows for draw in row]}
