"""Which members hold a sample's tensors, in each layout."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mm_assets.shards.pickles import dump_bfloat16, dump_halves, dump_torch_halves, load_bfloat16, load_pickle
from mm_assets.shards.sample import Sample
from mm_assets.shards.tensors import (
    BFLOAT16,
    as_numbers,
    bfloat16_to_floats,
    dump_tensors,
    floats_to_bfloat16,
    load_tensors,
)

MAX_MAGNITUDE = 1e3
# What the encoders make. Trainers look for these in members that each layout fixes.
ENCODED = ("latent", "text", "more_texts")
# The member with all other tensors.
MORE_TENSORS = "more_tensors.safetensors"
POOLED = "pooled_prompt_embeds"
# What a pipeline's `encode_prompt` gives beside the states. Each is `[N, ...]`, for a sample's N captions.
PROMPT_TENSORS = (POOLED, "prompt_attention_mask", "prompt_embeds_mask")
LOG_VARIANCE = "latent_log_variance"
_NOT_MEDIA = ("json", "txt", "pth", "pickle", "safetensors")

Bits = NDArray[np.uint16]
Tensors = Mapping[str, NDArray[Any]]


def _nemo_members(encoded: Tensors, more: Tensors) -> dict[str, bytes]:
    latent, text = encoded["latent"].view(np.uint16), encoded["text"]
    members = {"pth": dump_bfloat16(latent), "pickle": dump_halves(text if latent.shape[1] == 1 else text[None])}
    return members | _more_texts_member(encoded)


def _bridge_members(encoded: Tensors, more: Tensors) -> dict[str, bytes]:
    """A sample with a pooled embedding is FLUX's, whose latent has no time axis. Any other is Wan's."""
    latent = encoded["latent"].view(np.uint16)
    pth = dump_bfloat16(latent.squeeze(1) if POOLED in more else latent)
    return {"pth": pth, "pickle": bridge_pickle(encoded["text"], more)} | _more_texts_member(encoded)


def bridge_pickle(text: NDArray[Any], more: Tensors) -> bytes:
    """The first caption as Megatron-Bridge takes it. The pooled embeddings of all captions stay in `more` too."""
    return dump_torch_halves({"prompt_embeds": text, POOLED: more[POOLED][0]} if POOLED in more else text)


def _more_texts_member(encoded: Tensors) -> dict[str, bytes]:
    return {"more_texts.pickle": dump_halves(encoded["more_texts"])} if "more_texts" in encoded else {}


def _plain_members(encoded: Tensors, more: Tensors) -> dict[str, bytes]:
    return {"safetensors": dump_tensors(encoded)}


# Each layout's members for the encoded tensors, and the dots between a sample's name and a suffix.
_LAYOUTS: dict[str, tuple[Callable[[Tensors, Tensors], dict[str, bytes]], str]] = {
    "nemo": (_nemo_members, ".."),
    "plain": (_plain_members, "."),
    "bridge": (_bridge_members, "."),
}


def sample_members(sample: Sample, info: bytes, layout: str) -> dict[str, bytes]:
    """Each member's content, in the tar's order, by what follows the sample's name: `.jpg`, `..pth`."""
    encoded_members, dots = _LAYOUTS[layout]
    members, more = dict(sample.files), dict(sample.tensors)
    if "latent" in more and more["latent"].dtype == BFLOAT16:
        encoded = {name: more.pop(name) for name in ENCODED if name in more}
        members |= encoded_members(encoded, more)
    if more:
        # With the widest types first, every tensor is aligned.
        members[MORE_TENSORS] = dump_tensors(dict(sorted(more.items(), key=lambda item: (-item[1].itemsize, item[0]))))
    return {dots + suffix: content for suffix, content in (members | {"json": info}).items()}


def media_suffixes(files: Mapping[str, bytes]) -> list[str]:
    """Which of a sample's members are pictures or videos."""
    return [suffix for suffix in files if suffix.rpartition(".")[2] not in _NOT_MEDIA]


