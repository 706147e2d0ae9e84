"""The recipe's `columns`: their keys, and the order in which they are made."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from mm_assets.recipe.built_ins import BUILT_INS, Options
from mm_assets.recipe.values import Count, Names, Natural, Section, Text, matching

ColumnName = Annotated[str, matching(r"[A-Za-z][A-Za-z0-9_]{0,63}", "a letter, then up to 63 letters, digits or `_`")]


class Column(Section):
    """Under each new [column](columns.md)'s name. `score: mine:rate` is short for `score: {use: mine:rate}`."""

    use: Text = Field(
        description="A [built-in](footage.md#built-in-columns)'s name; or `module:name` of a function, or of a class "
        "that is made once in each worker and then called."
    )
    options: dict[str, JsonValue] = Field(
        {}, description="Keyword arguments for the built-in, the class or the function."
    )
    needs: Names = Field(
        (), description="Other columns whose values the code is given: the source's, or those under `columns`."
    )
    frames: Natural = Field(
        1,
        description="Most frames that the code is given, evenly spaced over the clip. With 0 nothing is decoded. A "
        "built-in has its own default.",
    )
    short_side: Count = Field(
        224,
        description="The frames' shorter side is shrunk to this many pixels, and never enlarged. A built-in has its "
        "own default.",
    )
    revision: Text | None = Field(
        None,
        description="Any text: change it to compute the column again. For a built-in with a hub model, that model's "
        "branch, tag or commit.",
    )
    batch_size: Literal["auto"] | Count = Field(
        "auto", description="Rows in each call of the code. `auto` is 16 for your own code."
    )
    store: bool = Field(
        True,
        description="With `false` the value serves filters, captions and other columns, and is not written to the "
        "samples.",
    )

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: object) -> object:
        keys = {"use": value} if isinstance(value, str) else value
        built_in = BUILT_INS.get(str(keys.get("use"))) if isinstance(keys, dict) else None
        if not (built_in and isinstance(keys, dict)):
            return keys
        return {"frames": built_in.frames, "short_side": built_in.short_side} | keys

    @model_validator(mode="after")
    def _fits_built_in(self) -> Self:
        if self.is_built_in:
            if self.frames < (least := 2 if self.use == "motion" else 1):
                raise ValueError(f"`{self.use}` needs `frames` of at least {least}")
            known = BUILT_INS[self.use].options
            if unknown := sorted(self.options.keys() - known.model_fields.keys()):
                listed = ", ".join(known.model_fields) or "none"
                raise ValueError(f"`{self.use}` has no option `{unknown[0][:60]}`; its options are: {listed}")
            try:
                known.model_validate(self.options)
            except ValidationError as error:
                problem = error.errors()[0]
                message = re.sub("^(Value error,|Input) ", "", problem["msg"])
                raise ValueError(f"{''.join(f'options.{name} ' for name in problem['loc'][:1])}{message}") from None
        return self

    @property
    def is_built_in(self) -> bool:
        return self.use in BUILT_INS

    @property
    def built_in_options(self) -> Options:
        return BUILT_INS[self.use].options.model_validate(self.options)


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


def depending_on(columns: Mapping[str, Column], names: Collection[str]) -> list[str]:
    """`names`, and the columns that need one of them, directly or not."""
    found = set(names)
    for name in in_order(columns, ()):
        found.update([name] if found.intersection(columns[name].needs) else [])
    return [name for name in columns if name in found]
