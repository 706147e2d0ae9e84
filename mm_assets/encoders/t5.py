"""The encoder of T5, mT5 and UMT5, over tokens laid end to end.

Importing these models from transformers takes seconds, and they want padded batches. This forward pass needs only
the weights. A checkpoint that it does not cover goes through transformers.
"""

from __future__ import annotations

import itertools
import math
import os
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from mm_assets.encoders.checkpoints import is_encoder_weight

# Above this share of non-zeros, the dense product is faster.
_SPARSE_SHARE = 0.15
_TANH_GELU = partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu_,
    "gelu": F.gelu,
    "gelu_new": _TANH_GELU,
    "silu": F.silu,
}


class Weights(dict[str, Tensor]):
    """Tensors by name. Asking for one that the checkpoint lacks is an error that names it."""

    def __missing__(self, name: str) -> Tensor:
        raise ValueError(f"its weights lack {name}")


def read_weights(files: Sequence[Path]) -> dict[str, Tensor]:
    """The encoder's tensors, mapped from their files where the format allows."""
    weights = Weights()
    for file in files:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                weights |= {name: tensors.get_tensor(name) for name in filter(is_encoder_weight, tensors.keys())}
        elif file.suffix == ".bin":
            weights |= _read_pickled(file)
    return weights


def _read_pickled(file: Path) -> dict[str, Tensor]:
    # torch's old format is read whole, with its decoder: 45 GB for t5-11b. The processes of a machine take turns.
    can_map, turn = zipfile.is_zipfile(file), Path(tempfile.gettempdir()) / f"mm-assets-weights-{os.getuid()}.lock"
    with nullcontext() if can_map else FileLock(turn):
        return {
            name: tensor
            for name, tensor in torch.load(file, map_location="cpu", weights_only=True, mmap=can_map).items()
            if is_encoder_weight(name)
        }


def has_usual_names(weights: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("encoder.block.") for name in weights)


def is_covered(config: Mapping[str, Any]) -> bool:
    return _feed_forward(config)[0] in _ACTIVATIONS and not config.get("quantization_config")


def _feed_forward(config: Mapping[str, Any]) -> tuple[str, bool]:
    """The activation's name, and whether it is gated."""
    kind = config.get("feed_forward_proj", "relu" if config["model_type"] == "t5" else "gated-gelu")
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    return config.get("dense_act_fn", name), kind.startswith("gated-")


def _frozen(tensor: Tensor, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(tensor.to(dtype), requires_grad=False)


class Block(nn.Module):
    """Only the products with weights are in `dtype`. T5's residual stream is too large, and its unscaled attention
    too sharp, for half precision."""

    def __init__(self, weights: Mapping[str, Tensor], number: int, config: Mapping[str, Any], dtype: torch.dtype):
        super().__init__()
        attention, dense = (f"encoder.block.{number}.layer.{layer}." for layer in (0, 1))
        activation, gated = _feed_forward(config)
        self.activation, self.epsilon = _ACTIVATIONS[activation], config.get("layer_norm_epsilon", 1e-6)
        self.attention_norm = _frozen(weights[f"{attention}layer_norm.weight"])
        self.q, self.k, self.v, self.o = (
            _frozen(weights[f"{attention}SelfAttention.{n}.weight"], dtype) for n in "qkvo"
        )
        # UMT5 learns positions in every block; the others share the first block's.
        owner = attention if config["model_type"] == "umt5" else "encoder.block.0.layer.0."
        self.positions = _frozen(weights[f"{owner}SelfAttention.relative_attention_bias.weight"])
        self.dense_norm = _frozen(weights[f"{dense}layer_norm.weight"])
        self.up = _frozen(weights[f"{dense}DenseReluDense.{'wi_0' if gated else 'wi'}.weight"], dtype)
        self.gate = _frozen(weights[f"{dense}DenseReluDense.wi_1.weight"], dtype) if gated else None
        down = weights[f"{dense}DenseReluDense.wo.weight"].T
        self.sparse = activation == "relu" and dtype == torch.float32
        # This product outgrows fp16 in trained models, so transformers keeps it in fp32 too.
        self.down = _frozen(down.contiguous() if self.sparse else down, torch.float32 if dtype == torch.half else dtype)

    def forward(self, states: Tensor, runs: Sequence[tuple[int, int]], buckets: Tensor) -> None:
        """Update `states` `[N, D]`. Each run is (texts, their length); `buckets` is `[L, L]` for the longest."""
        heads = self.positions.shape[1]
        bias = F.embedding(buckets, self.positions).permute(2, 0, 1).contiguous()
        normed = _norm(states, self.attention_norm, self.epsilon).to(self.q.dtype)
        projected = [F.linear(normed, weight).float() for weight in (self.q, self.k, self.v)]
        attended, start = torch.empty_like(projected[0], dtype=self.o.dtype), 0
        for count, length in runs:
            rows = slice(start, start := start + count * length)
            q, k, v = (tensor[rows].view(count, length, heads, -1).transpose(1, 2) for tensor in projected)
            mask = bias[None, :, :length, :length].contiguous()
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=1.0)
            attended[rows].view(count, length, heads, -1).copy_(mixed.transpose(1, 2))
        states += F.linear(attended, self.o)

        normed = _norm(states, self.dense_norm, self.epsilon).to(self.up.dtype)
        hidden = self.activation(F.linear(normed, self.up))
        if self.gate is not None:
            hidden *= F.linear(normed, self.gate)
        hidden = hidden.to(self.down.dtype)
        states += _sparse_product(hidden, self.down) if self.sparse and hidden.is_cpu else hidden @ self.down


