"""One type for each made column, which is known only from the values that its code gives."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mm_assets.errors import Unfit

ARRAY = "arrays of "
_WORDS = {"bool": "bools", "int": "whole numbers", "long": "whole numbers", "float": "floats", "str": "text"}


def type_of(value: object) -> str:
    """`bool`, `int`, `float`, `str`, `arrays of DTYPE`, or `long` for a whole number that a float would round."""
    if isinstance(value, np.ndarray):
        return f"{ARRAY}{value.dtype}"
    return "long" if isinstance(value, int) and abs(value) > 2**53 else type(value).__name__


def one_type(column: str, found: Mapping[str, str], widen: bool) -> str | None:
    """`found` has each type with a place where it was seen. With `widen`, whole numbers among floats become floats."""
    kinds = set(found)
    if kinds == {"int", "long"} or (widen and kinds == {"int", "float"}):
        kinds.remove("int")
    if len(kinds) > 1:
        seen = ", and ".join(f"{_WORDS.get(kind, kind)} in {place}" for kind, place in sorted(found.items()))
        advice = ", such as with `float(value)`" if kinds <= {"int", "long", "float"} else ""
        raise Unfit(f"The column `{column}` has {seen}. Return one type for every row{advice}.")
    return next(iter(kinds), None)
