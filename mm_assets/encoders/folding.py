"""On one frame, a causal 3-D convolution equals a 2-D one with a third of the work."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def fold_for_stills(encoder: nn.Module) -> None:
    """Give the causal convolutions of a Wan, Qwen-Image or Cosmos encoder a 2-D path. Clips take the stock one."""
    for parent in list(encoder.modules()):
        for name, layer in list(parent.named_children()):
            kind = type(layer).__name__
            if kind in ("WanCausalConv3d", "QwenImageCausalConv3d"):
                _fold_wan(layer)
            elif kind == "CosmosCausalConv3d":
                _fold_cosmos(layer)
            elif kind in ("WanRMS_norm", "QwenImageRMS_norm"):
                setattr(parent, name, ChannelsLastNorm(layer))


def _fold_wan(conv: Any) -> None:
    """Wan pads the past with zeros, so only the kernel's last time slice meets the frame."""
    across, _, down, _, past, _ = conv._padding
    if past == conv.kernel_size[0] - 1:
        _add_still_path(conv, conv.weight[:, :, -1], (down, across))


def _fold_cosmos(conv: Any) -> None:
    """Cosmos repeats the frame into the past, so every time slice meets it."""
    across, _, down, _ = conv.spatial_pad
    if conv.temporal_pad == conv.kernel_size[0] - 1 and conv.pad_mode == "constant":
        _add_still_path(conv, conv.weight.float().sum(dim=2), (down, across))


def _add_still_path(conv: Any, weight: Tensor, padding: tuple[int, int]) -> None:
    # The layer keeps its class, by which diffusers counts the entries of its cache of past frames.
    weight = weight.detach().to(conv.weight.dtype).contiguous(memory_format=torch.channels_last)
    conv.register_buffer("still_weight", weight, persistent=False)
    stock = conv.forward

    def forward(frames: Tensor, *past: Tensor | None, **named: Tensor | None) -> Tensor:
        if frames.shape[2] > 1 or any(cached is not None for cached in (*past, *named.values())):
            result: Tensor = stock(frames, *past, **named)
            return result
        picture = frames[:, :, 0].contiguous(memory_format=torch.channels_last)
        return F.conv2d(picture, conv.still_weight, conv.bias, conv.stride[1:], padding, conv.dilation[1:])[:, :, None]

    conv.forward = forward


class ChannelsLastNorm(nn.Module):
    """Wan's norm over channels, in fewer passes over a picture that the 2-D path left with its channels innermost."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, features: Tensor) -> Tensor:
        stock, pixels = self.stock, features.movedim(1, -1)
        if not pixels.is_contiguous() or not stock.channel_first or isinstance(stock.bias, Tensor):
            result: Tensor = stock(features)
            return result
        length = torch.linalg.vector_norm(pixels, dim=-1, keepdim=True, dtype=torch.float32).clamp_min_(1e-12)
        scaled: Tensor = pixels * (stock.scale / length).to(pixels.dtype)
        return scaled.mul_(stock.gamma.flatten()).movedim(-1, 1)
