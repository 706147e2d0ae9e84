"""Latents and text embeddings to a batch under NeMo's field names. Our loader and the Energon encoder both use it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mm_assets.errors import UsageError
from mm_assets.shards.manifest import Prompt
from mm_assets.training.items import Item
from mm_assets.training.loader import Batch, whole_number
from mm_assets.training.more_tensors import collate_tensors
from mm_assets.training.patches import patch_grid, patch_view, position_ids
from mm_assets.training.transport import Spec, zeros

# What NeMo gives a still picture, and so what models trained with it expect.
PICTURE_FPS = 30.0


@dataclass(frozen=True)
class Batching:
    """The options that shape a batch. `diffusion_loader` describes them."""

    max_frames: int | None = None
    text_embedding_padding_size: int = 512
    seq_length: int | None = None
    max_seq_length: int | None = None
    patch_spatial: int = 2
    patch_temporal: int = 1
    pad_to_multiple_of: int | None = None

    def __post_init__(self) -> None:
        optional = ("max_frames", "seq_length", "max_seq_length", "pad_to_multiple_of")
        for name, value in vars(self).items():
            if value is not None or name not in optional:
                whole_number(name, value, 1)
        if self.pad_to_multiple_of and self.bucketed:
            raise UsageError("pad_to_multiple_of pads sequences, so it needs seq_length or max_seq_length.")

    @property
    def bucketed(self) -> bool:
        return self.seq_length is None and self.max_seq_length is None

    @property
    def row_length(self) -> int:
        return int(self.rounded(self.max_seq_length or self.seq_length or 0))

    @property
    def pack_capacity(self) -> int:
        """`max_seq_length` rounded down, so that padding the row up to a multiple makes no room for more tokens."""
        most = self.max_seq_length or 0
        return most - most % (self.pad_to_multiple_of or 1) or most

    def pack_share(self, tokens: Any) -> Any:
        """What a sample takes of `pack_capacity`. One that is longer, yet within `max_seq_length`, is a pack alone."""
        return np.minimum(self.rounded(tokens), self.pack_capacity)

    @property
    def longest(self) -> float:
        """The most tokens that one sample may have."""
        return min(self.seq_length or math.inf, self.max_seq_length or math.inf)

    def rounded(self, tokens: Any) -> Any:
        return tokens + -tokens % (self.pad_to_multiple_of or 1)

    def cropped(self, shapes: NDArray[Any]) -> NDArray[np.int64]:
        """`[N, 4]` latent shapes after `max_frames`."""
        shapes = np.array(shapes, np.int64).reshape(-1, 4)
        if self.max_frames is not None:
            shapes[:, 1] = np.minimum(shapes[:, 1], self.max_frames)
        return shapes

    def tokens(self, shapes: NDArray[Any]) -> NDArray[np.int64]:
        """`[N]` sequence lengths of latents with these `[N, 4]` shapes."""
        patch = np.array([self.patch_temporal, self.patch_spatial, self.patch_spatial])
        tokens: NDArray[np.int64] = (-(-self.cropped(shapes)[:, 1:] // patch)).prod(axis=1)
        return tokens


def make_batch(rows: Sequence[Sequence[Item]], batching: Batching, prompt: Prompt | None) -> Batch:
    """A batch of `rows`, each one sample or one pack. docs/training.md lists the fields and their shapes."""
    items = [item for row in rows for item in row]
    _check_alike(items)
    latents = [item.latent[:, : batching.max_frames] for item in items]
    grids = [patch_grid(latent.shape, batching.patch_spatial, batching.patch_temporal) for latent in latents]
    lengths = [math.prod(grid) for grid in grids]
    places = _places(rows, lengths, batching)
    text_size = batching.text_embedding_padding_size

    small = _facts(items, latents, lengths, text_size)
    if batching.max_seq_length is not None:
        small |= _boundaries(rows, places, lengths, batching)
    large = _large_fields(rows, latents[0], batching)
    of_prompt = {} if prompt is None else _prompt_fields(items, prompt)
    if shared := of_prompt.get("prompt_embeds") == large["t5_text_embeddings"]:
        del of_prompt["prompt_embeds"]
    fields = zeros(large | of_prompt | {name: (t.shape, t.dtype) for name, t in small.items()})
    for name, tensor in small.items():
        fields[name].copy_(tensor)

    for number, (item, latent, (row, slot, start)) in enumerate(zip(items, latents, places, strict=True)):
        text, mask = item.text[:text_size], _text_mask(item, text_size)
        words = slice(slot * text_size, slot * text_size + len(text))
        fields["t5_text_embeddings"][row, words] = text
        fields["t5_text_mask"][row, words] = 1 if mask is None else mask
        for name in of_prompt:
            value = item.beside.get(name, item.text)[: fields[name].shape[1]]
            fields[name][number, : len(value)] = value
        on_grid = {name: tensor[:, : batching.max_frames] for name, tensor in item.on_grid.items()}
        if batching.bucketed:
            for name, tensor in {"latents": latent, **on_grid}.items():
                fields[name][row] = tensor
            continue
        tokens = slice(start, start + lengths[number])
        for name, tensor in {"video": latent, **on_grid}.items():
            patches = patch_view(tensor, batching.patch_spatial, batching.patch_temporal)
            # numpy does this many-axis copy nearly twice as fast as torch, but has no bf16.
            np.copyto(_bits(fields[name][row, tokens].view(patches.shape)), _bits(patches))
        fields["pos_ids"][row, tokens] = position_ids(grids[number])
        fields["loss_mask"][row, tokens] = 1
        if batching.max_seq_length is not None:
            fields["segment_ids"][row, tokens] = number + 1
            fields["text_segment_ids"][row, words] = number + 1 if mask is None else (number + 1) * mask

    batch: Batch = {"keys": [item.key for item in items], "captions": [item.caption for item in items], **fields}
    if shared:
        batch["prompt_embeds"] = fields["t5_text_embeddings"]
    if batching.max_seq_length is not None:
        batch["max_seqlen"] = max(lengths)
    return batch | {"padding_mask": None} | collate_tensors([item.tensors for item in items])


def _bits(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.view(torch.int16).numpy()


def _text_mask(item: Item, size: int) -> torch.Tensor | None:
    """Which of the first `size` stored states the pipeline attends to; None where it has no mask, and so takes all."""
    masks = (tensor for name, tensor in item.beside.items() if name.endswith("_mask"))
    return next((mask[: min(len(item.text), size)] != 0 for mask in masks), None)


def _text_length(item: Item, size: int) -> int:
    mask = _text_mask(item, size)
    return min(len(item.text), size) if mask is None else int(mask.sum())


def _check_alike(items: Sequence[Item]) -> None:
    first = items[0]
    for item in items:
        if (len(item.latent), item.text.shape[1]) != (len(first.latent), first.text.shape[1]):
            raise UsageError(
                f"Sample {first.key!r} has {len(first.latent)} latent channels and text of width "
                f"{first.text.shape[1]}, but {item.key!r} has {len(item.latent)} and {item.text.shape[1]}. "
                "Datasets that are read together must come from the same encoders."
            )


def _places(rows: Sequence[Sequence[Item]], lengths: list[int], batching: Batching) -> list[tuple[int, int, int]]:
    """Each sample's row, its number in that row, and its first token there."""
    places: list[tuple[int, int, int]] = []
    for row, items in enumerate(rows):
        start = 0
        for slot in range(len(items)):
            places.append((row, slot, start))
            start += batching.rounded(lengths[len(places) - 1])
    return places


