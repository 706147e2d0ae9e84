"""Workbooks of Excel and LibreOffice. Each visible sheet that holds rows is read as a CSV table would be."""

from __future__ import annotations

import csv
import datetime
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

from mm_assets.errors import RecipeError
from mm_assets.sources.chunks import Chunk, Request
from mm_assets.sources.delimited import SAMPLE_LINES, read_csv
from mm_assets.sources.suffixes import names_media
from mm_assets.urls import is_url


def read_workbook(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(stream)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = {name: [[*map(_typed, row)] for row in book.get_sheet_by_name(name).to_python()] for name in names}
    except CalamineError as error:
        raise RecipeError(
            f"{label} is no workbook that can be read ({error}). Save it as CSV, or as xlsx without a password. "
            "If it is a zip file, name it alone in source.path, or unpack it."
        ) from None
    sheets = {name: rows for name, rows in sheets.items() if rows}
    tables = [name for name, rows in sheets.items() if _is_table(rows[:SAMPLE_LINES], request)] or list(sheets)[:1]
    for name in tables:
        csv.writer(text := io.StringIO()).writerows(sheets[name])
        as_csv = replace(request, encoding="utf-8", delimiter=",")
        for chunk in read_csv(io.BytesIO(text.getvalue().encode()), f"{label}, sheet {name!r},", as_csv):
            yield replace(chunk, sheet=name)


def _is_table(rows: list[list[str]], request: Request) -> bool:
    """A sheet of notes or totals has neither the recipe's columns nor several files."""
    has_header = any(sum(map(request.expects, row)) > 1 for row in rows)
    return (
        has_header
        or any(names_media(cell) for row in rows for cell in row)
        or (sum(any(map(is_url, row)) for row in rows) > len(rows) / 2)
    )


def _typed(cell: Any) -> str:
    """A cell as it would be typed. A workbook holds every number as a float."""
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 1e16 else f"{cell:.15g}"
    return str(cell.total_seconds() if isinstance(cell, datetime.timedelta) else cell)
