"""Finding a row by its key, and the keys that are nearest to a mistyped one."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.report.tables import Table

_FRAGMENTS, _CANDIDATES, _SUGGESTED = 16, 1000, 5
_COMPARED_CHARACTERS = 300


def rows_with(table: Table, column: str, text: str) -> list[dict[str, Any]]:
    positions, first = [], 0
    for batch in table.batches([column]):
        positions += [first + number for number in pc.indices_nonzero(pc.equal(batch[column], text)).to_pylist()]
        first += len(batch)
    return list(table.take(positions).values())


def nearest_keys(tables: Iterable[Table], typed: str) -> list[str]:
    """Arrow counts the fragments that each key shares with `typed`; only the best are compared in Python."""
    wanted = typed.lower()[-_COMPARED_CHARACTERS:]
    fragments = _fragments(wanted)
    keys, scores = pa.array([], pa.string()), np.empty(0)
    for batch in (batch for table in tables for batch in table.batches(["key"])):
        found = pc.unique(batch["key"])
        keys = pa.concat_arrays([keys, found])
        scores = np.concatenate([scores, _scores(pc.utf8_lower(found), wanted, fragments)])
        best = np.argsort(-scores, kind="stable")[:_CANDIDATES]
        keys, scores = keys.take(best), scores[best]

    def likeness(key: str) -> float:
        compared = key.lower()[-_COMPARED_CHARACTERS:]
        ratio = difflib.SequenceMatcher(None, wanted, compared, autojunk=False).ratio()
        # A file's name without its folders is a good guess, however long those are.
        return 0.5 + ratio / 2 if wanted in compared else ratio

    ranked = sorted((-likeness(key), key) for key in set(keys.to_pylist()))
    return [key for unlikeness, key in ranked[:_SUGGESTED] if unlikeness <= -0.5]


def _fragments(text: str) -> list[str]:
    length = max(min(3, len(text) // 2), 1, len(text) // _FRAGMENTS + 1)
    starts = np.linspace(0, max(len(text) - length, 0), _FRAGMENTS).round().astype(int)
    return sorted({text[start : start + length] for start in starts})


def _scores(keys: pa.Array, wanted: str, fragments: Sequence[str]) -> np.ndarray:
    shared = sum(pc.match_substring(keys, fragment).to_numpy(zero_copy_only=False) * 1.0 for fragment in fragments)
    surplus = np.abs(pc.utf8_length(keys).to_numpy() - len(wanted))
    return np.asarray(shared + 1 / (2 + surplus))
