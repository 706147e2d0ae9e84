"""CSV and TSV. Cells stay the text that was typed, and no quote is allowed to swallow a row."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import multimode
from typing import Any, BinaryIO

from mm_assets.errors import BadSample, RecipeError
from mm_assets.sources.chunks import CHUNK_BYTES, CHUNK_ROWS, GLIMPSE_ROWS, Chunk, Request
from mm_assets.sources.lookups import folded
from mm_assets.sources.suffixes import names_media
from mm_assets.sources.text import MAX_RECORD_CHARACTERS, line_blocks, text_blocks
from mm_assets.urls import is_url

_DELIMITERS = ",\t;|"
SAMPLE_LINES = 100

# A record's first line number, and its cells.
Numbered = tuple[int, list[str]]


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    skip: int  # lines up to the end of the header
    padded: bool  # a space follows each delimiter
    widest: int  # the header's width, or the usual row's where rows end in a delimiter
    media: frozenset[tuple[int, bool]]  # the `_media_cells` of the first rows


def read_csv(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    return _read(stream, label, request, _DELIMITERS)


def read_tsv(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    return _read(stream, label, request, "\t" + _DELIMITERS)


def _read(stream: BinaryIO, label: str, request: Request, delimiters: str) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    blocks = line_blocks(text_blocks(stream, label, request.encoding, request.notes), label)
    head: list[str] = []
    for lines in blocks:
        head += lines
        if len(head) >= SAMPLE_LINES or sum(map(len, head)) > CHUNK_BYTES:
            break
    layout = _find_layout(head[:SAMPLE_LINES], _chosen(request.delimiter) or delimiters, request)
    if layout is None:
        return
    header = [name.strip() for name in layout.header]
    if _media_cells(header):
        request.notes.unnamed_columns = len(header)
        request.notes.warn(
            "header",
            f"The first row of {label} was taken for its header, though it names a file. If the table has no header, "
            "name its columns in source.header, as in `[caption, media]`.",
        )
    for name, count in Counter(header).items():
        if count > 1 and request.expects(name):
            raise RecipeError(f"{label} has {count} columns named {name!r}. Rename all but one.")
    yield Chunk(0, header, {})
    for records in _records(chain([head[layout.skip :]], blocks), layout, label):
        for start in range(0, len(records), CHUNK_ROWS):
            yield _chunk(records[start : start + CHUNK_ROWS], header, layout, request)


def _chosen(delimiter: str | None) -> str | None:
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise RecipeError(f"source.delimiter is {delimiter!r}; it should be one character, such as ; or `tab`.")
    return delimiter


def _find_layout(lines: list[str], delimiters: str, request: Request) -> _Layout | None:
    """The header is the first row that has the recipe's columns, or else the first that is as wide as the table."""
    if declares := bool(lines and lines[0].lower().startswith("sep=") and len(lines[0].rstrip("\r\n")) == 5):
        delimiters = lines[0][4]
    expected = set(map(folded, request.expected))
    best: tuple[tuple[bool, bool, float], _Layout] | None = None
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
        if not rows:
            continue
        widths = Counter(len(cells) for _, cells in rows)
        width = max(widths, key=lambda width: (widths[width], width))
        named = next((row for row in rows if expected and expected <= set(map(folded, row[1]))), None)
        end, header = named or _first_full_row(rows, width)
        if request.header:
            named, end, header = None, int(declares), list(request.header)
        padded = lines[max(end - 1, 0)].count(f"{delimiter} ") >= len(header) - 1 > 0
        score = (named is not None, len(header) > 1, widths[len(header)] / len(rows))
        if best is None or score > best[0]:
            table = [cells for number, cells in rows if number >= end]
            widest = max(len(header), min(multimode(map(len, table))))
            best = score, _Layout(delimiter, header, end, padded, widest, frozenset().union(*map(_media_cells, table)))
    return best[1] if best else None


