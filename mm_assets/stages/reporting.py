"""Gathers what the stages saw into a version's report."""

from __future__ import annotations

from collections.abc import Mapping

from mm_assets.recipe import Recipe
from mm_assets.shards.manifest import Manifest
from mm_assets.stages.ledger import ShardState
from mm_assets.storage import Storage


def add_report(
    recipe: Recipe, storage: Storage, folder: str, manifest: Manifest, states: Mapping[str, ShardState]
) -> None:
    """Write `report.html` into `folder`, which holds the rest of the version. The previous one is still current."""
