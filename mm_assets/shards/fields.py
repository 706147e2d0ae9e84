"""What each stage adds to a sample, in any order: JSON fields, columns of the index, media and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_assets.shards.columns import score_column
from mm_assets.shards.layouts import as_score
from mm_assets.shards.sample import Sample, StoredText
from mm_assets.shards.tensors import BFLOAT16


def add_origin(sample: Sample, media: str, media_digest: str) -> None:
    """`media` is the public name of the source file."""
    sample.facts |= {"media": media, "media_digest": media_digest}


def add_texts(sample: Sample, texts: Sequence[StoredText], several_captions: bool) -> None:
    """`several_captions` is a fact of the whole dataset, so that all its samples have the same members and fields."""
    if len(texts) > 1 and not several_captions:
        raise ValueError(f"{sample.key!r} has {len(texts)} captions in a dataset that was declared to have one a row.")
    first = texts[0]
    states = [text.states if text.states.dtype == BFLOAT16 else np.asarray(text.states, np.float16) for text in texts]
    of_first = {"num_tokens": len(first.states), "truncated": bool(first.truncated)}
    of_each = {
        "caption_tokens": [len(text.states) for text in texts],
        "caption_truncated": [bool(text.truncated) for text in texts],
    }
    sample.caption = first.caption
    sample.info |= of_first | {"token_offsets": first.offsets}
    sample.facts |= of_first | of_each
    sample.tensors["text"] = states[0]
    sample.tensors |= {name: np.stack([text.beside[name] for text in texts]) for name in first.beside}
    if several_captions:
        sample.info |= of_each
        sample.info["captions"] = [text.caption for text in texts]
        sample.info["caption_offsets"] = [text.offsets for text in texts]
        sample.tensors["more_texts"] = np.concatenate([states[0][:0], *states[1:]])


def add_latent(
    sample: Sample,
    bits: NDArray[np.uint16],
    *,
    clip: int,
    result: str,
    source: Sequence[int],
    width: int,
    height: int,
    num_frames: int,
    framerate: float,
    start: float,
) -> None:
    """`bits` holds bf16 bit patterns, `[C, T, H, W]`. The aesthetic score is taken from `sample.kept`."""
    pixels = {
        "width": width,
        "height": height,
        "num_frames": num_frames,
        "framerate": float(framerate),
        "start": float(start),
    }
    score = as_score(sample.kept.get(score_column(sample.kept) or ""))
    sample.clip = clip
    sample.info |= pixels | {"image_width": width, "image_height": height, "aesthetic_score": score}
    sample.facts |= _result_facts(result, source) | pixels | {"latent_shape": list(bits.shape)}
    sample.tensors["latent"] = bits.view(BFLOAT16)


def add_picture(
    sample: Sample,
    captions: Sequence[str],
    jpeg: bytes,
    hint: bytes | None,
    *,
    result: str,
    source: Sequence[int],
    width: int,
    height: int,
) -> None:
    """`hint` is a PNG."""
    size = {"width": width, "height": height}
    sample.caption = captions[0]
    sample.info |= size | {"captions": list(captions)}
    sample.facts |= _result_facts(result, source) | size
    sample.files |= {"jpg": jpeg, "txt": captions[0].encode()}
    if hint is not None:
        sample.files["png"] = hint


def add_conversation(
    sample: Sample,
    conversation: dict[str, Any],
    media: Sequence[tuple[str, bytes]],
    *,
    result: str,
    source: Sequence[int],
) -> None:
    """`media` holds each file's extension and content, in the order of the placeholders."""
    files = {f"{number}.{extension.lower()}": content for number, (extension, content) in enumerate(media)}
    sample.caption = conversation["turns"][0]["text"]
    sample.info |= {"conversation": conversation, "files": list(files)}
    sample.facts |= _result_facts(result, source) | {"width": source[0], "height": source[1], "files": list(files)}
    sample.files |= files


def _result_facts(result: str, source: Sequence[int]) -> dict[str, Any]:
    """`result` is the fingerprint of what is stored, and `source` the width and height of the source file."""
    return {"media_fingerprint": result, "source_width": source[0], "source_height": source[1]}
