"""Receipts: what a stage did for one shard, from which inputs. They, not Dagster, decide what is skipped."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from mm_assets.engine.documents import read_document, read_table, write_document, write_table
from mm_assets.errors import CHOSEN, BadSample
from mm_assets.storage import Storage, StoredFile

_REJECTS = pa.schema([("key", pa.string()), ("reason", pa.string()), ("detail", pa.string())])

SEEN, DECISION = "seen", "decision"
"""Facts of a `WholeStage`: digests of all the shards that it saw, and of what it made of them."""


@dataclass(frozen=True)
class Receipt:
    stage: str
    shard: str
    fingerprint: str
    """Of the stage's settings and of its inputs' digests."""
    digest: str
    """Of the result, as later stages see it."""
    follows: dict[str, str]
    """The digests of the stages just before."""
    files: dict[str, StoredFile]
    rows: int
    reused: int
    encoded: int
    rejected: dict[str, int]
    """Rows that this stage set aside, by reason. The rows themselves are in `files["rejects"]`."""
    examples: list[tuple[str, str, str]]
    """Key, reason and detail of the first few of each reason."""
    retry_after: str | None
    """Where some faults may pass: the token of the plan under which they were tried. Another plan tries again."""
    seconds: float
    timings: dict[str, float]
    worker: str
    facts: dict[str, Any] = field(default_factory=dict)
    """What only this stage has to say."""
    skipped: bool = False
    """True, in memory only, where a call found the shard up to date."""
    plan: str = ""
    """The token of the plan under which it was made."""
    passing: int = 0
    """Rows whose fault may pass."""
    doubts_downloads: bool = False
    """Some downloads did not decode. Another plan fetches them again."""
    catalogued: str = ""
    """Once its part is in the catalog: a digest of the inputs and the tar with which it was put there."""
    published_bytes: int = 0
    """The bytes that its part lost by that."""

    @property
    def bytes(self) -> int:
        """A catalogued part borrows the shard's tar, which does not count."""
        return sum(file.size for role, file in self.files.items() if not (self.catalogued and role == "tar"))

    @property
    def has_faults(self) -> bool:
        return any(reason not in CHOSEN for reason in self.rejected)


def folder_of(stage: str, shard: str) -> str:
    return f"work/{stage}/{shard}"


def receipt_path(stage: str, shard: str) -> str:
    return f"{folder_of(stage, shard)}/receipt.json"


def lock_name(stage: str, shard: str) -> str:
    return f"{stage}.{shard}"


def read_receipt(storage: Storage, stage: str, shard: str) -> Receipt | None:
    return read_document(storage, receipt_path(stage, shard), Receipt)


def write_receipt(storage: Storage, receipt: Receipt) -> None:
    write_document(storage, receipt_path(receipt.stage, receipt.shard), receipt)


def write_rejects(storage: Storage, path: str, rejects: Mapping[str, BadSample]) -> StoredFile:
    records = ({"key": key, "reason": fault.reason, "detail": fault.detail} for key, fault in rejects.items())
    return write_table(storage, path, _REJECTS, records)


def read_rejects(storage: Storage, receipt: Receipt) -> Iterator[dict[str, str]]:
    """The `key`, `reason` and `detail` of each row that the stage set aside."""
    if "rejects" in receipt.files:
        yield from read_table(storage, receipt.files["rejects"])