def _large_fields(rows: Sequence[Sequence[Item]], latent: torch.Tensor, batching: Batching) -> dict[str, Spec]:
    words = (len(rows), max(map(len, rows)) * batching.text_embedding_padding_size)
    specs: dict[str, Spec] = {
        "t5_text_embeddings": ((*words, rows[0][0].text.shape[1]), torch.bfloat16),
        "t5_text_mask": (words, torch.bfloat16),
    }
    channels = {"latents" if batching.bucketed else "video": len(latent)}
    channels |= {name: len(tensor) for name, tensor in rows[0][0].on_grid.items()}
    if batching.bucketed:
        return specs | {name: ((len(rows), c, *latent.shape[1:]), torch.bfloat16) for name, c in channels.items()}
    tokens, patch = (len(rows), batching.row_length), batching.patch_spatial**2 * batching.patch_temporal
    specs |= {name: ((*tokens, c * patch), torch.bfloat16) for name, c in channels.items()}
    specs["pos_ids"] = ((*tokens, 3), torch.int64)
    specs["loss_mask"] = (tokens, torch.bfloat16)
    if batching.max_seq_length is not None:
        specs |= {"segment_ids": (tokens, torch.int32), "text_segment_ids": (words, torch.int32)}
    return specs


def _prompt_fields(items: Sequence[Item], prompt: Prompt) -> dict[str, Spec]:
    """What the pipeline's `encode_prompt` gives: states `[N, L, D]`, masks `[N, L]`, a pooled embedding `[N, D]`."""
    length = prompt.padded_to or max(len(item.text) for item in items)
    specs: dict[str, Spec] = {"prompt_embeds": ((len(items), length, items[0].text.shape[1]), torch.bfloat16)}
    for name, tensor in items[0].beside.items():
        is_mask = name.endswith("_mask")
        specs[name] = ((len(items), length), tensor.dtype) if is_mask else ((len(items), len(tensor)), torch.bfloat16)
    return specs


