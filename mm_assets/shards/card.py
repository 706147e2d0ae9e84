"""The dataset card, whose front matter tells Hugging Face `datasets` how to open the shards."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from mm_assets.shards.layouts import MORE_TENSORS, POOLED
from mm_assets.shards.manifest import Manifest
from mm_assets.shards.names import origin_of

_DTYPES = {bool: "bool", int: "int64", float: "float64", str: "string"}
_PICTURES = ("jpg", "png", "webp", "gif", "bmp", "tiff")
_LATENT_MEMBERS = {
    "nemo": "`NAME..pth` (bf16 latent, `[C, T, H, W]`), `NAME..pickle` (fp16 text embedding) and `NAME..json`",
    "plain": "`NAME.safetensors` (bf16 `latent`, `[C, T, H, W]`, and fp16 `text`, `[L, D]`) and `NAME.json`",
    "bridge": "`NAME.pth` (bf16 latent, `[C, T, H, W]`), `NAME.pickle` (fp16 text embedding, `[L, D]`) and `NAME.json`",
}
_BRIDGE_FLUX_MEMBERS = (
    f"`NAME.pth` (bf16 latent, `[C, H, W]`), `NAME.pickle` (fp16 `prompt_embeds` and `{POOLED}`) and `NAME.json`"
)


def dataset_card(manifest: Manifest, info: Mapping[str, Any], suffixes: Sequence[str]) -> str:
    """`info` is one sample's JSON, and `suffixes` are those of all the media of conversations."""
    data_files = [{"split": split, "path": f"{split}-*.tar"} for split in manifest.splits]
    front: dict[str, Any] = {
        "pretty_name": manifest.name,
        "tags": ["webdataset", "mm-assets"],
        "configs": [{"config_name": "default", "data_files": data_files}],
    }
    if "conversation" in info:
        members = [*suffixes, MORE_TENSORS] if manifest.more_tensors else suffixes
        front["dataset_info"] = {"features": _conversation_features(info, members)}
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {manifest.name}",
        f"Version {manifest.version} of a `{manifest.task}` dataset in WebDataset shards, built by mm-assets. "
        f"Of the source's {manifest.rows:,} rows, {manifest.packed:,} are packed and {manifest.rejected:,} set aside.",
        _table("split", "samples", manifest.splits),
        f"A sample is {_members(manifest, info)}. "
        "`index.parquet` lists the samples, and `manifest.json` has each file's SHA-256.",
        '```python\nfrom mm_assets.training import open_dataset\n\nsamples = open_dataset("path/to/this/folder")\n```',
    ]
    for column, model in manifest.labellers.items():
        name = re.sub(r"[`\s]+", " ", model)
        sections.append(
            f"The captions in `{column}` are model-labelled, by `{name}`, where the source had none. "
            f"`{origin_of(column)}` marks each one."
        )
    if manifest.more_tensors:
        tensors = ", ".join(f"`{name}` ({dtype})" for name, dtype in manifest.more_tensors.items())
        member = f"NAME{'..' if manifest.layout == 'nemo' else '.'}{MORE_TENSORS}"
        sections.append(f"Each sample also has `{member}`, which holds {tensors}.")
    if manifest.longest_sequence:
        sections.append(
            f"The longest sequence has {manifest.longest_sequence:,} tokens at patches of 2×2×1. "
            f"Captions cut to the text encoder's limit: {manifest.truncated:,}."
        )
    if manifest.rejected:
        reasons = _table("reason", "rows", manifest.rejected_by_reason)
        sections += ["## Set aside", "`rejects.parquet` names each row and says why.", reasons]
    if manifest.rejected_clips:
        reasons = _table("reason", "clips", manifest.rejected_clips)
        sections += ["## Clips left out", "`rejected_clips.parquet` names each clip and says why.", reasons]
    if manifest.models:
        sections += ["## Models", _code_block(manifest.models)]
    sections += ["## Recipe", _code_block(manifest.recipe)]
    return "\n\n".join(sections) + "\n"


def _members(manifest: Manifest, info: Mapping[str, Any]) -> str:
    if manifest.has_latents:
        is_flux = manifest.layout == "bridge" and POOLED in manifest.tensors
        return _BRIDGE_FLUX_MEMBERS if is_flux else _LATENT_MEMBERS[manifest.layout]
    if "conversation" in info:
        return "`NAME.json`, which holds the conversation, and its media as `NAME.0.jpg`, `NAME.1.mp4` and so on"
    return f"`NAME.jpg`, {'its hint `NAME.png`, ' if manifest.has_hints else ''}`NAME.txt` and `NAME.json`"


def _conversation_features(info: Mapping[str, Any], suffixes: Sequence[str]) -> list[dict[str, Any]]:
    """The columns of a conversation dataset, from one sample's JSON and the suffixes of all other members.

    `datasets` would guess them from the first five samples, which fails where these differ in their media.
    """
    media = [{"name": name, "dtype": "image" if name.endswith(_PICTURES) else "binary"} for name in suffixes]
    names = [{"name": name, "dtype": "string"} for name in ("__key__", "__url__")]
    return [{"name": "json", **_feature(info)}, *media, *names]


def _feature(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {"struct": [{"name": name, **_feature(item)} for name, item in value.items()]}
    if isinstance(value, list):
        # The lists that can be empty hold text.
        inner = _feature(value[0] if value else "")
        return {"list": inner.get("dtype") or inner.get("struct") or inner}
    return {"dtype": _DTYPES[type(value)]}


def _table(name: str, unit: str, counts: Mapping[str, int]) -> str:
    rows = (f"| `{label}` | {count:,} |" for label, count in counts.items())
    return "\n".join((f"| {name} | {unit} |", "| --- | ---: |", *rows))


def _code_block(data: Mapping[str, Any]) -> str:
    """The user's own words appear only here, behind a fence longer than any run of backticks in them."""
    text = yaml.safe_dump(dict(data), sort_keys=False, allow_unicode=True)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 3)
    return f"{fence}yaml\n{text}{fence}"
