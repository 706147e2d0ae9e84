"""A recipe's stages, and which lead to which."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mm_assets.encoders.models import Model
from mm_assets.engine.stage import CachedStage, Stage, WholeStage
from mm_assets.recipe import Recipe

Models = Mapping[str, Model[Any]]
"""By role."""


class Pipeline:
    """The stages come in an order in which they can run. The first reads the media, and the last packs the tar."""

    def __init__(self, recipe: Recipe, stages: Sequence[Stage]) -> None:
        self.recipe = recipe
        self.stages = {stage.name: stage for stage in stages}
        self.first, self.last = stages[0].name, stages[-1].name
        self.inputs: dict[str, list[str]] = {}
        """For each stage, all those that lead to it, in their order."""
        for stage in stages:
            earlier = {name for before in stage.follows for name in (before, *self.inputs[before])}
            self.inputs[stage.name] = [name for name in self.stages if name in earlier]
        self.whole = next((stage for stage in stages if isinstance(stage, WholeStage)), None)
        self.cutter = next((stage.name for stage in stages if stage.cuts), None)

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages.values())

    def after(self, stage: str | None) -> list[str]:
        """The stages that `stage` leads to."""
        return [name for name, inputs in self.inputs.items() if stage in inputs]

    def models(self) -> Models:
        """As the recipe sets them."""
        return {stage.role: model for stage in self if (model := stage.model())}

    def counted_as(self, what: str) -> list[str]:
        """The stages whose results count as `texts`, `media` or `values`."""
        return [stage.name for stage in self if isinstance(stage, CachedStage) and stage.counts_as == what]

    @property
    def shares_frames(self) -> bool:
        """Whether stages keep decoded frames on the disk for later ones."""
        return any(stage.uses_up for stage in self)
