"""A made column's values, for the UI and the report. They include those of the rows that its filter dropped."""

from __future__ import annotations

import heapq
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mm_assets.engine.checks import Table
from mm_assets.engine.documents import read_table, write_table
from mm_assets.engine.receipts import Receipt
from mm_assets.recipe.columns import Column
from mm_assets.recipe.values import Range
from mm_assets.report.excerpts import excerpt
from mm_assets.report.illustrations import Illustrated, Shown
from mm_assets.storage import Storage, StoredFile

_SCHEMA = pa.schema({"key": pa.string(), "text": pa.string(), "number": pa.float64(), "passed": pa.bool_()})
_IN_THE_UI, _BARS, _EXAMPLES = 20, 9, 3
_MOST_DISTINCT = 10_000
"""Texts that are counted one by one. Any further ones are only `others`."""


@dataclass(frozen=True)
class Bar:
    label: str
    passed: int
    dropped: int

    @property
    def rows(self) -> int:
        return self.passed + self.dropped


@dataclass(frozen=True)
class ColumnSection(Illustrated):
    name: str
    use: str
    stored: bool
    summary: str
    bars: list[Bar]
    examples: dict[str, list[Shown]]
    """Rows with their values, under a heading."""
    has_pictures: bool

    def shown(self) -> list[Shown]:
        return [row for rows in self.examples.values() for row in rows if self.has_pictures]


def write_values(storage: Storage, path: str, values: Iterable[tuple[str, Any, bool]]) -> StoredFile:
    """Each is a row's key, its value, and whether it passed the column's filter."""

    def record(key: str, value: Any, passed: bool) -> dict[str, Any]:
        text = f"{value:.6g}" if type(value) is float else str(value).lower() if type(value) is bool else str(value)
        number = float(value) if type(value) in (int, float) else None
        return {"key": key, "text": excerpt(text), "number": number, "passed": passed}

    return write_table(storage, path, _SCHEMA, (record(*value) for value in values))


def value_table(storage: Storage, receipt: Receipt) -> Table:
    records = islice(read_table(storage, receipt.files["values"]), _IN_THE_UI)
    return Table(("key", "value"), [(excerpt(record["key"]), record["text"]) for record in records])


def column_section(
    storage: Storage, name: str, column: Column, bounds: Range | None, receipts: Sequence[Receipt]
) -> ColumnSection:
    numbers, passed, texts = array("d"), array("b"), Counter[tuple[str, bool]]()
    first: list[dict[str, Any]] = []
    extremes = _extremes(bounds)
    examples: dict[str, list[dict[str, Any]]] = {heading: [] for heading in extremes}
    for receipt in receipts:
        place: dict[str, Any] = {"shard": receipt.shard}
        records = [record | place for record in read_table(storage, receipt.files["values"])]
        numeric = [record for record in records if record["number"] is not None]
        numbers.extend(record["number"] for record in numeric)
        passed.extend(record["passed"] for record in records)
        first = (first + records)[:_EXAMPLES]
        for heading, (is_among, sign) in extremes.items():
            among = (*examples[heading], *(record for record in numeric if is_among(record["number"])))
            ranked = heapq.nsmallest(_EXAMPLES, ((sign * each["number"], each["key"], each) for each in among))
            examples[heading] = [record for *_, record in ranked]
        for label in () if numeric else ((record["text"], record["passed"]) for record in records):
            if label in texts or len(texts) < _MOST_DISTINCT:
                texts[label] += 1

    values, passing = np.array(numbers), np.array(passed, bool)
    summary = f"{len(passing):,} rows"
    if len(values):
        summary += f"; least {values.min():.4g}, median {np.median(values):.4g}, most {values.max():.4g}"
    if bounds:
        limits = (
            f"{side} {bound:g}"
            for side, bound in zip(("at least", "at most"), bounds, strict=True)
            if bound is not None
        )
        summary += f". The filter keeps {' and '.join(limits) or 'all'}, and dropped {int((~passing).sum()):,}"
    examples = {heading: found for heading, found in examples.items() if found} or {"such as": first}
    return ColumnSection(
        name,
        column.use,
        column.store,
        f"{summary}.",
        _number_bars(values, passing) if len(values) else _text_bars(texts, passing),
        {heading: [Shown(r["key"], r["shard"], r["text"]) for r in found] for heading, found in examples.items()},
        bool(column.frames and (len(values) or column.use == "caption")),
    )


def _extremes(bounds: Range | None) -> dict[str, tuple[Callable[[float], bool], int]]:
    """For each heading, the values that it is of, and -1 if it shows the highest of them."""
    least, most = bounds or (None, None)
    found: dict[str, tuple[Callable[[float], bool], int]] = {"lowest": (math.isfinite, 1)}
    if least is not None:
        found[f"dropped, just below {least:g}"] = (lambda value: value < least), -1
        found[f"kept, from {least:g} up"] = (lambda value: least <= value and (most is None or value <= most)), 1
    if most is not None:
        found[f"kept, from {most:g} down"] = (lambda value: value <= most and (least is None or least <= value)), -1
        found[f"dropped, just above {most:g}"] = (lambda value: value > most), 1
    return found | {"highest": (math.isfinite, -1)}


def _number_bars(values: np.ndarray, passing: np.ndarray) -> list[Bar]:
    distinct, places = np.unique(values, return_inverse=True)
    labels = [f"{value:.6g}" for value in distinct[:_BARS]]
    if len(distinct) > _BARS:
        edges = np.linspace(distinct[0], distinct[-1], _BARS + 1)
        places = np.searchsorted(edges[1:-1], values, "right")
        labels = [f"{low:.4g} to {high:.4g}" for low, high in pairwise(edges)]
    kept, dropped = (np.bincount(places[chosen], minlength=len(labels)).tolist() for chosen in (passing, ~passing))
    return list(map(Bar, labels, kept, dropped))


def _text_bars(texts: Counter[tuple[str, bool]], passing: np.ndarray) -> list[Bar]:
    """The most frequent. Where nearly all differ, as captions do, there is nothing to draw."""
    totals = Counter({text: texts[text, True] + texts[text, False] for text, _ in texts})
    if len(totals) > _BARS and max(totals.values()) == 1:
        return []
    ranked = sorted(totals, key=lambda text: (-totals[text], text))[:_BARS]
    bars = [Bar(text, texts[text, True], texts[text, False]) for text in ranked]
    kept, dropped = (
        int(passing.sum()) - sum(bar.passed for bar in bars),
        int((~passing).sum()) - sum(bar.dropped for bar in bars),
    )
    return [*bars, Bar("others", kept, dropped)] if kept or dropped else bars
