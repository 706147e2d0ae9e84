"""A made value as an entry of a part.

The entry's meta has the value's `type` and its `value`, or an array's `shape`; or why the row is `dropped`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_assets.encoders.column import Value
from mm_assets.engine.parts import Entry, Slot
from mm_assets.engine.rows import Row, StoredArray
from mm_assets.errors import BadSample
from mm_assets.fingerprints import fingerprint
from mm_assets.sources.made import ARRAY, type_of

Reader = Callable[[Slot], bytes]


def value_entry(name: str, value: Value | BadSample, source: Iterable[int]) -> Entry:
    """`source` is the width and height of the media that the frames came from."""
    meta: dict[str, Any] = {"source": list(source)}
    if isinstance(value, BadSample):
        return Entry(name, meta | {"dropped": [value.reason, value.detail]})
    if isinstance(value, np.ndarray):
        return Entry(name, meta | {"type": type_of(value), "shape": list(value.shape)}, value.tobytes())
    return Entry(name, meta | {"type": type_of(value), "value": value})


def why_dropped(column: str, slot: Slot | None) -> BadSample | None:
    if slot is None or "dropped" not in slot.meta:
        return None
    reason, why = slot.meta["dropped"]
    said = "gave NaN or Inf." if reason == "non_finite" else f"rejected it: {why}" if why else "rejected it."
    return BadSample(reason, f"The column `{column}` {said}")


def with_value(row: Row, column: str, slot: Slot | None, read: Reader | None = None) -> Row:
    """Without `read`, an array has only its digest, which is enough to judge the row."""
    if slot is None:
        return row
    meta = slot.meta

    def array() -> NDArray[Any]:
        assert read
        return np.frombuffer(read(slot), meta["type"].removeprefix(ARRAY)).reshape(meta["shape"]).copy()

    if "shape" in meta:
        digest = fingerprint(meta["type"], meta["shape"], slot.sha256)
        return replace(row, arrays=row.arrays | {column: StoredArray(digest, array, math.prod(meta["source"]))})
    return replace(row, columns=row.columns | {column: meta["value"]}) if "value" in meta else row


def described_array(slot: Slot | None) -> str | None:
    """Such as `float32 [384]`."""
    return f"{slot.meta['type'].removeprefix(ARRAY)} {slot.meta['shape']}" if slot and "shape" in slot.meta else None
