"""One type for each kept column, so that every sample's JSON has the same schema."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from mm_assets.sources.cells import as_text, plain
from mm_assets.urls import without_secrets

# Only what a program would print is a number: `007`, `+44` and `1e5` may be codes, and stay text.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(\.[0-9]+(?:[eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?")
_DECIMAL_COMMA = re.compile(r"-?(?:\d+|\d{1,3}(?:[.\s]\d{3})+),\d+(?:[eE][-+]?\d+)?")
_THOUSANDS_COMMAS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_BOOLEANS = {"true": True, "false": False}
# Among numbers these mean "no value"; among text they are text.
_NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})


class ColumnTypes:
    """The narrowest type that holds every value seen, in whichever order they came."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str | None]] = {}

    def observe(self, columns: Mapping[str, Any]) -> None:
        for name, value in columns.items():
            kinds = self._seen.get(name)
            if kinds is None:
                kinds = self._seen[name] = set()
            if "str" not in kinds:
                kinds.add(_kind(value))

    def types(self) -> dict[str, str]:
        return {name: _widest(kinds - {None}) for name, kinds in self._seen.items()}

    def types_to_fill(self) -> dict[str, str]:
        """For columns whose empty cells the recipe fills; one without any value has no type yet.

        Whole numbers count as floats, unless too long for one: any shard may come to be filled with a fraction.
        """
        seen = {name: kinds - {None} for name, kinds in self._seen.items()}
        return {name: "float" if kinds == {"int"} else _widest(kinds) for name, kinds in seen.items() if kinds}


class StrayTexts:
    """Finds the columns of numbers that a few cells, such as `#DIV/0!`, turn into text."""

    def __init__(self) -> None:
        self._lead: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def observe(self, columns: Mapping[str, Any]) -> None:
        for name, value in columns.items():
            if as_number(value) is not None:
                self._lead[name] += 1
            elif _kind(value) is not None:
                self._lead[name] -= 1
                self._first.setdefault(name, str(value))

    def found(self) -> dict[str, str]:
        """The first such cell of each."""
        return {name: cell for name, cell in self._first.items() if self._lead[name] > 0}


def _kind(value: Any) -> str | None:
    if isinstance(value, str):
        text = value.strip().lower()
        match = _NUMBER.fullmatch(text)
        if match is None:
            return None if text in _NO_VALUE else "bool" if text in _BOOLEANS else "str"
        value = float(text) if match[1] else int(text)
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if abs(value) <= 2**53 else "long" if -(2**63) <= value < 2**63 else "str"
    if isinstance(value, float):
        return "float" if math.isfinite(value) else None
    return None if value is None else "str"


def _widest(kinds: set[str | None]) -> str:
    if kinds == {"bool"}:
        return "bool"
    if kinds and kinds <= {"int", "long"}:
        return "int"
    # A float would round a long integer.
    return "float" if kinds and kinds <= {"int", "float"} else "str"


def cast(value: Any, kind: str) -> bool | int | float | str | None:
    """`value` as the type that `ColumnTypes` gave its column."""
    if kind == "str":
        return as_text(_without_secrets(plain(value)))
    if _kind(value) is None:
        return None
    if kind == "bool":
        return _BOOLEANS[value.strip().lower()] if isinstance(value, str) else bool(value)
    return int(value) if kind == "int" else as_number(value)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_secrets(name): _without_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value


def with_decimal_point(text: str) -> str:
    """`1.234,5` as `1234.5`. Other text is returned as it is."""
    return re.sub(r"[.\s]", "", text).replace(",", ".") if _DECIMAL_COMMA.fullmatch(text.strip()) else text


def as_number(value: Any) -> float | None:
    """The finite number in a cell, if there is one. True is 1. `1,234` can be read in two ways, so it is none."""
    if isinstance(value, str):
        text = value.strip().lower()
        if "_" in text:
            return None
        if "," in text:
            if not _THOUSANDS_COMMAS.fullmatch(text):
                text = with_decimal_point(text)
            elif not _DECIMAL_COMMA.fullmatch(text):
                text = text.replace(",", "")
        value = _BOOLEANS.get(text, text)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
