"""The code location that `workspace.yaml` and `mm-assets ui` load."""

from mm_assets.home import find_recipes
from mm_assets.orchestration.factory import standalone_definitions

defs = standalone_definitions(find_recipes())
