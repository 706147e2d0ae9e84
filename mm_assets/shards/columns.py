"""The columns of `index.parquet` and `rejects.parquet`, and the fields of a sample's JSON."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

COMMON_TYPES = {
    "key": pa.string(),
    "member": pa.string(),
    "split": pa.string(),
    "shard": pa.string(),
    "clip": pa.int32(),
    "caption": pa.string(),
    "offset": pa.int64(),
    "size": pa.int64(),
    "media": pa.string(),
    "media_digest": pa.string(),
    "media_fingerprint": pa.string(),
    "source_width": pa.int32(),
    "source_height": pa.int32(),
    "width": pa.int32(),
    "height": pa.int32(),
}
LATENT_TYPES = {
    "num_frames": pa.int32(),
    "framerate": pa.float64(),
    "start": pa.float64(),
    "latent_shape": pa.list_(pa.int32()),
    "num_tokens": pa.int32(),
    "truncated": pa.bool_(),
    "caption_tokens": pa.list_(pa.int32()),
    "caption_truncated": pa.list_(pa.bool_()),
}
INDEX_TYPES = COMMON_TYPES | LATENT_TYPES | {"files": pa.list_(pa.string())}
KEPT_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "str": pa.string()}
REJECTS = pa.schema({"key": pa.string(), "row": pa.int64(), "reason": pa.string(), "detail": pa.string()})
CLIPS = pa.schema(
    {"key": pa.string(), "clip": pa.int32(), "start": pa.float64(), "end": pa.float64()}
    | {"reason": pa.string(), "detail": pa.string()}
)
"""Of `rejected_clips.parquet`. A picture has no `start` and `end`."""

# In the order in which they are written, after the key, caption and clip and before the kept columns.
JSON_FIELDS = (
    "width",
    "height",
    "num_frames",
    "framerate",
    "start",
    "num_tokens",
    "truncated",
    "image_width",
    "image_height",
    "aesthetic_score",
    "token_offsets",
    "caption_tokens",
    "caption_truncated",
    "captions",
    "caption_offsets",
    "conversation",
    "files",
)
# The aesthetic score is a kept column itself.
OWN_NAMES = {*INDEX_TYPES, *JSON_FIELDS} - {"aesthetic_score"}

_TURN = {"role": "", "text": "", "label": ""}
_CALLS = {"tool_calls": [{"id": "", "name": "", "arguments": ""}], "tool_call_id": "", "name": ""}
FULL_CONVERSATION = {
    "system": "",
    "turns": [_TURN | {"weight": 0, "parts": [{"type": "", "text": ""}]} | _CALLS],
    "media": [""],
    "tools": "",
}
"""Every field that a conversation can have. `datasets` drops those that the card does not declare."""
OPTIONAL_FIELDS = {b"mm-assets": b"optional conversation fields"}
"""The metadata of an index in which some conversation has more than the fields that all have."""


def has_optional_fields(conversation: Mapping[str, Any]) -> bool:
    return "tools" in conversation or any(len(turn) > len(_TURN) for turn in conversation["turns"])


def kept_names(columns: Collection[str]) -> dict[str, str]:
    """What each kept column is published as: `source_` goes before a name that any task uses itself."""
    names: dict[str, str] = {}
    for column in columns:
        name = column
        while name in OWN_NAMES or name in names.values() or (name != column and name in columns):
            name = f"source_{name}"
        names[column] = name
    return names


def score_column(columns: Collection[str]) -> str | None:
    """The kept column that is the aesthetic score, however the source spells it."""
    if "aesthetic_score" in columns:
        return "aesthetic_score"
    return min(
        (name for name in columns if re.fullmatch(r"(?i)\W*aes(thetics?)?[\s_-]*(score)?\W*", name)), default=None
    )
