"""What the last publishing did, by which a build knows that it has nothing to do."""

from __future__ import annotations

from dataclasses import dataclass, field

from mm_assets.engine.documents import across, read_document, write_document
from mm_assets.engine.versions import version_numbers
from mm_assets.fingerprints import fingerprint
from mm_assets.storage import Stat, Storage

RECORD = "work/dataset/receipt.json"


@dataclass(frozen=True)
class Record:
    fingerprint: str
    version: int
    """The version that holds what was built. After a rollback it is not the `current` one."""
    content: str
    """The version's own fingerprint, which outlives its manifest here."""
    files: dict[str, Stat | None]
    current: int | None = None
    folders: dict[int, str] = field(default_factory=dict)
    """For each kept version, a digest of the names of its files."""
    warnings: list[str] = field(default_factory=list)


def read_record(storage: Storage) -> Record | None:
    return read_document(storage, RECORD, Record)


def write_record(storage: Storage, record: Record) -> None:
    write_document(storage, RECORD, record)


def published_warnings(storage: Storage) -> list[str]:
    return record.warnings if (record := read_record(storage)) else []


def version_folders(storage: Storage) -> dict[int, str]:
    numbers = version_numbers(storage)
    return dict(
        zip(numbers, across(storage, lambda n: fingerprint(storage.names(f"versions/{n}")), numbers), strict=True)
    )


def changed_versions(storage: Storage) -> list[int]:
    """Those that have lost or gained a file since the last publishing."""
    known = record.folders if (record := read_record(storage)) else {}
    return [number for number, names in version_folders(storage).items() if known.get(number) != names]
