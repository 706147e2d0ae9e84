"""A recipe as a Dagster Component, for a `dg` project."""

from pathlib import Path

import dagster as dg
from pydantic import Field

from mm_assets.orchestration.factory import build_definitions


class RecipeComponent(dg.Component, dg.Model, dg.Resolvable):
    """The assets, checks, jobs, sensors and schedule of an mm-assets recipe.

    Example:
        .. code-block:: yaml

            type: mm_assets.RecipeComponent
            attributes:
              recipe: recipe.yaml
    """

    recipe: str = Field(description="The recipe's YAML file. A relative path starts at this component's folder.")
    run_tags: dict[str, str] = Field(default_factory=dict, description="Tags for the runs of the recipe's jobs.")
    pool: str | None = Field(default="gpu", description="The concurrency pool of the encoding steps, or null for none.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_definitions(context.path / Path(self.recipe).expanduser(), None, self.run_tags, self.pool)