def read_more_tensors(files: Mapping[str, bytes]) -> dict[str, NDArray[Any]]:
    """All tensors but the latent and the captions' states. `files` is by suffix, without leading dots."""
    return load_tensors(files[MORE_TENSORS]) if MORE_TENSORS in files else {}


def as_score(value: Any) -> float:
    """An aesthetic score; 0.0 where it is unknown."""
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return score if math.isfinite(score) else 0.0


@dataclass(frozen=True)
class DiffusionSample:
    latent: Bits
    """bf16 bit patterns, `[C, T, H, W]`."""
    texts: list[NDArray[Any]]
    """`[L, D]` for each caption: fp16, or `BFLOAT16` from a decoder language model."""
    info: dict[str, Any]

    def fault(self) -> Literal["non_finite", "out_of_range"] | None:
        values = bfloat16_to_floats(self.latent)
        if not (np.isfinite(values).all() and all(np.isfinite(as_numbers(text)).all() for text in self.texts)):
            return "non_finite"
        return "out_of_range" if np.abs(values).max() > MAX_MAGNITUDE else None


class NotDiffusion(ValueError):
    """The members are sound, but are not a latent and a text embedding."""


def read_diffusion(files: Mapping[str, bytes]) -> DiffusionSample:
    """Decode any layout, or what NeMo's own script writes. `files` is by suffix, without leading dots."""
    if "pth" in files and "pickle" in files:
        text, latent = load_pickle(files["pickle"]), load_bfloat16(files["pth"])
        more = load_pickle(files["more_texts.pickle"]) if "more_texts.pickle" in files else None
    elif b'"latent"' in files.get("safetensors", b"")[:4096] and "text" in (
        found := load_tensors(files["safetensors"])
    ):
        latent, text, more = found["latent"], found["text"], found.get("more_texts")
        if not all(array.dtype == BFLOAT16 or array.dtype.kind == "f" for array in (latent, text)):
            raise NotDiffusion("its latent or text embedding does not hold floating-point numbers")
        latent = latent.view(np.uint16) if latent.dtype == BFLOAT16 else floats_to_bfloat16(latent)
    else:
        raise NotDiffusion(f"it has no latent and text embedding, only {', '.join(sorted(files))}")
    info = json.loads(files.get("json", b"{}"))
    # FLUX in layout `bridge`. Others' samples of that form would lose their pooled embedding here.
    if isinstance(text, dict) and latent.ndim == 3 and "num_tokens" in info:
        latent, text = latent[:, None], text.get("prompt_embeds")
    # NeMo's script keeps the encoder's batch axis.
    latent = latent[0] if latent.ndim == 5 and len(latent) == 1 else latent
    if latent.ndim != 4 or not latent.size:
        raise NotDiffusion(f"its latent is {list(latent.shape)}, and not [C, T, H, W]")
    texts = [_states(text, padded="num_tokens" not in info)]
    if more is not None and len(more):
        texts += np.split(more, np.cumsum(info["caption_tokens"][1:-1], dtype=int))
    return DiffusionSample(latent, texts, info)


def _states(text: Any, padded: bool) -> NDArray[Any]:
    """An array or tensor, `[L, D]` or `[1, L, D]`, as fp16 `[L, D]`. Our bf16 states stay: they may overflow fp16."""
    if hasattr(text, "detach"):
        text = text.detach().float().numpy()
    if not isinstance(text, np.ndarray) or text.ndim not in (2, 3) or (text.ndim == 3 and len(text) != 1):
        raise NotDiffusion("its text embedding is not an array of [L, D] or [1, L, D]")
    states: NDArray[Any] = text[0] if text.ndim == 3 else text
    if states.dtype == BFLOAT16 and not padded:
        return states
    text = as_numbers(states)
    if padded:
        # NeMo's script pads with zeros to 512 tokens, and does not record the length.
        text = text[: np.flatnonzero(text.any(axis=1)).max(initial=0) + 1]
    with np.errstate(over="ignore"):
        return np.asarray(text, np.float16)
