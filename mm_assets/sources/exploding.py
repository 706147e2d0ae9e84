"""`source.explode`: a row for each item of some columns' lists, as for the clips of one video."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.sources.cells import unpacked
from mm_assets.sources.chunks import Chunk
from mm_assets.sources.lookups import folded


def exploded(chunk: Chunk, names: Sequence[str]) -> Chunk:
    origins: list[int] = []
    items: list[Sequence[Any]] = []
    faults = {}
    for number, cells in enumerate(zip(*map(chunk.column, names), strict=True)):
        lists = [cell if isinstance(cell, list | tuple) else [cell] for cell in map(unpacked, cells)]
        fault, lengths = chunk.faults.get(number), [len(each) for each in lists]
        if not fault and (len(set(lengths)) > 1 or not lengths[0]):
            counts = ", ".join(f"{length} in {name!r}" for name, length in zip(names, lengths, strict=True))
            fault = BadSample("unreadable", f"source.explode needs lists of one length, and the row has {counts}.")
        if fault:
            faults[len(items)] = fault
        items += [cells] if fault else zip(*lists, strict=True)
        origins += [number] * (len(items) - len(origins))
    places = {folded(name): place for place, name in enumerate(names)}
    columns: dict[str, Sequence[Any]] = {
        name: [cells[number] for number in origins]
        for name, cells in chunk.columns.items()
        if folded(name) not in places
    }
    columns |= {name: [row[places[folded(name)]] for row in items] for name in names}
    return replace(chunk, size=len(origins), columns=columns, faults=faults)
