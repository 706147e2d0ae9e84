"""A sample's members, decoded. Nothing in them can run code."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from mm_assets.picture_formats import EXTENSIONS
from mm_assets.shards.layouts import DiffusionSample, NotDiffusion, read_diffusion
from mm_assets.shards.pickles import load_pickle, load_torch
from mm_assets.shards.tensors import BFLOAT16
from mm_assets.training.more_tensors import as_tensor


def _picture(data: bytes) -> Image.Image:
    picture = Image.open(io.BytesIO(data), formats=[name for name in EXTENSIONS if name in Image.OPEN])
    picture.load()
    return picture


def _safetensors(data: bytes) -> Any:
    from safetensors.torch import load

    return load(data)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "avif"), _picture),
    **dict.fromkeys(("txt", "text"), lambda data: data.decode(errors="replace")),
    **dict.fromkeys(("pickle", "pkl", "pyd"), load_pickle),
    **dict.fromkeys(("pth", "pt"), load_torch),
    "json": json.loads,
    "cls": int,
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "safetensors": _safetensors,
}


def decode_sample(key: str, files: Mapping[str, bytes]) -> dict[str, Any]:
    """Members by suffix; one of an unknown kind, such as a video, stays bytes."""
    try:
        sample = decode_diffusion(read_diffusion(files))
    except NotDiffusion:
        sample = {name: _DECODERS.get(name.rpartition(".")[2], bytes)(data) for name, data in files.items()}
    info = sample.setdefault("json", {})
    caption = info.get("caption") if isinstance(info, dict) else None
    if "txt" in files:
        caption = files["txt"].decode(errors="replace")
    sample["key"], sample["caption"] = key, caption if isinstance(caption, str) else ""
    return sample


def decode_diffusion(found: DiffusionSample) -> dict[str, Any]:
    """`latent` is bf16 `[C, T, H, W]`; `text`, and each of `texts`, fp16 or bf16 `[L, D]`."""
    texts = [as_tensor(text) for text in found.texts]
    return {
        "json": found.info,
        "latent": as_tensor(found.latent.view(BFLOAT16)),
        "text": texts[0],
        "texts": texts,
        "num_tokens": len(found.texts[0]),
        "truncated": found.info.get("truncated", False),
        "token_offsets": found.info.get("token_offsets", []),
    }
