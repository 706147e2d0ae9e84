"""The checks on each shard, judged from its receipt."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from mm_assets.orchestration.metadata import table
from mm_assets.recipe import Recipe
from mm_assets.report.round_trips import warning
from mm_assets.stages.dataset import beyond_max_rejected
from mm_assets.stages.plans import Plan
from mm_assets.stages.previews import DECODER_FAILED, listed_previews, round_trips, why_undecoded
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.stage import PACKED
from mm_assets.words import counted

_NUMERIC_FAULTS = ("non_finite", "out_of_range")
_NAMED_KEYS = 10


@dataclass(frozen=True)
class Verdict:
    passed: bool
    description: str
    is_error: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def severity(self) -> dg.AssetCheckSeverity:
        return dg.AssetCheckSeverity.ERROR if self.is_error else dg.AssetCheckSeverity.WARN


@dataclass(frozen=True)
class ShardCheck:
    name: str
    stage: str
    description: str
    judge: Callable[[Recipe, Plan, Receipt], Verdict]

    def evaluation(self, asset: dg.AssetKey, shard: str, verdict: Verdict) -> dg.AssetCheckEvaluation:
        return dg.AssetCheckEvaluation(
            asset,
            self.name,
            verdict.passed,
            verdict.metadata,
            severity=verdict.severity,
            description=verdict.description,
            partition=shard,
        )


def _finite(recipe: Recipe, plan: Plan, receipt: Receipt) -> Verdict:
    count = sum(receipt.rejected.get(reason, 0) for reason in _NUMERIC_FAULTS)
    if not count:
        return Verdict(True, "Every value is finite and in range.", metadata={"set_aside": 0})
    faults = [example for example in receipt.examples if example[1] in _NUMERIC_FAULTS]
    named = ", ".join(_as_code(key) for key, _, _ in faults[:_NAMED_KEYS])
    named += f" and {count - _NAMED_KEYS:,} more" if count > _NAMED_KEYS else ""
    shown = {
        "set_aside": count,
        "keys": dg.MetadataValue.text(", ".join(key for key, _, _ in faults)),
        "rejects": table(("key", "reason", "detail"), faults),
    }
    if beyond_max_rejected(recipe, plan, receipt.stage):
        return Verdict(
            False, f"Set aside: {named}. The dataset is above max_rejected and will not be published.", True, shown
        )
    return Verdict(False, f"Set aside, and not packed: {named}.", metadata=shown)


def _as_code(key: str) -> str:
    """A description is Markdown. A key stays text on one line, between more backticks than it holds in a row."""
    line = " ".join(key[:300].splitlines())
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if len(fence) > 1 else f"`{line}`"


def _round_trip(recipe: Recipe, plan: Plan, receipt: Receipt) -> Verdict:
    previews = listed_previews(receipt)
    trips = round_trips(previews)
    if not trips:
        failed = any(preview.get("undecoded") == DECODER_FAILED for preview in previews)
        why = why_undecoded(previews) or "None of this shard's samples was decoded when it was encoded."
        return Verdict(not failed, f"Not checked. {why}", metadata={"decoded": 0})
    shown = {
        "decoded": len(trips),
        "far_from_source": sum(trip.fault is not None for trip in trips),
        "lowest_psnr": min(trip.psnr for trip in trips),
        "median_psnr": statistics.median(trip.psnr for trip in trips),
        "largest_colour_error": max(trip.colour_error for trip in trips),
    }
    if fault := warning(trips):
        return Verdict(False, fault, metadata=shown)
    return Verdict(True, f"{counted(len(trips), 'sample')} decoded, with no sign of a fault.", metadata=shown)


def _readable(recipe: Recipe, plan: Plan, receipt: Receipt) -> Verdict:
    written, read = receipt.facts["samples"], receipt.facts["read_back"]
    return Verdict(read == written, f"{read} of {written} samples read back.", True, {"samples": read})


UP_TO_DATE = ShardCheck(
    "shard_up_to_date",
    PACKED,
    "Warns from the moment that `plan` finds a built shard out of date until it is built again.",
    lambda recipe, plan, receipt: Verdict(True, "It matches the plan."),
)

SHARD_CHECKS = [
    ShardCheck("embeddings_finite", "text_embeddings", "No NaN or Inf, and nothing that overflows fp16.", _finite),
    ShardCheck("latents_finite", "video_latents", "No NaN or Inf, and no magnitude above 1e3.", _finite),
    ShardCheck(
        "latents_round_trip",
        "video_latents",
        "A few latents decode to pictures near their sources. A wrong value range or channel order does not.",
        _round_trip,
    ),
    ShardCheck("shard_readable", PACKED, "The tar is read back as a WebDataset, and its samples counted.", _readable),
    UP_TO_DATE,
]
