"""What a materialization shows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import dagster as dg

from mm_assets.recipe import Recipe
from mm_assets.report.page import REPORT
from mm_assets.stages.dataset import Published
from mm_assets.stages.glimpses import glimpse
from mm_assets.stages.planning import Planned
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.running import output_of

_TABLE_ROWS = 200


def table(columns: Sequence[str], rows: Iterable[Sequence[str | int | float]]) -> dg.TableMetadataValue:
    """A table's cells are shown as text, so a caption or a key cannot become markup."""
    records = [dg.TableRecord(dict(zip(columns, row, strict=True))) for row in rows]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in columns]))


def _counts(rows: int, reused: int, encoded: int, rejected: int, size: int, seconds: float) -> dict[str, Any]:
    return {
        "rows": rows,
        "reused": reused,
        "encoded": encoded,
        "rejected": rejected,
        "bytes": size,
        "seconds": round(seconds, 3),
    }


def plan_metadata(planned: Planned) -> dict[str, Any]:
    plan, pending = planned.plan, planned.pending
    due = sum(plan.by_name[name].rows for name in pending)
    rejected, size = sum(plan.rejected.values()), sum(file.size for file in plan.stored_files())
    shown = _counts(plan.rows, plan.rows - rejected - due, 0, rejected, size, planned.seconds)
    shown |= {"shards": len(plan.shards), "shards_out_of_date": len(pending), "token": plan.token}
    if pending:
        reasons = [(name, ", ".join(stale), next(iter(stale.values()))) for name, stale in pending.items()]
        shown["out_of_date"] = table(("shard", "assets", "why"), reasons[:_TABLE_ROWS])
    return shown


def shard_metadata(receipt: Receipt, recipe: Recipe) -> dict[str, Any]:
    rejected = sum(receipt.rejected.values())
    shown = _counts(receipt.rows, receipt.reused, receipt.encoded, rejected, receipt.bytes, receipt.seconds)
    shown |= {name: value for name, value in receipt.facts.items() if isinstance(value, int | float)}
    shown |= {f"seconds_{activity}": round(seconds, 3) for activity, seconds in receipt.timings.items()}
    seen = glimpse(output_of(recipe), recipe.task, receipt)
    if seen.captions:
        shown["captions"] = table(("key", "caption"), seen.captions)
    if seen.thumbnails:
        rows = (" ".join(f"![]({uri})" for uri in uris) for uris in seen.thumbnails)
        shown["thumbnails"] = dg.MetadataValue.md("\n\n".join(rows))
    if seen.rejects:
        shown["rejects"] = table(("key", "reason", "detail"), seen.rejects)
    return shown | {"worker": receipt.worker}


def dataset_metadata(published: Published) -> dict[str, Any]:
    manifest = published.manifest
    size = sum(shard.size for shard in manifest.shards)
    shown = _counts(manifest.rows, manifest.packed, 0, manifest.rejected, size, published.seconds)
    shown |= {"version": manifest.version, "samples": manifest.samples, "shards": len(manifest.shards)}
    if manifest.rejected:
        shown["rejects"] = table(("reason", "rows"), manifest.rejected_by_reason.items())
    # A browser follows no link from a web page to a file, so this is a path, which the UI offers to copy.
    report = dg.MetadataValue.path(f"{published.path}/{REPORT}")
    return shown | {"path": dg.MetadataValue.path(published.path), "report": report}
