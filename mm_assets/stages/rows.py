"""A row on its way through the stages, and its Parquet form."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mm_assets.sources.keys import media_name
from mm_assets.stages.documents import read_table, write_table
from mm_assets.storage import Storage, StoredFile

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
class Row:
    key: str
    media: list[MediaRef]
    texts: list[str]
    columns: dict[str, Any]
    span: tuple[float, float | None] | None
    conversation: dict[str, Any] | None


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
