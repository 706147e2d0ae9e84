"""What a materialization shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import dagster as dg

from mm_assets.engine.checks import Table
from mm_assets.engine.parts import DamagedPart
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.receipts import Receipt, read_receipt
from mm_assets.engine.running import output_of
from mm_assets.errors import DatasetError
from mm_assets.planning.plan import Planned
from mm_assets.publishing.dataset import Published
from mm_assets.report.page import REPORT

_TABLE_ROWS = 200


def as_metadata(shown: Mapping[str, Any]) -> dict[str, Any]:
    def value(item: Any) -> Any:
        if not isinstance(item, Table):
            return dg.MetadataValue.text(item) if isinstance(item, str) else item
        records = [dg.TableRecord(dict(zip(item.columns, row, strict=True))) for row in item.rows]
        return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in item.columns]))

    return {name: value(item) for name, item in shown.items()}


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
    if plan.reading.dropped:
        shown["dropped_by_transform"] = plan.reading.dropped
    if pending:
        reasons = [(name, ", ".join(stale), next(iter(stale.values()))) for name, stale in pending.items()]
        shown["out_of_date"] = Table(("shard", "assets", "why"), reasons[:_TABLE_ROWS])
    return as_metadata(shown)


def shard_metadata(pipeline: Pipeline, receipt: Receipt) -> dict[str, Any]:
    rejected = sum(receipt.rejected.values())
    shown = _counts(receipt.rows, receipt.reused, receipt.encoded, rejected, receipt.bytes, receipt.seconds)
    shown |= {name: value for name, value in receipt.facts.items() if isinstance(value, int | float)}
    shown |= {f"seconds_{activity}": round(seconds, 3) for activity, seconds in receipt.timings.items()}
    storage = output_of(pipeline.recipe)
    # Another build may have replaced a file since. That is for the stages to notice.
    with suppress(FileNotFoundError, DamagedPart, DatasetError):
        preview = pipeline.stages[receipt.stage].preview(storage, receipt)
        shown |= {name: table for name, table in preview.tables.items() if table.rows}
        if preview.thumbnails:
            rows = (" ".join(f"![]({uri})" for uri in uris) for uris in preview.thumbnails)
            shown["thumbnails"] = dg.MetadataValue.md("\n\n".join(rows))
    # The last stage shows all that the shard has lost.
    earlier = pipeline.inputs[receipt.stage] if receipt.stage == pipeline.last else []
    receipts = filter(None, (receipt, *(read_receipt(storage, stage, receipt.shard) for stage in earlier)))
    if rejects := {example[0]: example for found in receipts for example in found.examples}:
        shown["rejects"] = Table(("key", "reason", "detail"), list(rejects.values()))
    return as_metadata(shown | {"worker": receipt.worker})


def whole_metadata(receipts: Sequence[Receipt]) -> dict[str, Any]:
    rows, size, seconds = (sum(getattr(receipt, name) for receipt in receipts) for name in ("rows", "bytes", "seconds"))
    shown = _counts(rows, 0, 0, sum(sum(receipt.rejected.values()) for receipt in receipts), size, seconds)
    examples = (example for receipt in receipts for example in receipt.examples)
    if rejects := list(islice(examples, _TABLE_ROWS)):
        shown["rejects"] = Table(("key", "reason", "detail"), rejects)
    return as_metadata(shown)


def dataset_metadata(published: Published) -> dict[str, Any]:
    manifest = published.manifest
    size = sum(shard.size for shard in manifest.shards)
    shown = _counts(manifest.rows, manifest.packed, 0, manifest.rejected, size, published.seconds)
    shown |= {"version": manifest.version, "samples": manifest.samples, "shards": len(manifest.shards)}
    if manifest.rejected:
        shown["rejects"] = Table(("reason", "rows"), list(manifest.rejected_by_reason.items()))
    # A browser follows no link from a web page to a file, so this is a path, which the UI offers to copy.
    report = dg.MetadataValue.path(f"{published.path}/{REPORT}")
    return as_metadata(shown | {"path": dg.MetadataValue.path(published.path), "report": report})
