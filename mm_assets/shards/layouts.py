"""Which members and JSON fields a sample of each task has."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mm_assets.shards.pickles import dump_bfloat16, dump_halves, load_bfloat16, load_pickle
from mm_assets.shards.sample import Origin, Sample, StoredText
from mm_assets.shards.tensors import bfloat16_to_floats, dump_tensors, floats_to_bfloat16, load_tensors

MAX_MAGNITUDE = 1e3

Bits = NDArray[np.uint16]
Halves = NDArray[np.float16]


def _nemo_files(latent: Bits, text: Halves, more_texts: Halves | None) -> dict[str, bytes]:
    files = {".pth": dump_bfloat16(latent), ".pickle": dump_halves(text if latent.shape[1] == 1 else text[None])}
    return files if more_texts is None else files | {".more_texts.pickle": dump_halves(more_texts)}


def _plain_files(latent: Bits, text: Halves, more_texts: Halves | None) -> dict[str, bytes]:
    more = {} if more_texts is None else {"more_texts": more_texts}
    return {"safetensors": dump_tensors({"latent": latent, "text": text, **more})}


# Each layout's tensor members, and the suffix of its JSON.
LAYOUTS: dict[str, tuple[Callable[[Bits, Halves, Halves | None], dict[str, bytes]], str]] = {
    "nemo": (_nemo_files, ".json"),
    "plain": (_plain_files, "json"),
}


def diffusion_sample(
    layout: str,
    origin: Origin,
    clip: int,
    latent: Bits,
    texts: Sequence[StoredText],
    *,
    width: int,
    height: int,
    num_frames: int,
    framerate: float,
    start: float,
    several_captions: bool,
) -> Sample:
    """`latent` holds bf16 bit patterns, `[C, T, H, W]`.

    `several_captions` is a fact of the whole dataset, so that all its samples have the same members and fields.
    """
    if len(texts) > 1 and not several_captions:
        raise ValueError(f"{origin.key!r} has {len(texts)} captions in a dataset that was declared to have one a row.")
    first = texts[0]
    states = [text.states.astype(np.float16, copy=False) for text in texts]
    shared = {
        "width": width,
        "height": height,
        "num_frames": num_frames,
        "framerate": float(framerate),
        "start": float(start),
        "num_tokens": len(first.states),
        "truncated": bool(first.truncated),
    }
    by_caption = {
        "caption_tokens": [len(text.states) for text in texts],
        "caption_truncated": [bool(text.truncated) for text in texts],
    }
    info = shared | {
        "image_width": width,
        "image_height": height,
        "aesthetic_score": as_score(origin.kept.get("aesthetic_score")),
        "token_offsets": first.offsets,
    }
    more_texts = None
    if several_captions:
        more_texts = np.concatenate([states[0][:0], *states[1:]])
        info |= by_caption
        info |= {"captions": [text.caption for text in texts], "caption_offsets": [text.offsets for text in texts]}
    make_files, json_suffix = LAYOUTS[layout]
    facts = _origin_facts(origin) | shared | by_caption | {"latent_shape": list(latent.shape)}
    files = make_files(latent, states[0], more_texts)
    return Sample(origin.key, clip, first.caption, files, json_suffix, info, facts, origin.kept)


def picture_sample(
    origin: Origin, captions: Sequence[str], jpeg: bytes, hint: bytes | None, *, width: int, height: int
) -> Sample:
    """A sample of the `clip` task, or with a PNG `hint` of the `control` task."""
    files = {"jpg": jpeg, "txt": captions[0].encode()}
    if hint is not None:
        files["png"] = hint
    size = {"width": width, "height": height}
    info = size | {"captions": list(captions)}
    return Sample(origin.key, 0, captions[0], files, "json", info, _origin_facts(origin) | size, origin.kept)


def conversation_sample(origin: Origin, conversation: dict[str, Any], media: Sequence[tuple[str, bytes]]) -> Sample:
    """`media` holds each file's extension and content, in the order of the placeholders."""
    files = {f"{number}.{extension.lower()}": content for number, (extension, content) in enumerate(media)}
    caption = conversation["turns"][0]["text"]
    info = {"conversation": conversation, "files": list(files)}
    facts = _origin_facts(origin) | {"width": origin.source_width, "height": origin.source_height, "files": list(files)}
    return Sample(origin.key, 0, caption, files, "json", info, facts, origin.kept)


def _origin_facts(origin: Origin) -> dict[str, Any]:
    return {
        "media": origin.media,
        "media_digest": origin.media_digest,
        "media_fingerprint": origin.media_fingerprint,
        "source_width": origin.source_width,
        "source_height": origin.source_height,
    }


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
    texts: list[Halves]
    """`[L, D]` for each caption."""
    info: dict[str, Any]

    def fault(self) -> Literal["non_finite", "out_of_range"] | None:
        values = bfloat16_to_floats(self.latent)
        if not (np.isfinite(values).all() and all(np.isfinite(text).all() for text in self.texts)):
            return "non_finite"
        return "out_of_range" if np.abs(values).max() > MAX_MAGNITUDE else None


class NotDiffusion(ValueError):
    """The members are sound, but are not a latent and a text embedding."""


def read_diffusion(files: Mapping[str, bytes]) -> DiffusionSample:
    """Decode either layout, or what NeMo's own script writes. `files` is by suffix, without leading dots."""
    if "pth" in files and "pickle" in files:
        text, latent = load_pickle(files["pickle"]), load_bfloat16(files["pth"])
        more = load_pickle(files["more_texts.pickle"]) if "more_texts.pickle" in files else None
    elif b'"latent"' in files.get("safetensors", b"")[:4096] and "text" in (
        found := load_tensors(files["safetensors"])
    ):
        latent, text, more = found["latent"], found["text"], found.get("more_texts")
        latent = latent if latent.dtype == np.uint16 else floats_to_bfloat16(latent)
        text = bfloat16_to_floats(text) if text.dtype == np.uint16 else text
    else:
        raise NotDiffusion(f"it has no latent and text embedding, only {', '.join(sorted(files))}")
    info = json.loads(files.get("json", b"{}"))
    # NeMo's script keeps the encoder's batch axis.
    latent = latent[0] if latent.ndim == 5 and len(latent) == 1 else latent
    if latent.ndim != 4 or not latent.size:
        raise NotDiffusion(f"its latent is {list(latent.shape)}, and not [C, T, H, W]")
    texts = [_states(text, padded="num_tokens" not in info)]
    if more is not None and len(more):
        texts += np.split(more, np.cumsum(info["caption_tokens"][1:-1], dtype=int))
    return DiffusionSample(latent, texts, info)


def _states(text: Any, padded: bool) -> Halves:
    """An array or tensor, `[L, D]` or `[1, L, D]`, as fp16 `[L, D]`."""
    if hasattr(text, "detach"):
        text = text.detach().float().numpy()
    if not isinstance(text, np.ndarray) or text.ndim not in (2, 3) or (text.ndim == 3 and len(text) != 1):
        raise NotDiffusion("its text embedding is not an array of [L, D] or [1, L, D]")
    text = text[0] if text.ndim == 3 else text
    if padded:
        # NeMo's script pads with zeros to 512 tokens, and does not record the length.
        text = text[: np.flatnonzero(text.any(axis=1)).max(initial=0) + 1]
    with np.errstate(over="ignore"):
        return np.asarray(text, np.float16)
