"""The columns of `index.parquet` and `rejects.parquet`."""

from __future__ import annotations

from collections.abc import Collection

import pyarrow as pa

_EVERY_TASK = {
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
_BY_TASK = {
    "diffusion": {
        "num_frames": pa.int32(),
        "framerate": pa.float64(),
        "start": pa.float64(),
        "latent_shape": pa.list_(pa.int32()),
        "num_tokens": pa.int32(),
        "truncated": pa.bool_(),
        "caption_tokens": pa.list_(pa.int32()),
        "caption_truncated": pa.list_(pa.bool_()),
    },
    "conversation": {"files": pa.list_(pa.string())},
}
INDEX_TYPES = _EVERY_TASK | {name: kind for columns in _BY_TASK.values() for name, kind in columns.items()}
KEPT_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "str": pa.string()}
REJECTS = pa.schema({"key": pa.string(), "row": pa.int64(), "reason": pa.string(), "detail": pa.string()})

_ONLY_IN_JSON = ("image_width", "image_height", "token_offsets", "captions", "caption_offsets", "conversation")


def index_types(task: str | None) -> dict[str, pa.DataType]:
    """A task's own columns; without a task, those that all have."""
    return _EVERY_TASK | _BY_TASK.get(task or "", {})


def kept_names(columns: Collection[str]) -> dict[str, str]:
    """What each kept column is published as: `source_` goes before a name that any task uses itself."""
    ours = {*INDEX_TYPES, *_ONLY_IN_JSON}
    names: dict[str, str] = {}
    for column in columns:
        name = column
        while name in ours or name in names.values() or (name != column and name in columns):
            name = f"source_{name}"
        names[column] = name
    return names
