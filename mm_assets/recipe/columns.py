"""The recipe's `columns`: their keys, and the order in which they are made."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Literal

from pydantic import Field, JsonValue, model_validator

from mm_assets.recipe.values import Count, Names, Natural, Section, Text, matching

ColumnName = Annotated[str, matching(r"[A-Za-z][A-Za-z0-9_]{0,63}", "a letter, then up to 63 letters, digits or `_`")]


class Column(Section):
    """Each column's name has these keys under it. `name: mine:score` is short for `use`. See [columns](columns.md)."""

    use: Text = Field(
        description="`module:name` of a function, or of a class that is made once in each worker and then called."
    )
    options: dict[str, JsonValue] = Field({}, description="Keyword arguments of the class, or of the function.")
    needs: Names = Field((), description="Columns that it reads: the source's, or made ones.")
    frames: Natural = Field(1, description="At most so many, evenly spaced over the clip. With 0 nothing is decoded.")
    short_side: Count = Field(224, description="Frames are shrunk to this, and never enlarged.")
    revision: Text | None = Field(None, description="Any text. Change it to compute the column again.")
    batch_size: Literal["auto"] | Count = Field("auto", description="Items in a call. `auto` is 16.")
    store: bool = Field(True, description="`false` keeps the value out of the shards.")

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: object) -> object:
        return {"use": value} if isinstance(value, str) else value


def in_order(columns: Mapping[str, Column], first: Collection[str]) -> list[str]:
    """Each column after those that it needs. Those of `first` come as early as that allows; otherwise as written."""
    needs = {name: [other for other in column.needs if other in columns] for name, column in columns.items()}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        circle = " needs ".join(f"`{name}`" for name in reversed(error.args[1]))
        raise ValueError(f"the columns' `needs` form a circle: {circle}; take one of them out") from None
    ordered: dict[str, None] = {}

    def after_its_needs(name: str) -> Iterator[str]:
        if name not in ordered:
            for other in needs[name]:
                yield from after_its_needs(other)
            yield name

    for name in sorted(columns, key=lambda name: name not in first):
        for due in after_its_needs(name):
            ordered[due] = None
    return list(ordered)
