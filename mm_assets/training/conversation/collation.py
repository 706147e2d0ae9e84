"""Conversations into a batch, padded or packed, with the fields and conventions of Megatron's GPT models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from mm_assets.training.conversation.labelling import IGNORE


@dataclass(frozen=True)
class EndOfDocument:
    """What happens at the end-of-document token."""

    token: int | None = None
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    mask_loss: bool = False


# Not frozen, because Lightning moves a dataclass to the device field by field.
@dataclass
class PackedSeqParams:
    """The fields of Megatron's class of this name. Lengths count each image as its embeddings."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_kv: torch.Tensor
    cu_seqlens_q_padded: torch.Tensor
    cu_seqlens_kv_padded: torch.Tensor
    max_seqlen_q: int
    max_seqlen_kv: int
    qkv_format: str = "thd"


def pad_batch(
    tokens: Sequence[torch.Tensor], labels: Sequence[torch.Tensor], eod: EndOfDocument, multiple: int = 1
) -> dict[str, Any]:
    """Fields of shape `[B, L]`, and `attention_mask` `[1 or B, 1, L, L]`, which is True where attention is barred."""
    extra = -max(map(len, tokens)) % multiple
    rows = pad(pad_sequence(list(tokens), batch_first=True), (0, extra))
    targets = pad(pad_sequence(list(labels), batch_first=True, padding_value=IGNORE), (0, extra), value=IGNORE)
    places = torch.arange(rows.shape[1])
    barred = (places[None, :] > places[:, None])[None]
    if eod.reset_attention_mask:
        barred = barred | (places < _document_starts(rows, eod.token)[:, :, None])
    return {
        "tokens": rows,
        "labels": targets,
        "attention_mask": barred[:, None],
        "loss_mask": _loss_mask(rows, targets, eod),
        "position_ids": _positions(rows, eod),
    }


def pack_batch(
    tokens: Sequence[torch.Tensor],
    labels: Sequence[torch.Tensor],
    lengths: Sequence[int],
    eod: EndOfDocument,
    multiple: int = 64,
) -> dict[str, Any]:
    """Fields of shape `[1, L]`. `lengths` count media as their embeddings, and are what is padded to `multiple`."""
    extras = [-length % multiple for length in lengths]
    rows = [pad(row, (0, extra))[None] for row, extra in zip(tokens, extras, strict=True)]
    targets = torch.cat([pad(row, (0, extra), value=IGNORE) for row, extra in zip(labels, extras, strict=True)])[None]
    padded = [length + extra for length, extra in zip(lengths, extras, strict=True)]
    ends, padded_ends = (torch.tensor([0, *sizes]).cumsum(0, dtype=torch.int32) for sizes in (lengths, padded))
    joined = torch.cat(rows, dim=1)
    return {
        "tokens": joined,
        "labels": targets,
        "attention_mask": None,
        "loss_mask": _loss_mask(joined, targets, eod),
        "position_ids": torch.cat([_positions(row, eod) for row in rows], dim=1),
        "packed_seq_params": PackedSeqParams(ends, ends, padded_ends, padded_ends, max(padded), max(padded)),
    }


def _document_starts(rows: torch.Tensor, token: int | None) -> torch.Tensor:
    """`[B, L]`: where each position's document begins, which is just after the last end token before it."""
    after_ends = (rows == token) * torch.arange(1, rows.shape[1] + 1)
    return pad(after_ends.cummax(dim=1).values[:, :-1], (1, 0))


def _positions(rows: torch.Tensor, eod: EndOfDocument) -> torch.Tensor:
    places = torch.arange(rows.shape[1]).repeat(len(rows), 1)
    return places - _document_starts(rows, eod.token) if eod.reset_position_ids else places


def _loss_mask(rows: torch.Tensor, targets: torch.Tensor, eod: EndOfDocument) -> torch.Tensor:
    learned = targets != IGNORE
    return (learned & (rows != eod.token) if eod.mask_loss else learned).float()
