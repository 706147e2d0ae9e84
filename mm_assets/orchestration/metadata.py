"""What a materialization shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import dagster as dg

from mm_assets.engine.checks import Table, as_code
from mm_assets.engine.parts import DamagedPart
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.receipts import Receipt, read_receipt, read_rejects
from mm_assets.engine.running import output_of
from mm_assets.engine.stage import Preview, Thumbnails
from mm_assets.engine.versions import ROLLBACK
from mm_assets.errors import DatasetError
from mm_assets.planning.plan import Planned
from mm_assets.publishing.dataset import Published
from mm_assets.report.page import REPORT
from mm_assets.report.set_aside import set_aside_table
from mm_assets.report.summary import Tally
from mm_assets.shards.version import REJECTS_FILE

_TABLE_ROWS = 200


def as_metadata(shown: Mapping[str, Any]) -> dict[str, Any]:
    def value(item: Any) -> Any:
        if not isinstance(item, Table):
            return dg.MetadataValue.text(item) if isinstance(item, str) else item
        records = [dg.TableRecord(dict(zip(item.columns, row, strict=True))) for row in item.rows]
        return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in item.columns]))

    return {name: value(item) for name, item in shown.items()}


def plan_metadata(pipeline: Pipeline, planned: Planned) -> dict[str, Any]:
    plan, pending = planned.plan, planned.pending
    shown: dict[str, Any] = {"rows": plan.rows, "rejected": sum(plan.rejected.values())}
    shown |= {"shards": len(plan.shards), "shards_out_of_date": len(pending), "seconds": round(planned.seconds, 3)}
    if plan.reading.dropped:
        shown["dropped_by_transform"] = plan.reading.dropped
    if plan.rejected:
        shown["rejects"] = set_aside_table(output_of(pipeline.recipe), plan, {})
    if pending:
        reasons = [(name, ", ".join(stale), next(iter(stale.values()))) for name, stale in pending.items()]
        shown["out_of_date"] = Table(("shard", "assets", "why"), reasons[:_TABLE_ROWS])
    return as_metadata(shown | {"token": plan.token})


def shard_metadata(pipeline: Pipeline, receipt: Receipt) -> dict[str, Any]:
    stage, storage = pipeline.stages[receipt.stage], output_of(pipeline.recipe)
    # The last stage shows all that the shard has lost.
    earlier = pipeline.inputs[receipt.stage] if receipt.stage == pipeline.last else []
    receipts = [receipt, *filter(None, (read_receipt(storage, name, receipt.shard) for name in earlier))]
    rejected, preview = sum(sum(found.rejected.values()) for found in receipts), Preview()
    # Another build may have replaced a file since. That is for the stages to notice.
    with suppress(FileNotFoundError, DamagedPart, DatasetError):
        preview = stage.preview(storage, receipt)
        if earlier:
            rejected = len({reject["key"] for found in receipts for reject in read_rejects(storage, found)})
    shown: dict[str, Any] = {"rows": receipt.rows, **stage.counts(receipt), "rejected": rejected}
    shown |= {name: value for name, value in receipt.facts.items() if isinstance(value, int | float)}
    shown |= {"bytes": receipt.bytes, "seconds": round(receipt.seconds, 3)}
    shown |= {f"seconds_{activity}": round(seconds, 3) for activity, seconds in receipt.timings.items()}
    shown |= {name: table for name, table in preview.tables.items() if table.rows}
    if preview.thumbnails:
        shown["thumbnails"] = dg.MetadataValue.md("\n\n---\n\n".join(map(_labelled, preview.thumbnails)))
    if rejects := {example[0]: example for found in receipts for example in found.examples}:
        shown["rejects"] = Table(("key", "reason", "detail"), list(rejects.values()))
    return as_metadata(shown | {"worker": receipt.worker})


def _labelled(sample: Thumbnails) -> str:
    caption = as_code(sample.caption) if sample.caption.strip() else ""
    pictures, labels = " ".join(f"![]({uri})" for _, uri in sample.pictures), [label for label, _ in sample.pictures]
    legend = f"From the left: {', '.join(labels)}." if len(labels) > 1 else ""
    return "\n\n".join(filter(None, (f"**{as_code(sample.key)}**", caption, pictures, legend)))


def whole_metadata(receipts: Sequence[Receipt]) -> dict[str, Any]:
    shown: dict[str, Any] = {
        "rows": sum(receipt.rows for receipt in receipts),
        "rejected": sum(sum(receipt.rejected.values()) for receipt in receipts),
        "seconds": round(sum(receipt.seconds for receipt in receipts), 3),
    }
    examples = (example for receipt in receipts for example in receipt.examples)
    if rejects := list(islice(examples, _TABLE_ROWS)):
        shown["rejects"] = Table(("key", "reason", "detail"), rejects)
    return as_metadata(shown)


def dataset_metadata(pipeline: Pipeline, published: Published) -> dict[str, Any]:
    manifest, storage = published.manifest, output_of(pipeline.recipe)
    shown: dict[str, Any] = {name: getattr(manifest, name) for name in ("version", "rows", "packed", "rejected")}
    shown |= {"samples": manifest.samples, "shards": len(manifest.shards)}
    shown |= {"bytes": sum(shard.size for shard in manifest.shards), **_work(pipeline, published)}
    # A browser follows no link from a web page to a file, so these are paths, which the UI offers to copy.
    paths = {"path": published.path, "report": f"{published.path}/{REPORT}"}
    if manifest.rejected:
        shown["rejected_by_reason"] = Table(("reason", "rows"), list(manifest.rejected_by_reason.items()))
        paths["all_rejects"] = f"{published.path}/{REJECTS_FILE}"
    if manifest.rejected_clips:
        shown["rejected_clips"] = Table(("reason", "clips"), list(manifest.rejected_clips.items()))
    # After a rollback, the plan and its receipts are another version's.
    if (manifest.rejected or manifest.rejected_clips) and not storage.stat(ROLLBACK):
        shown["rejects"] = set_aside_table(storage, published.plan, published.states)
    shown |= {f"warning {number}": warning for number, warning in enumerate(published.warnings, 1)}
    return as_metadata(shown | {name: dg.MetadataValue.path(path) for name, path in paths.items()})


def _work(pipeline: Pipeline, published: Published) -> dict[str, int]:
    """What was made under the latest plan, by whichever runs. The names are those of `mm-assets build --json`."""
    tally = Tally(pipeline)
    for state in published.states.values():
        for receipt in state.fresh.values():
            if receipt.plan == published.plan.token:
                tally.finished(receipt)
    work = tally.work()
    counts = {f"{kind}_encoded": work[f"{kind}_encoded"] for kind in ("texts", "media") if pipeline.counted_as(kind)}
    counts |= {f"{name}_computed": count for name, count in work["computed"].items()}
    return counts | {"shards_written": work["shards_written"]}