def _facts(
    items: Sequence[Item], latents: Sequence[torch.Tensor], lengths: list[int], text_size: int
) -> dict[str, torch.Tensor]:
    """The fields with one entry a sample. Sizes and rates are float32: bf16 would turn 854 into 856."""
    facts = [_size_and_rate(item, latent.shape[1]) for item, latent in zip(items, latents, strict=True)]
    table = torch.tensor(facts, dtype=torch.float32)
    return {
        "image_size": table[:, None, :4],
        "fps": table[:, 4:5],
        "num_frames": table[:, 5:],
        "seq_len_q": torch.tensor(lengths, dtype=torch.int32),
        "seq_len_kv": torch.full((len(items),), text_size, dtype=torch.int32),
        "latent_shape": torch.tensor([latent.shape for latent in latents], dtype=torch.int32),
        "caption_dropped": torch.tensor([item.dropped for item in items]),
    }


def _size_and_rate(item: Item, kept: int) -> tuple[float, ...]:
    """Height, width, both again, fps and frames, when `kept` latent frames are used. Others' JSON may lack them: 0."""
    info, stored = item.info, item.latent.shape[1]
    names = ("image_{}", "{}") if stored == 1 else ("{}", "image_{}")
    height, width = (
        info.get(names[0].format(side)) or info.get(names[1].format(side)) or 0 for side in ("height", "width")
    )
    if stored == 1:
        return height, width, height, width, PICTURE_FPS, 1
    frames = info.get("num_frames") or 0
    if kept < stored and frames:
        causal = (frames - 1) % (stored - 1) == 0
        frames = 1 + (frames - 1) // (stored - 1) * (kept - 1) if causal else frames * kept // stored
    return height, width, height, width, info.get("framerate") or 0, frames


def _boundaries(
    rows: Sequence[Sequence[Item]], places: list[tuple[int, int, int]], lengths: list[int], batching: Batching
) -> dict[str, torch.Tensor]:
    """Where the sequences lie: without padding, and in the batch with its rows laid end to end."""
    size, length, slots = batching.text_embedding_padding_size, batching.row_length, max(map(len, rows))
    boundaries = {
        "cu_seqlens": [0, *accumulate(lengths)],
        "cu_seqlens_padded": [*(row * length + start for row, _, start in places), len(rows) * length],
        "cu_seqlens_kv": [0, *accumulate(_text_length(item, size) for row in rows for item in row)],
        "cu_seqlens_kv_padded": [*((row * slots + slot) * size for row, slot, _ in places), len(rows) * slots * size],
        "samples_per_pack": [len(row) for row in rows],
    }
    return {name: torch.tensor(values, dtype=torch.int32) for name, values in boundaries.items()}
