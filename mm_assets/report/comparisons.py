"""An index's rows as hashes, and the rows that have the same media."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mm_assets.report.hashes import hashed, run_starts
from mm_assets.report.tables import Table

_EXAMPLES = 5
_TEXTS = ("key", "media_digest")
_ROW = np.dtype([*((name, "u8") for name in _TEXTS), ("position", "i8"), ("train", "?")])


@dataclass(frozen=True)
class Rows:
    """An index's rows, that is, their first samples, with a hash in place of each text: 25 bytes a row."""

    index: Table
    hashes: NDArray[np.void]


@dataclass(frozen=True)
class Duplicates:
    files: int
    rows: int
    files_in_both_splits: int
    rows_in_both_splits: int
    examples: list[tuple[int, list[dict[str, Any]]]]
    """For a few files, the number of rows, and the `key`, `split` and `media` of some."""


def hashed_rows(index: Table) -> Rows:
    parts, first = [np.empty(0, _ROW)], 0
    for batch in index.batches([*_TEXTS, "split"]):
        part = np.empty(len(batch), _ROW)
        for name in _TEXTS:
            part[name] = hashed(batch[name])
        part["position"] = np.arange(first, first := first + len(batch))
        part["train"] = _flags(pc.equal(batch["split"], "train"))
        parts.append(part)
    samples = np.concatenate(parts)
    return Rows(index, samples[run_starts(samples["key"])])


def _flags(mask: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(mask.to_numpy(zero_copy_only=False), bool)


def duplicates(rows: Rows) -> Duplicates:
    has_media = rows.hashes["media_digest"] != hashed(pa.array([""]))[0]
    digests, train, positions = (rows.hashes[name][has_media] for name in ("media_digest", "train", "position"))
    _, firsts, file_of, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    in_train = np.bincount(file_of[train], minlength=len(counts))
    repeated, in_both = np.flatnonzero(counts > 1), (in_train > 0) & (in_train < counts)
    shown = repeated[np.lexsort((firsts[repeated], -counts[repeated], ~in_both[repeated]))[:_EXAMPLES]]
    groups = [[*positions[(file_of == file) & train][:3], *positions[(file_of == file) & ~train][:3]] for file in shown]
    found = rows.index.take((position for group in groups for position in group), ["key", "split", "media"])
    examples = [(int(counts[file]), [found[at] for at in group]) for file, group in zip(shown, groups, strict=True)]
    return Duplicates(
        len(repeated), int(counts[repeated].sum()), int(in_both.sum()), int(counts[in_both].sum()), examples
    )
