"""The recipe's bounds on a row's numbers and on the length of its captions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.recipe.model import Limits
from mm_assets.recipe.values import Range
from mm_assets.sources.columns import as_number


def outside(what: str, value: float, bounds: Range | None, key: str) -> BadSample | None:
    low, high = bounds or (None, None)
    if low is not None and value < low:
        return _beyond(what, value, "below", low, key)
    if high is not None and value > high:
        return _beyond(what, value, "above", high, key)
    return None


def _beyond(what: str, value: float, side: str, bound: float, key: str) -> BadSample:
    digits = next((digits for digits in (7, 12) if f"{value:.{digits}g}" != f"{bound:.{digits}g}"), 17)
    return BadSample("filtered", f"{what} is {value:.{digits}g}, {side} the {bound:.15g} of filters.{key}.")


def column_fault(columns: Mapping[str, Any], filters: Mapping[str, Range]) -> BadSample | None:
    for name, bounds in sorted(filters.items()):
        value = as_number(columns.get(name))
        if value is None:
            return BadSample("filtered", f"`{name}` holds no number, which filters.columns asks for.")
        if fault := outside(f"`{name}`", value, bounds, "columns"):
            return fault
    return None


def length_fault(captions: Sequence[str], limits: Limits) -> BadSample | None:
    longest, limit = max(map(len, captions), default=0), limits.caption_characters
    if longest <= limit:
        return None
    return BadSample("too_large", f"The caption has {longest:,} characters; limits.caption_characters is {limit:,}.")
