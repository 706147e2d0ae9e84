"""The results that a sample holds, as the bytes in which the stages keep them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_assets.shards.layouts import LOG_VARIANCE, PROMPT_TENSORS, media_suffixes, read_diffusion, read_more_tensors


def text_bytes(states: NDArray[Any], offsets: Sequence[Sequence[int]], beside: Iterable[NDArray[Any]] = ()) -> bytes:
    """`[L, D]` states, then `[L, 2]` int32 character offsets if there are any, then the other tensors of a prompt."""
    return b"".join(array.tobytes() for array in (states, np.array(offsets, "<i4"), *beside))


def contents(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """By kind: each media member by its suffix, `picture` (a JPEG, then its hint), `tensor NAME`, `latent`,
    `posterior` (the latent, then its log-variance), `text N` and `prompt N` (with the prompt's other tensors)."""
    found, more = {suffix: files[suffix] for suffix in media_suffixes(files)}, read_more_tensors(files)
    if "jpg" in files:
        found["picture"] = files["jpg"] + files.get("png", b"")
    if "pth" in files or "safetensors" in files:
        sample = read_diffusion(files)
        offsets = sample.info.get("caption_offsets") or [sample.info["token_offsets"]]
        found["latent"] = sample.latent.tobytes()
        if LOG_VARIANCE in more:
            found["posterior"] = found["latent"] + more[LOG_VARIANCE].tobytes()
        # In a recipe without `model`, a column of any shape may have one of these names.
        beside = [more[name] for name in PROMPT_TENSORS if name in more and more[name].shape[:1] == (len(offsets),)]
        for number, text in enumerate(zip(sample.texts, offsets, strict=True)):
            found[f"text {number}"] = text_bytes(*text)
            if beside:
                found[f"prompt {number}"] = text_bytes(*text, (each[number] for each in beside))
    return found | {f"tensor {name}": array.tobytes() for name, array in more.items()}
