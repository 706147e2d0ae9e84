"""How sizes, shapes and lengths are spread over a version's samples."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mm_assets.report.hashes import hashed, run_starts
from mm_assets.report.tables import Table

_BARS = 9
_COLUMNS = ["source_width", "source_height", "width", "height"]
_LATENT_COLUMNS = ["num_frames", "latent_shape", "key", "caption", "caption_tokens"]
_TITLES = {
    "side": ("Source size", "shorter side, in pixels"),
    "ratio": ("Source aspect ratio", "width over height"),
    "shape": ("Stored size", "width × height"),
    "frames": ("Frames", "1 is a still picture"),
    "tokens": ("Caption tokens", "after cutting"),
    "sequence": ("Sequence length", "latent tokens, in patches of 2×2×1"),
    "characters": ("Caption length", "characters; of a conversation, its first turn"),
    "files": ("Media files", "in a conversation"),
}
_RATIO_EDGES = (50, 65, 85, 96, 105, 142, 165, 200)
"""In hundredths; they lie between the common formats."""


@dataclass(frozen=True)
class Distribution:
    title: str
    unit: str
    bars: list[tuple[str, int]]
    summary: str

    @property
    def total(self) -> int:
        return sum(count for _, count in self.bars)


def distributions(index: Table) -> dict[str, Distribution]:
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    present = index.columns()
    further = (
        _LATENT_COLUMNS if "latent_shape" in present else [name for name in ("caption", "files") if name in present]
    )
    for batch in index.batches(_COLUMNS + further):
        for name, values in _measures(batch):
            distinct, times = np.unique(values, return_counts=True)
            counts[name].update(dict(zip(distinct.tolist(), times.tolist(), strict=True)))
    return {name: Distribution(*_TITLES[name], *_describe(name, counts[name])) for name in _TITLES if counts[name]}


def _measures(batch: pa.RecordBatch) -> Iterator[tuple[str, NDArray[Any]]]:
    def numbers(column: pa.Array) -> NDArray[np.int64]:
        return np.asarray(column.to_numpy(zero_copy_only=False), np.int64)

    source = np.stack([numbers(batch["source_width"]), numbers(batch["source_height"])])
    source = source[:, source.all(axis=0)]
    yield "side", source.min(axis=0)
    yield "ratio", np.rint(100 * source[0] / source[1]).astype(np.int64)
    if "files" in batch.column_names:
        yield "files", numbers(pc.list_value_length(batch["files"]))
    else:
        yield "shape", numbers(batch["width"]) << 32 | numbers(batch["height"])
    if "latent_shape" in batch.column_names:
        yield "frames", numbers(batch["num_frames"])
        # The clips of a row may share its captions.
        firsts = np.union1d(*(run_starts(hashed(batch[name])) for name in ("key", "caption")))
        yield "tokens", numbers(batch["caption_tokens"].take(firsts).flatten())
        yield "sequence", numbers(batch["latent_shape"].flatten()).reshape(-1, 4)[:, 1:].prod(axis=1) // 4
    else:
        yield "characters", numbers(pc.utf8_length(batch["caption"]))


def _describe(name: str, counts: Counter[int]) -> tuple[list[tuple[str, int]], str]:
    def label(value: int) -> str:
        if name == "shape":
            return f"{value >> 32}×{value & 0xFFFFFFFF}"
        return f"{value / 100:.2f}" if name == "ratio" else f"{value:,}"

    if name == "shape":
        ranked = sorted(counts, key=lambda value: (-counts[value], value))
        shown = ranked if len(ranked) <= _BARS else ranked[: _BARS - 1]
        others = [("others", sum(counts[value] for value in ranked[len(shown) :]))] if len(shown) < len(ranked) else []
        return [(label(value), counts[value]) for value in shown] + others, f"{len(ranked):,} distinct"

    values = sorted(counts)
    running = list(itertools.accumulate(counts[value] for value in values))
    median = values[bisect.bisect_left(running, running[-1] / 2)]
    summary = f"least {label(values[0])}, median {label(median)}, most {label(values[-1])}"
    if len(values) <= _BARS:
        return [(label(value), counts[value]) for value in values], summary
    edges = [edge for edge in (_RATIO_EDGES if name == "ratio" else _edges(values)) if values[0] < edge <= values[-1]]
    totals: Counter[int] = Counter()
    for value in values:
        totals[bisect.bisect_right(edges, value)] += counts[value]
    spans = zip([values[0], *edges], [*(edge - 1 for edge in edges), values[-1]], strict=True)
    labels = [label(low) if low == high else f"{label(low)}–{label(high)}" for low, high in spans]
    return [(text, totals[number]) for number, text in enumerate(labels)], summary


def _edges(values: Sequence[int]) -> Sequence[int]:
    """Powers of two for a wide spread, else round steps."""
    low, high = max(values[0], 1), values[-1]
    if high >= 16 * low:
        powers = range(low.bit_length(), high.bit_length())
        return [2**power for power in powers[:: math.ceil(len(powers) / (_BARS - 1))]]
    steps = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
    step = next(step for step in steps if high // step - low // step < _BARS)
    return range(low // step * step, high + 1, step)
