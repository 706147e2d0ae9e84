"""The code location that `workspace.yaml` and `mm-assets ui` load."""

from mm_assets.home import recipe_files
from mm_assets.orchestration.factory import standalone_definitions

defs = standalone_definitions(recipe_files())
