"""Telling a build's output and Dagster's folder from the source that lies around them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

_OF_AN_OUTPUT = {"work", "versions", "current", "current.json", "catalog"}
_OF_AN_OUTPUT |= {"forgetting", "forgotten.json", "rollback.json"}
_OF_DAGSTER = {"history", "schedules", "storage", "logs", "dagster.yaml", "recipes.json"}


class Outputs:
    """For one listing of a local folder, or of an fsspec `store`. Each folder is looked into at most once."""

    def __init__(self, store: Any = None) -> None:
        self._exists: Callable[[str], bool] = store.exists if store else os.path.exists
        self._list: Callable[[str], Iterable[str]] = functools.partial(store.ls, detail=False) if store else os.listdir
        self._read: Callable[[str], bytes] = store.cat_file if store else lambda path: Path(path).read_bytes()
        self.is_output = functools.cache(self._is_output)
        self._is_home = functools.cache(lambda folder: self._exists(f"{folder}/history/runs.db"))

    def hold(self, folder: str, name: str) -> bool:
        """Whether the file `name` in `folder` belongs to Dagster, or to an output that lies deeper than `folder`."""
        for depth, part in enumerate(name.split("/")):
            if (depth and part in _OF_AN_OUTPUT and self.is_output(folder)) or self.is_dagsters(folder, part):
                return True
            folder = f"{folder}/{part}"
        return False

    def is_dagsters(self, folder: str, name: str) -> bool:
        return name in _OF_DAGSTER and self._is_home(folder)

    def _is_output(self, folder: str) -> bool:
        """A first build has only `work/`, and a user may have deleted `work/`."""
        if self._exists(f"{folder}/work/locks") or self._exists(f"{folder}/work/plan/plan.json"):
            return True
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for version in self._list(f"{folder}/versions"):
                # Other tools have numbered versions and manifests too.
                with suppress(FileNotFoundError, NotADirectoryError):
                    path = f"{folder}/versions/{version.rstrip('/').rpartition('/')[2]}/manifest.json"
                    if b'"rejected_by_reason"' in self._read(path):
                        return True
        return False