class T5Encoder(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], config: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        table = weights["shared.weight" if "shared.weight" in weights else "encoder.embed_tokens.weight"]
        self.table = _frozen(table, table.dtype)
        layers = config.get("num_layers", 6 if config["model_type"] == "t5" else 8)
        self.blocks = nn.ModuleList(Block(weights, number, config, dtype) for number in range(layers))
        self.norm = _frozen(weights["encoder.final_layer_norm.weight"])

    def forward(self, ids: Tensor, lengths: Sequence[int]) -> Tensor:
        """`ids` `[N]` of texts with these lengths, end to end, to fp32 `[N, D]`."""
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        buckets = self._buckets(max(lengths)).to(ids.device)
        states = F.embedding(ids, self.table).float()
        for block in self.blocks:
            block(states, runs, buckets)
        return _norm(states, self.norm, self.config.get("layer_norm_epsilon", 1e-6))

    def _buckets(self, length: int) -> Tensor:
        """`[query, key]`: near distances each have a bucket, far ones share by their logarithm; a set a direction."""
        each_way = self.config.get("relative_attention_num_buckets", 32) // 2
        near, farthest = each_way // 2, self.config.get("relative_attention_max_distance", 128)
        ahead = torch.arange(length)[None, :] - torch.arange(length)[:, None]
        distance = ahead.abs()
        far = near + (torch.log(distance.clamp(min=1) / near) / math.log(farthest / near) * (each_way - near)).long()
        bucket = torch.where(distance < near, distance, far.clamp(max=each_way - 1))
        return torch.where(ahead > 0, bucket + each_way, bucket)


def _sparse_product(hidden: Tensor, weight: Tensor) -> Tensor:
    """`[N, F] @ [F, D]`. A trained T5's ReLU leaves about one value in twenty, so most rows need not be added."""
    count, width = hidden.shape
    places = np.flatnonzero(hidden.numpy() != 0)
    if len(places) > _SPARSE_SHARE * count * width:
        return hidden @ weight
    rows, starts = torch.from_numpy(places % width), torch.from_numpy(np.searchsorted(places, np.arange(count) * width))
    values = hidden.view(-1)[torch.from_numpy(places)]
    return F.embedding_bag(rows, weight, starts, mode="sum", per_sample_weights=values)


def _norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    mean_square = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_().div_(states.shape[-1])
    normed: Tensor = (states * mean_square.add_(epsilon).rsqrt_()).mul_(weight)
    return normed


class TransformersEncoder(nn.Module):
    """The same call, answered by transformers. Texts of one length go together, so nothing is padded here either."""

    def __init__(self, folder: Path, config: Mapping[str, Any], dtype: torch.dtype) -> None:
        import transformers

        super().__init__()
        architecture = getattr(transformers, f"{config['model_type'].upper()}EncoderModel")
        self.model, report = architecture.from_pretrained(
            folder, dtype=dtype, local_files_only=True, weights_only=True, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"its weights lack {min(report['missing_keys'])}")

    def forward(self, ids: Tensor, lengths: Sequence[int]) -> Tensor:
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        parts = ids.split([count * length for count, length in runs])
        batches = (part.view(run) for part, run in zip(parts, runs, strict=True))
        return torch.cat([self.model(input_ids=batch).last_hidden_state.flatten(0, 1).float() for batch in batches])
