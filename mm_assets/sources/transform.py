"""`source.transform`: the user's function from DataFrame to DataFrame. The only reason to import pandas."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mm_assets.errors import RecipeError
from mm_assets.recipe.code import Code
from mm_assets.recipe.imports import Imports
from mm_assets.sources.chunks import Chunk
from mm_assets.sources.text import well_formed
from mm_assets.urls import without_secrets


class Transform:
    """For one pass over the source. It has its own copy of the modules, which may remember the rows that they saw."""

    def __init__(self, code: Code) -> None:
        self._reference, self._imports = code.reference, Imports(code)
        self._function = self._imports.load(code.reference)
        self._seen: dict[str, None] = {}

    def __call__(self, chunk: Chunk) -> Chunk:
        """The function's result for the chunk's sound rows."""
        # JSON rows may leave a field out; a column that the function has had once stays.
        self._seen = ({} if chunk.fixed else self._seen) | dict.fromkeys(chunk.columns)
        frame = pd.DataFrame({name: _series(chunk.columns.get(name, [None] * chunk.size)) for name in self._seen})
        if chunk.faults:
            frame = frame.drop(index=list(chunk.faults)).reset_index(drop=True)
        result = self._apply(frame) if len(frame) else frame
        if any(name is not None and name not in result.columns for name in result.index.names):
            result = result.reset_index()
        header = [str(name) for name in result.columns]
        if len(set(header)) < len(header):
            raise RecipeError(f"source.transform ({self._reference}) returned a column twice: {', '.join(header)}.")
        columns: dict[str, Sequence[Any]] = {name: _cells(result.iloc[:, place]) for place, name in enumerate(header)}
        return Chunk(len(result), header, columns, chunk.fixed and len(result) > 0, decimal_comma=chunk.decimal_comma)

    def _apply(self, frame: pd.DataFrame) -> pd.DataFrame:
        given = ", ".join(f"{name} ({kind})" for name, kind in frame.dtypes.items())
        try:
            with self._imports.active():
                result = self._function(frame)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[:2][-1]
            raise RecipeError(
                f"source.transform ({self._reference}) failed at {Path(place.filename).name}, line {place.lineno}: "
                f"{type(error).__name__}: {without_secrets(str(error))}\nIt was given the columns {given}."
            ) from error
        if not isinstance(result, pd.DataFrame):
            raise RecipeError(
                f"source.transform ({self._reference}) returned {type(result).__name__}; it should return a DataFrame."
            )
        return result


def _series(cells: Sequence[Any]) -> pd.Series[Any]:
    kinds = set(map(type, cells))
    # Left to itself, pandas makes floats of integers with a gap, and rounds long ids.
    if kinds == {int, type(None)}:
        fits = all(cell is None or -(2**63) <= cell < 2**63 for cell in cells)
        return pd.Series(list(cells), dtype="Int64" if fits else object)
    return pd.Series(list(cells))


def _cells(column: pd.Series[Any]) -> list[Any]:
    return [None if null else _native(cell) for cell, null in zip(column.tolist(), column.isna(), strict=True)]


def _native(cell: Any) -> Any:
    if isinstance(cell, str):
        return well_formed(cell)
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
