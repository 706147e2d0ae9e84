"""The benchmarks' models: real architectures with random weights, which do not change the time, and a light encoder."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from torch.nn import functional as F

from benchmarks.timing import WORK

VAES = {"Cosmos": "AutoencoderKLCosmos", "Wan": "AutoencoderKLWan"}


class _Pooling(torch.nn.Module):
    """Has the shapes of Cosmos CV4x8x8, and next to no work."""

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        batch, _, frames, height, width = pixels.shape
        small = F.avg_pool2d(pixels.flatten(0, 1), 8).view(batch, 3, frames, height // 8, width // 8)
        later = small[:, :, 1:].unflatten(2, ((frames - 1) // 4, 4)).mean(dim=3)
        return torch.cat([small[:, :, :1], later], dim=2).repeat(1, 6, 1, 1, 1)[:, :16]


def light_encoder() -> Path:
    """TorchScript, in a folder like NVIDIA's."""
    folder = WORK / "models" / "light-CV4x8x8"
    if not (folder / "encoder.jit").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"):
            torch.jit.script(_Pooling()).save(folder / "encoder.jit")
    return folder


def vae(name: str) -> Path:
    """Wan 2.1's, or Cosmos CV8x8x8."""
    folder = WORK / "models" / name
    if not (folder / "config.json").exists():
        import diffusers

        torch.manual_seed(0)
        getattr(diffusers, VAES[name])().save_pretrained(folder)
    return folder


def t5_small() -> Path:
    """The real one, as a folder, so that no side of a benchmark asks the hub."""
    from huggingface_hub import hf_hub_download

    folder = WORK / "models" / "t5-small"
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        if not (folder / name).exists():
            hf_hub_download("google-t5/t5-small", name, local_dir=folder)
    return folder
