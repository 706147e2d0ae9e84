"""The names that one recipe takes in Dagster. Each carries the recipe's, so they merge into a team's own."""

from __future__ import annotations

from dataclasses import dataclass

import dagster as dg

from mm_assets.recipe import Recipe

RECIPE_TAG = "mm_assets/recipe"
PLAN_TAG = "mm_assets/plan"
"""On the runs that finish a plan: its token."""
DRIVER_TAG = "mm_assets/driver"
"""On the runs of `mm-assets build`."""
OUTPUT_TAG = "mm_assets/output"
"""On those runs too: a digest of the output whose build lock they hold."""
PROCESS_TAG = ".dagster/mm_assets_process"
"""The host, id and start time of the run's process. The prefix hides it in the UI."""


@dataclass(frozen=True)
class Names:
    recipe: Recipe

    def of(self, thing: str) -> str:
        """For an op, job, resource, sensor or schedule."""
        return f"{self.group}_{thing}"

    def private(self, thing: str) -> str:
        """For an op or resource that no user names. No column's op can have this name."""
        return f"{self.group}__{thing}"

    @property
    def group(self) -> str:
        """A Python identifier, as a resource's key must be."""
        name = self.recipe.name.replace("-", "_")
        return f"recipe_{name}" if name[0].isdigit() else name

    def asset(self, name: str) -> dg.AssetKey:
        return dg.AssetKey([self.recipe.name, name])

    @property
    def partitions(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.of("shards"))
