"""The recipe's filters, and the other grounds on which a row is set aside before anything is encoded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.media.probe import Probe
from mm_assets.recipe import Recipe
from mm_assets.recipe.model import Filters, Range
from mm_assets.sources.columns import as_number
from mm_assets.stages.captions import clean
from mm_assets.stages.rows import Row


def _outside(what: str, value: float, bounds: Range | None, key: str) -> BadSample | None:
    low, high = bounds or (None, None)
    if low is not None and value < low:
        return _beyond(what, value, "below", low, key)
    if high is not None and value > high:
        return _beyond(what, value, "above", high, key)
    return None


def _beyond(what: str, value: float, side: str, bound: float, key: str) -> BadSample:
    digits = next((digits for digits in (7, 12) if f"{value:.{digits}g}" != f"{bound:.{digits}g}"), 17)
    return BadSample("filtered", f"{what} is {value:.{digits}g}, {side} the {bound:.15g} of filters.{key}.")


def column_fault(columns: Mapping[str, Any], filters: Filters) -> BadSample | None:
    for name, bounds in sorted(filters.columns.items()):
        value = as_number(columns.get(name))
        if value is None:
            return BadSample("filtered", f"`{name}` holds no number, which filters.columns asks for.")
        if fault := _outside(f"`{name}`", value, bounds, "columns"):
            return fault
    return None


def screen_captions(row: Row, recipe: Recipe) -> Row | BadSample:
    """The row with those of its captions that can be used, or why it has none."""
    if row.conversation is not None:
        return row
    usable, fault = [], None
    for text in row.texts:
        if length := len(clean(text, recipe.captions)):
            if outside := _outside("The caption's length", length, recipe.filters.caption_length, "caption_length"):
                fault = outside
            else:
                usable.append(text)
    if not usable:
        return fault or BadSample("no_caption", "The caption is missing or blank.")
    return row if len(usable) == len(row.texts) else replace(row, texts=usable)


def filters_media(filters: Filters) -> bool:
    return bool(filters.min_side or filters.aspect_ratio or filters.duration)


def media_fault(probe: Probe, row: Row, filters: Filters) -> BadSample | None:
    fault = _outside("The shorter side", min(probe.width, probe.height), (filters.min_side, None), "min_side")
    fault = fault or _outside("The aspect ratio", probe.width / probe.height, filters.aspect_ratio, "aspect_ratio")
    if fault or probe.duration is None:
        return fault
    start, end = row.span or (0.0, None)
    seconds = min(probe.duration, probe.duration if end is None else end) - start
    return _outside("The duration in seconds", round(max(seconds, 0.0), 3), filters.duration, "duration")
