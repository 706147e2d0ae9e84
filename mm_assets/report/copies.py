"""The rows that `duplicates` left out, beside those that stayed."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from mm_assets.engine.documents import read_table
from mm_assets.engine.receipts import Receipt
from mm_assets.recipe.model import Recipe, Similar
from mm_assets.report.illustrations import Illustrated, Shown
from mm_assets.storage import Storage

COPIES = pa.schema(
    {"key": pa.string(), "original": pa.string(), "original_shard": pa.string(), "distance": pa.float64()}
)
_PAIRS = 9


@dataclass(frozen=True)
class CopySection(Illustrated):
    count: int
    method: str
    pairs: list[tuple[Shown, Shown]]
    """The row that stayed and its copy, the least alike first."""

    def shown(self) -> list[Shown]:
        return [row for pair in self.pairs for row in pair]


def copy_section(storage: Storage, recipe: Recipe, receipts: Sequence[Receipt]) -> CopySection:
    choice = recipe.duplicates

    def likeness(distance: float) -> str:
        if isinstance(choice, Similar):
            return f"cosine {1 - distance:.3f}"
        return f"{distance:.0f} of 256 bits differ" if choice == "near" else "the same bytes"

    with_copies = [receipt for receipt in receipts if receipt.rejected]
    records = ((row, each.shard) for each in with_copies for row in read_table(storage, each.files["copies"]))
    pairs = [
        (Shown(row["original"], row["original_shard"], ""), Shown(row["key"], shard, likeness(row["distance"])))
        for row, shard in heapq.nsmallest(_PAIRS, records, lambda pair: (-pair[0]["distance"], pair[0]["key"]))
    ]
    method = "a perceptual hash" if choice == "near" else "the files' digests"
    if isinstance(choice, Similar):
        method = f"a cosine of at least {choice.cosine:g} on {choice.column}"
    return CopySection(sum(sum(receipt.rejected.values()) for receipt in receipts), method, pairs)
