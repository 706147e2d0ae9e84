"""What a format's reader is asked for, and what it gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.sources.lookups import fields_of, filled, folded, inside, parents_of
from mm_assets.sources.notes import Notes

# Larger chunks are slower: their rows live long enough for the garbage collector to visit them again and again.
CHUNK_ROWS = 1024
CHUNK_BYTES = 32 * 1024**2
GLIMPSE_ROWS = 20
NAME_COLUMN = "__key__"
TABLE_COLUMN = "__table__"
"""For a template of paths: the name of the row's table, up to its first dot."""

# A row, or why it could not be parsed; and about how many bytes it took.
SizedRecord = tuple[dict[str, Any] | BadSample, int]


@dataclass(frozen=True)
class Request:
    """`expected` are the recipe's columns, by which a reader also finds a header. `everything` adds the rest."""

    expected: tuple[str, ...] = ()
    everything: bool = True
    encoding: str | None = None
    delimiter: str | None = None
    header: tuple[str, ...] = ()
    """The names of the columns of a table that has none."""
    optional: tuple[str, ...] = ()
    """Read where the source has them, such as the columns that the recipe makes."""
    notes: Notes = field(default_factory=Notes)

    @cached_property
    def _read(self) -> set[str]:
        fields = (each for name in (*self.expected, *self.optional) for each in (name, *fields_of(name)))
        return {folded(column) for name in fields for column in (name, *parents_of(name))}

    def expects(self, name: str) -> bool:
        return folded(name) in self._read

    def wants(self, name: str) -> bool:
        return self.everything or self.expects(name)


@dataclass
class Chunk:
    """Consecutive rows of one file, by column. `header` also names the columns that were not read.

    With `fixed`, the header holds for the whole file; otherwise a later row may bring another column.
    """

    size: int
    header: Sequence[str]
    columns: dict[str, Sequence[Any]]
    fixed: bool = True
    faults: dict[int, BadSample] = field(default_factory=dict)
    decimal_comma: bool = False
    sheet: str = ""
    glimpse: Sequence[dict[str, Any]] = ()
    """A few rows with the columns that were not read too, as far as those can be had for nothing."""

    def column(self, name: str) -> Sequence[Any]:
        """The cells under `name`, however the file spells it, or else those that it leads to; or nulls."""
        if name in self.columns and self.fixed:
            return self.columns[name]
        spellings = sorted((key for key in self.columns if folded(key) == folded(name)), key=lambda key: key != name)
        if len(spellings) == 1:
            return self.columns[spellings[0]]
        if not spellings:
            return self._derived(name)
        rows = zip(*(self.columns[key] for key in spellings), strict=True)
        return [next((cell for cell in cells if cell is not None), None) for cells in rows]

    def _derived(self, name: str) -> Sequence[Any]:
        if fields_of(name) != [name]:
            return filled(name, self.column)
        there = set(map(folded, self.columns))
        if parent := next((parent for parent in parents_of(name) if folded(parent) in there), None):
            return [inside(cell, name[len(parent) + 1 :]) for cell in self.column(parent)]
        return [None] * self.size


def record_chunks(records: Iterable[SizedRecord], request: Request) -> Iterator[Chunk]:
    """Chunks of rows that each name their own columns."""
    held: list[dict[str, Any]] = []
    faults: dict[int, BadSample] = {}
    weight = 0
    for record, size in records:
        if isinstance(record, BadSample):
            faults[len(held)] = record
            record = {}
        held.append(record)
        weight += size
        if len(held) >= CHUNK_ROWS or weight >= CHUNK_BYTES:
            yield _by_column(held, faults, request)
            held, faults, weight = [], {}, 0
    if held:
        yield _by_column(held, faults, request)


def _by_column(records: list[dict[str, Any]], faults: dict[int, BadSample], request: Request) -> Chunk:
    header = list(dict.fromkeys(chain.from_iterable(records)))
    wanted = [name for name in header if name == NAME_COLUMN or request.wants(name)]
    columns: dict[str, Sequence[Any]] = {name: [record.get(name) for record in records] for name in wanted}
    return Chunk(len(records), header, columns, fixed=False, faults=faults, glimpse=records[:GLIMPSE_ROWS])
