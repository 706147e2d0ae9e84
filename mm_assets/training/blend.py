"""Reading a loader's `path` argument: one dataset, or several to blend."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mm_assets.errors import UsageError
from mm_assets.shards.dataset import find_numbered_version

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike] | Sequence[tuple[PathLike, float]] | Mapping[Any, float]


def read_blend(path: Paths, weights: Sequence[float] | None) -> tuple[list[Any], list[float] | None]:
    """The datasets that `path` names, and their weights if it gives any.

    A blend is `{path: weight}`, `[(path, weight)]`, or a list of paths with or without `weights`. A list of tar
    files without weights is one dataset, and stays a list.
    """
    items: list[Any]
    if isinstance(path, Mapping):
        items = list(path.items())
    else:
        items = list(path) if isinstance(path, list | tuple) else [path]
    if not items:
        raise UsageError("No dataset was given: `path` is empty.")
    if all(isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], int | float) for item in items):
        if weights is not None:
            raise UsageError("Weights were given both in `path` and as `weights`. Give them once.")
        items, weights = [item[0] for item in items], [item[1] for item in items]
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    if weights is None:
        shards = len(items) > 1 and all(isinstance(item, str) and item.endswith(".tar") for item in items)
        return [items] if shards else items, None
    if len(weights) != len(items):
        raise UsageError(f"There are {len(items)} datasets and {len(weights)} weights. Give one weight for each.")
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise UsageError(f"Weights must be zero or more, and not all zero; got {list(weights)}.")
    return items, [float(weight) for weight in weights]


def resumed_paths(given: Sequence[Any], saved: Sequence[Mapping[str, Any]]) -> list[Any]:
    """The given datasets, each at the version that a state saved. Its paths are not used: data may have moved."""
    return [
        find_numbered_version(path, dataset["version"])
        if isinstance(path, str) and isinstance(dataset["version"], int)
        else path
        for path, dataset in zip(given, saved, strict=True)
    ]
