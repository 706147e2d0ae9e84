"""The user's own code that a recipe names as `module:function`."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import re
import sys
from pathlib import Path

from mm_assets.errors import RecipeError

_REFERENCE = re.compile(r"[A-Za-z_][\w.]+:[A-Za-z_]\w*")


def is_hook(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def hook_file(reference: str, folder: Path) -> Path:
    """The file that holds a hook, found beside the recipe or on Python's path, without importing it."""
    if not is_hook(reference):
        raise RecipeError(f"{reference!r} should have the form module:function, such as mine:tidy.")
    name = reference.partition(":")[0]
    importlib.invalidate_caches()
    search = [str(folder), *sys.path]
    spec = None
    for part in name.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, search)
        search = list(spec.submodule_search_locations or []) if spec else []
    if spec is None:
        # Editable installs are found by finders of their own.
        try:
            spec = importlib.util.find_spec(name)
        except ImportError:
            spec = None
    if spec is None or spec.origin is None:
        raise RecipeError(f"There is no module {name!r} for {reference}. Put {name}.py in {folder}, or install it.")
    return Path(spec.origin)
