"""The code location that `workspace.yaml` and `mm-assets ui` load."""

import os

from mm_assets.home import RECIPES_VARIABLE, as_variable, recipe_files
from mm_assets.orchestration.factory import standalone_definitions

_recipes = recipe_files()
# Each run is a child of this process and loads the module anew. It is to have these recipes, whatever is saved since.
os.environ[RECIPES_VARIABLE] = as_variable(_recipes)
defs = standalone_definitions(_recipes)
