"""On S3, one file with a copy of every receipt, so that finding what is out of date takes no request for each shard.

A copy counts only while the listing shows its receipt with the tag that it had when it was copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from mm_assets.engine.documents import across, parse_document, read_document, write_document
from mm_assets.engine.plan import Plan
from mm_assets.engine.receipts import Receipt, read_receipt, receipt_path
from mm_assets.storage import Storage
from mm_assets.storage.listed import ListedStorage

COPIES = "work/dataset/copies.json"

ReceiptReader = Callable[[str, str], Receipt | None]
"""Takes a stage and a shard."""


@dataclass(frozen=True)
class _Copies:
    receipts: dict[str, tuple[str, Receipt]]
    """Each with its tag, by its path."""


def stage_folders(plan: Plan) -> Iterator[str]:
    return (f"work/{stage}" for stage in plan.settings)


def all_receipts(storage: Storage, plan: Plan, keep: bool) -> ReceiptReader:
    """`storage` has the `stage_folders` listed. To `keep` new copies, the caller holds the plan's lock."""
    if not isinstance(storage, ListedStorage):
        return partial(read_receipt, storage)
    kept = (read_document(storage, COPIES, _Copies) or _Copies({})).receipts

    def tagged_receipt(path: str) -> tuple[str, Receipt] | None:
        found = storage.read_tagged(path)
        receipt = parse_document(found.data, Receipt) if found else None
        return (found.tag, receipt) if found and receipt else None

    paths = (receipt_path(stage, shard) for stage in plan.settings for shard in plan.by_name)
    tags = {path: tag for path in paths if (tag := storage.listed_tag(path)) is not None}
    copies = {path: kept[path] for path, tag in tags.items() if tag and path in kept and kept[path][0] == tag}
    unread = [path for path in tags if path not in copies]
    copies |= {path: copy for path, copy in zip(unread, across(storage, tagged_receipt, unread), strict=True) if copy}
    if keep and copies != kept:
        write_document(storage, COPIES, _Copies(copies))
    receipts = {path: receipt for path, (_, receipt) in copies.items()}
    return lambda stage, shard: receipts.get(receipt_path(stage, shard))
