"""Checks on one shard of a stage, judged from its receipt."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mm_assets.engine.receipts import Receipt

_NUMERIC_FAULTS = ("non_finite", "out_of_range")
_NAMED_KEYS = 10


@dataclass(frozen=True)
class Table:
    """Its cells are shown as text, so a caption or a key cannot become markup."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]


@dataclass(frozen=True)
class Verdict:
    passed: bool
    description: str
    """Markdown."""
    severity: Literal["warning", "error", "by max_rejected"] = "warning"
    """The last is for rows that were set aside: a warning until they are too many to publish."""
    shown: dict[str, int | float | str | Table] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    judge: Callable[[Receipt], Verdict]


def all_finite(receipt: Receipt) -> Verdict:
    count = sum(receipt.rejected.get(reason, 0) for reason in _NUMERIC_FAULTS)
    if not count:
        return Verdict(True, "In this shard, every value is finite and in range.", shown={"set_aside": 0})
    faults = [example for example in receipt.examples if example[1] in _NUMERIC_FAULTS]
    named = ", ".join(as_code(key) for key, _, _ in faults[:_NAMED_KEYS])
    named += f" and {count - _NAMED_KEYS:,} more" if count > _NAMED_KEYS else ""
    keys, rejects = ", ".join(key for key, _, _ in faults), Table(("key", "reason", "detail"), faults)
    description = f"Set aside, and not packed: {named}."
    return Verdict(False, description, "by max_rejected", {"set_aside": count, "keys": keys, "rejects": rejects})


def as_code(text: str) -> str:
    """In Markdown, a user's text stays text on one line, between more backticks than it holds in a row."""
    line = " ".join(text[:300].splitlines())
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if len(fence) > 1 else f"`{line}`"
