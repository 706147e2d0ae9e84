"""A row on its way through the stages, and its Parquet form."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from mm_assets.engine.documents import read_table, write_table
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.sources.files import is_http
from mm_assets.sources.formats import READERS
from mm_assets.sources.keys import media_name
from mm_assets.sources.suffixes import suffix_of
from mm_assets.storage import Storage, StoredFile
from mm_assets.urls import is_url

_MEDIA = pa.struct([("typed", pa.string()), ("signature", pa.string()), ("digest", pa.string())])
_SCHEMA = pa.schema(
    [
        ("key", pa.string()),
        ("media", pa.list_(_MEDIA)),
        ("texts", pa.list_(pa.string())),
        ("columns", pa.string()),
        ("span", pa.list_(pa.float64())),
        ("conversation", pa.string()),
    ]
)


@dataclass(frozen=True, slots=True)
class MediaRef:
    typed: str
    """The path or URL in the table; empty for bytes that the table itself holds."""
    signature: str
    """What the plan saw of the file, by which it notices a change."""
    digest: str
    """SHA-256 of the content; empty until `raw_parquet` has read it."""

    @property
    def name(self) -> str:
        """What may be published."""
        return media_name(self.typed, self.digest)


@dataclass(frozen=True, slots=True)
class StoredArray:
    """An array that stays on the disk until it is needed, since a shard's may not fit in memory together."""

    digest: str
    read: Callable[[], NDArray[Any]]
    pixels: int = 0
    """Of the media that it was made from."""


@dataclass(frozen=True, slots=True)
class Row:
    key: str
    media: list[MediaRef]
    texts: list[str]
    """Its captions."""
    columns: dict[str, Any]
    """The source's cells that the recipe names, and the values that have been made so far."""
    span: tuple[float, float | None] | None
    conversation: dict[str, Any] | None
    arrays: dict[str, StoredArray] = field(default_factory=dict)
    clip: int | None = None
    """Its number, where the row is one clip of a row of the source. `key` is then a `clip_key`."""

    @property
    def source_key(self) -> str:
        return self.key if self.clip is None else self.key.removesuffix(clip_key("", self.clip))


def clip_key(key: str, clip: int) -> str:
    return f"{key} [clip {clip}]"


def rows_digest(rows: list[Row]) -> str:
    """Signatures stay out of it, so a file that was only touched starts no later stage."""
    return fingerprint(
        [
            (row.key, [(ref.name, ref.digest) for ref in row.media], row.texts, row.columns, row.span, row.conversation)
            for row in rows
        ]
    )


def source_fingerprint(recipe: Recipe, ref: MediaRef) -> str:
    """Stands for a file as the plan saw it. While it is the same, the file is not read again."""
    # A signature tells one root's file from another's. Without one, only the recipe's own words do.
    root = None if ref.signature or is_url(ref.typed) else recipe.source.root or _folder_named(recipe.source.path)
    return fingerprint(ref.typed, ref.signature, root)


def is_doubtful(recipe: Recipe, row: Row, reason: str) -> bool:
    """Whether a row's fault may be its server's, which can send an error page or half a file as if it were whole."""
    under_url = is_http(recipe.source.root or recipe.source.path)
    return reason == "unreadable" and any(ref.typed and (under_url or is_http(ref.typed.strip())) for ref in row.media)


def _folder_named(source: str) -> str:
    """A table may be renamed within its folder. Any other source may be a folder itself."""
    folder, _, name = (source.partition("?")[0] if is_url(source) else source).rpartition("/")
    return folder if suffix_of(name.lower().removesuffix(".gz")) in READERS else source


def write_rows(storage: Storage, path: str, rows: Iterable[Row]) -> StoredFile:
    records = (
        {
            "key": row.key,
            "media": [{"typed": ref.typed, "signature": ref.signature, "digest": ref.digest} for ref in row.media],
            "texts": row.texts,
            "columns": json.dumps(row.columns) if row.columns else None,
            "span": row.span,
            "conversation": json.dumps(row.conversation) if row.conversation else None,
        }
        for row in rows
    )
    return write_table(storage, path, _SCHEMA, records)


def load_rows(storage: Storage, file: StoredFile) -> list[Row]:
    return [
        Row(
            record["key"],
            [MediaRef(**ref) for ref in record["media"]],
            record["texts"],
            json.loads(record["columns"]) if record["columns"] else {},
            tuple(record["span"]) if record["span"] else None,
            json.loads(record["conversation"]) if record["conversation"] else None,
        )
        for record in read_table(storage, file)
    ]
