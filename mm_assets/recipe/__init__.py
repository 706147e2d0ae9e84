"""The recipe: what to build, from what, and where."""

from mm_assets.recipe.loading import RecipeLike, as_recipe, load_recipe, make_recipe
from mm_assets.recipe.model import Recipe

__all__ = ["Recipe", "RecipeLike", "as_recipe", "load_recipe", "make_recipe"]
