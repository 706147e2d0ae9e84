"""Latents to a DiT's tokens and back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from einops import rearrange


def patch_grid(latent_shape: Sequence[int], patch_spatial: int, patch_temporal: int) -> tuple[int, int, int]:
    """Patches along T, H and W of a `[C, T, H, W]` latent. A part of a patch counts as one."""
    _, frames, height, width = latent_shape
    return -(-frames // patch_temporal), -(-height // patch_spatial), -(-width // patch_spatial)


def patchify(latent: torch.Tensor, patch_spatial: int = 2, patch_temporal: int = 1) -> torch.Tensor:
    """`C (T pt) (H ph) (W pw) -> (T H W) (ph pw pt C)`.

    A side that the patch does not divide, such as a picture's one frame at `patch_temporal=2`, repeats its last slice.
    """
    return patch_view(latent, patch_spatial, patch_temporal).flatten(3).flatten(0, 2)


def patch_view(latent: torch.Tensor, patch_spatial: int, patch_temporal: int) -> torch.Tensor:
    """`[T, H, W, ph, pw, pt, C]`, not yet copied, so that it can be written straight into a batch."""
    for axis, patch in ((1, patch_temporal), (2, patch_spatial), (3, patch_spatial)):
        size = latent.shape[axis]
        if size % patch:
            latent = latent.index_select(axis, torch.arange(size + -size % patch).clamp_(max=size - 1))
    frames, height, width = patch_grid(latent.shape, patch_spatial, patch_temporal)
    split = latent.reshape(len(latent), frames, patch_temporal, height, patch_spatial, width, patch_spatial)
    return split.permute(1, 3, 5, 4, 6, 2, 0)


def unpatchify(
    tokens: torch.Tensor, latent_shape: Sequence[int] | torch.Tensor, patch_spatial: int = 2, patch_temporal: int = 1
) -> torch.Tensor:
    """The `[C, T, H, W]` latent of one sample's `[S, ph * pw * pt * C]` tokens. Tokens past its own are ignored."""
    shape = [int(side) for side in latent_shape]
    t, h, w = patch_grid(shape, patch_spatial, patch_temporal)
    pattern = "(t h w) (ph pw pt c) -> c (t pt) (h ph) (w pw)"
    latent = rearrange(tokens[: t * h * w], pattern, t=t, h=h, ph=patch_spatial, pw=patch_spatial, pt=patch_temporal)
    return latent[:, : shape[1], : shape[2], : shape[3]]


@lru_cache(maxsize=64)
def position_ids(grid: tuple[int, int, int]) -> torch.Tensor:
    """`[T * H * W, 3]`: each token's place on the grid. Shared between calls, so not to be changed."""
    return torch.cartesian_prod(*(torch.arange(side) for side in grid))
