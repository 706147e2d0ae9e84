"""Whether one sample decodes, is sound, and is what its row of the index says."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mm_assets.picture_formats import picture_format, picture_reader
from mm_assets.shards.layouts import (
    MAX_MAGNITUDE,
    MORE_TENSORS,
    as_score,
    bridge_pickle,
    read_diffusion,
    read_more_tensors,
)
from mm_assets.shards.manifest import Manifest
from mm_assets.shards.pickles import load_pickle, saved_dtype
from mm_assets.shards.sample import member_name
from mm_assets.shards.tensors import as_numbers, dtype_name, load_tensors

Files = Mapping[str, bytes]
Fields = Mapping[str, Any]


class SampleCheck:
    """Remembers the first sample's JSON, because all must have the same fields of the same types."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._types: dict[str, type] | None = None

    def problems(self, files: Files, row: Fields) -> Iterator[str]:
        """Raises whatever a damaged member makes its decoder raise."""
        info = json.loads(files["json"], parse_constant=_refuse) if "json" in files else {}
        if set(files) != (members := self._members(info, row)):
            yield f"it has the members {', '.join(sorted(files))}, in place of {', '.join(sorted(members))}."
            return
        types = {name: type(value) for name, value in info.items()}
        self._types = self._types or types
        if types != self._types or type(None) in types.values():
            yield "its JSON has a null, or other fields or types than the first sample's."
        if row["member"] != member_name(row["key"], row["clip"]):
            yield "its member name is not that of its key."
        for name in dict.fromkeys(("key", "caption", *(name for name in info if row.get(name) is not None))):
            scored = name == "aesthetic_score" and self._manifest.has_latents
            if info.get(name) != (as_score(row[name]) if scored else row[name]):
                yield f"its JSON and the index disagree on `{name}`."
        yield from self._tensor_problems(files, info)
        if self._manifest.has_latents:
            yield from _diffusion_problems(files, row, self._manifest)
        elif "files" in row:
            yield from _conversation_problems(files, info)
        else:
            yield from _picture_problems(files, row)

    def _members(self, info: Fields, row: Fields) -> set[str]:
        manifest = self._manifest
        if not manifest.has_latents:
            members = row.get("files", ["jpg", "txt", "png"] if manifest.has_hints else ["jpg", "txt"])
        elif manifest.layout != "plain":
            members = ["pth", "pickle", "more_texts.pickle"] if "captions" in info else ["pth", "pickle"]
        else:
            members = ["safetensors"]
        return {"json", *members, *([MORE_TENSORS] if manifest.more_tensors else [])}

    def _tensor_problems(self, files: Files, info: Fields) -> Iterator[str]:
        more, listed = read_more_tensors(files), self._manifest.more_tensors
        yield from _list_problems({name: dtype_name(array) for name, array in more.items()}, listed)
        for name, array in more.items():
            if not np.isfinite(as_numbers(array)).all():
                yield f"its tensor `{name}` is not finite."
        if self._manifest.has_latents:
            encoded = {name: dtype for name, dtype in self._manifest.tensors.items() if name not in listed}
            if "captions" in info and "text" in encoded:
                encoded["more_texts"] = encoded["text"]
            yield from _list_problems(_encoded_dtypes(files), encoded)


def _encoded_dtypes(files: Files) -> dict[str, str]:
    """As they are stored: `read_diffusion` converts other types."""
    if "safetensors" in files:
        return {name: dtype_name(array) for name, array in load_tensors(files["safetensors"]).items()}
    pickles = {"text": "pickle", "more_texts": "more_texts.pickle"}
    texts = {name: load_pickle(files[suffix]) for name, suffix in pickles.items() if suffix in files}
    if isinstance(texts["text"], dict):
        texts["text"] = texts["text"]["prompt_embeds"]
    return {"latent": saved_dtype(files["pth"])} | {name: str(text.dtype) for name, text in texts.items()}


def _list_problems(found: Mapping[str, str], listed: Mapping[str, str]) -> Iterator[str]:
    for name in {**listed, **found}:
        if name not in found:
            yield f"it lacks the tensor `{name}`."
        elif name not in listed:
            yield f"it has a tensor `{name}`, which the manifest does not list."
        elif found[name] != listed[name]:
            yield f"its tensor `{name}` is {found[name]}, but the manifest says {listed[name]}."


def _refuse(constant: str) -> None:
    raise ValueError(f"its JSON holds {constant}")


def _diffusion_problems(files: Files, row: Fields, manifest: Manifest) -> Iterator[str]:
    sample = read_diffusion(files)
    if fault := sample.fault():
        yield "it is not finite." if fault == "non_finite" else f"its latent has a magnitude above {MAX_MAGNITUDE:g}."
    if list(sample.latent.shape) != row["latent_shape"]:
        yield f"its latent is {list(sample.latent.shape)}, but the index says {row['latent_shape']}."
    patch = (manifest.models.get("video", {}).get("grid") or {}).get("patch", 2)
    if sample.latent.shape[2] % patch or sample.latent.shape[3] % patch:
        yield "its latent has an odd side."
    tokens = [len(text) for text in sample.texts]
    if tokens != row["caption_tokens"] or tokens[0] != row["num_tokens"]:
        yield f"its embeddings have {tokens} tokens, but the index says {row['caption_tokens']}."
    if manifest.layout == "bridge" and files["pickle"] != bridge_pickle(sample.texts[0], read_more_tensors(files)):
        yield "its .pickle is not its first caption's tensors in the form that Megatron-Bridge reads."


def _picture_problems(files: Files, row: Fields) -> Iterator[str]:
    if files["txt"].decode() != row["caption"]:
        yield "its .txt is not the index's caption."
    for suffix in sorted(files.keys() & {"jpg", "png"}):
        if (size := _decoded_size(files[suffix])) is None:
            yield f"its .{suffix} is not a picture."
        elif size != (row["width"], row["height"]):
            yield f"its .{suffix} is {size[0]}×{size[1]}, but the index says {row['width']}×{row['height']}."


def _conversation_problems(files: Files, info: Fields) -> Iterator[str]:
    conversation = info["conversation"]
    if not any(
        turn["role"] == "assistant" and (turn["text"] or "tool_calls" in turn) for turn in conversation["turns"]
    ):
        yield "its conversation has no answer."
    if len(conversation["media"]) != len(info["files"]):
        yield f"its conversation has {len(conversation['media'])} placeholders for {len(info['files'])} files."
    for suffix in info["files"]:
        if _decoded_size(files[suffix]) is None and not _has_a_frame(files[suffix]):
            yield f"its .{suffix} is neither a picture nor a video."


def _decoded_size(data: bytes) -> tuple[int, int] | None:
    """None for what is not a picture."""
    if not (kind := picture_format(data[:64])):
        return None
    try:
        picture = picture_reader(kind)(io.BytesIO(data), "")
    except SyntaxError:  # Pillow's word for a header that it cannot parse.
        return None
    size = picture.size
    # At an eighth of its size a JPEG is still read to its last byte.
    picture.draft(None, (1, 1))
    picture.load()
    return size


def _has_a_frame(data: bytes) -> bool:
    import av

    try:
        # A playlist in the place of a video must not make FFmpeg open what it lists.
        with av.open(io.BytesIO(data), "r", options={"protocol_whitelist": "none"}) as container:
            return bool(container.streams.video) and next(container.decode(video=0), None) is not None
    except av.FFmpegError:
        return False
