"""`make` for multimodal training data."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mm_assets.errors import MMAssetsError
    from mm_assets.exporting.folder import ExportResult, export
    from mm_assets.items import Failure, Item, Reject
    from mm_assets.orchestration.building import build
    from mm_assets.orchestration.component import RecipeComponent
    from mm_assets.orchestration.factory import build_definitions
    from mm_assets.orchestration.resources import ComputeResource, TextEncoderResource, VideoEncoderResource
    from mm_assets.planning.status import status
    from mm_assets.recipe import Recipe, load_recipe
    from mm_assets.report.summary import BuildResult

__all__ = [
    "BuildResult",
    "ComputeResource",
    "ExportResult",
    "Failure",
    "Item",
    "MMAssetsError",
    "Recipe",
    "RecipeComponent",
    "Reject",
    "TextEncoderResource",
    "VideoEncoderResource",
    "build",
    "build_definitions",
    "export",
    "load_recipe",
    "status",
]

# Imported on first use, so that a trainer that imports mm_assets.training never imports Dagster.
_MODULES = {
    "BuildResult": "report.summary",
    "ComputeResource": "orchestration.resources",
    "ExportResult": "exporting.folder",
    "Failure": "items",
    "Item": "items",
    "MMAssetsError": "errors",
    "Recipe": "recipe",
    "RecipeComponent": "orchestration.component",
    "Reject": "items",
    "TextEncoderResource": "orchestration.resources",
    "VideoEncoderResource": "orchestration.resources",
    "build": "orchestration.building",
    "build_definitions": "orchestration.factory",
    "export": "exporting.folder",
    "load_recipe": "recipe",
    "status": "planning.status",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mm_assets' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mm_assets.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """`dg` finds the component by going through these."""
    return __all__
