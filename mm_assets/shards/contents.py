"""The results that a sample holds, as the bytes in which the stages keep them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_assets.shards.layouts import media_suffixes, read_diffusion, read_more_tensors


def text_bytes(states: NDArray[Any], offsets: Sequence[Sequence[int]]) -> bytes:
    """`[L, D]` fp16 states, then `[L, 2]` int32 character offsets."""
    return states.astype("<f2").tobytes() + np.array(offsets, "<i4").tobytes()


def contents(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """`latent`, `text N`, `picture` (a JPEG, then its hint), `tensor NAME`, and each media member by its suffix."""
    found = {suffix: files[suffix] for suffix in media_suffixes(files)}
    if "jpg" in files:
        found["picture"] = files["jpg"] + files.get("png", b"")
    if "pth" in files or "safetensors" in files:
        sample = read_diffusion(files)
        offsets = sample.info.get("caption_offsets") or [sample.info["token_offsets"]]
        found["latent"] = sample.latent.tobytes()
        found |= {f"text {n}": text_bytes(*text) for n, text in enumerate(zip(sample.texts, offsets, strict=True))}
    return found | {f"tensor {name}": array.tobytes() for name, array in read_more_tensors(files).items()}
