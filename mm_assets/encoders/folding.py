"""Causal 3-D convolutions with less work than diffusers does for them.

On one frame, such a convolution equals a 2-D one with a third of the work. On a clip, it can pad the sides by itself,
where diffusers makes a padded copy of each layer's input.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def fold_convolutions(vae: nn.Module) -> None:
    """Of a Wan, Qwen-Image or Cosmos VAE. The decoder's too, for the round trips."""
    for parent in list(vae.modules()):
        for name, layer in list(parent.named_children()):
            kind = type(layer).__name__
            if kind in ("WanCausalConv3d", "QwenImageCausalConv3d"):
                _fold_wan(layer)
            elif kind == "CosmosCausalConv3d":
                _fold_cosmos(layer)
            elif kind in ("WanRMS_norm", "QwenImageRMS_norm"):
                setattr(parent, name, ChannelsLastNorm(layer))


def _fold_wan(conv: Any) -> None:
    """Wan pads the past with zeros, so only the kernel's last time slice meets a single frame."""
    across, _, down, _, past, _ = conv._padding

    def with_past(frames: Tensor, cached: Tensor | None) -> Tensor:
        known = frames if cached is None or not past else torch.cat([cached, frames], dim=2)
        missing = past + frames.shape[2] - known.shape[2]
        return F.pad(known, (0, 0, 0, 0, missing, 0)) if missing else known

    if past == conv.kernel_size[0] - 1:
        _replace_forward(conv, conv.weight[:, :, -1], (down, across), with_past)


def _fold_cosmos(conv: Any) -> None:
    """Cosmos repeats the first frame into the past, so every time slice meets a single frame."""
    (across, _, down, _), past = conv.spatial_pad, conv.temporal_pad

    def with_past(frames: Tensor, cached: Tensor | None) -> Tensor:
        return torch.cat([*[frames[:, :, :1]] * past, frames], dim=2) if past else frames

    if past == conv.kernel_size[0] - 1 and conv.pad_mode == "constant":
        _replace_forward(conv, conv.weight.float().sum(dim=2), (down, across), with_past)


def _replace_forward(
    conv: Any, still_weight: Tensor, padding: tuple[int, int], with_past: Callable[[Tensor, Tensor | None], Tensor]
) -> None:
    # The layer keeps its class, by which diffusers counts the entries of its cache of past frames.
    still_weight = still_weight.detach().to(conv.weight.dtype).contiguous(memory_format=torch.channels_last)
    conv.register_buffer("still_weight", still_weight, persistent=False)

    def forward(frames: Tensor, cache_x: Tensor | None = None) -> Tensor:
        if frames.shape[2] > 1 or cache_x is not None:
            clip = with_past(frames, cache_x).contiguous()
            return F.conv3d(clip, conv.weight, conv.bias, conv.stride, (0, *padding), conv.dilation)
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