def _first_full_row(rows: list[Numbered], width: int) -> Numbered:
    # A spreadsheet pads a title with empty cells, and pandas leaves the name of its index empty.
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = min(width, sorted(filled)[len(filled) // 2])
    least = max(min(2, usual), usual - 1)
    return next(row for row, count in zip(rows, filled, strict=True) if count >= least)


def _records(blocks: Iterable[list[str]], layout: _Layout, label: str) -> Iterator[list[Numbered]]:
    lines: list[str] = []
    first = layout.skip + 1
    for block in chain(blocks, [None]):
        lines += block or []
        records: list[Numbered] = []
        at = 0
        while at < len(lines):
            start = at
            rest = map(lines.__getitem__, range(start, len(lines)))
            reader = csv.reader(rest, delimiter=layout.delimiter, skipinitialspace=layout.padded, strict=True)
            try:
                for cells in reader:
                    end = start + reader.line_num
                    if end - at > 1 and _swallows_rows(lines[at:end], layout):
                        raise csv.Error
                    records.append((first + at, cells))
                    at = end
            except csv.Error as error:
                if block is not None and "end of data" in str(error) and sum(map(len, lines[at:])) < CHUNK_BYTES:
                    break  # The quote may close in the next block.
                records.append((first + at, _with_stray_quotes(lines[at], first + at, layout, label)))
                at += 1
        yield records
        first, lines = first + at, lines[at:]


def _swallows_rows(lines: list[str], layout: _Layout) -> bool:
    """Whether a line within quotes is a row of its own: where the first line has media, it has that column's kind."""

    def media_in(line: str) -> set[tuple[int, bool]]:
        cells = line.split(layout.delimiter)
        return _media_cells(cells) if len(cells) >= len(layout.header) else set()

    first = media_in(lines[0])
    places = {place for place, _ in first}
    kinds = first | {cell for cell in layout.media if cell[0] in places}
    return any(kinds & media_in(line) for line in lines[1:])


def _media_cells(cells: list[str]) -> set[tuple[int, bool]]:
    """The place of each file name and URL, and whether it is a URL."""
    return {(place, is_url(cell.strip())) for place, cell in enumerate(cells) if names_media(cell) or is_url(cell)}


def _with_stray_quotes(line: str, number: int, layout: _Layout, label: str) -> list[str]:
    """A line such as `a.jpg,"Hello" she said`, whose quotes are part of its text. TSV is often written so."""
    cells = line.rstrip("\r\n").split(layout.delimiter)
    if len(cells) == len(layout.header) and (layout.delimiter == "\t" or line.count('"') % 2 == 0):
        plain = [cell.strip() for cell in cells]
        quoted = [len(cell) > 1 and cell[0] == cell[-1] == '"' and cell.count('"') == 2 for cell in plain]
        return [bare[1:-1] if whole else cell for cell, bare, whole in zip(cells, plain, quoted, strict=True)]
    raise RecipeError(
        f"{label}, line {number}: a quote is not closed where its cell ends, so rows would be lost. "
        'Put the whole cell in quotes, and write a quote within it as "".'
    )


def _chunk(records: list[Numbered], header: list[str], layout: _Layout, request: Request) -> Chunk:
    width = len(header)
    rows: list[list[str]] = []
    faults = {}
    for number, cells in records:
        # Files joined with `cat` repeat their header.
        if not "".join(cells).strip() or cells == layout.header:
            continue
        if len(cells) != width:
            # A delimiter too many moves the later cells along, and the one that falls off the end may be blank.
            if len(cells) > layout.widest or "".join(cells[width:]).strip():
                faults[len(rows)] = BadSample(
                    "unreadable",
                    f"Line {number} of the table has {len(cells)} cells, and its header has {width}. "
                    f"Put quotes around a cell that holds {layout.delimiter!r}.",
                )
            cells = (cells + [""] * width)[:width]
        rows.append(cells)
    columns: dict[str, Sequence[Any]] = {}
    for place, name in enumerate(header):
        if name and name not in columns and request.wants(name):
            columns[name] = [cells[place] or None for cells in rows]
    glimpse = [dict(zip(header, cells, strict=True)) for cells in rows[:GLIMPSE_ROWS]]
    return Chunk(len(rows), header, columns, faults=faults, decimal_comma=layout.delimiter == ";", glimpse=glimpse)
