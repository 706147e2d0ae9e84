"""The user's own code that a recipe names as `module:function`."""

from __future__ import annotations

import hashlib
import importlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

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


def load_hook(reference: str, folder: Path, version: str = "") -> Callable[..., Any]:
    """A file beside the recipe is run again when its content or `version` is new."""
    file = hook_file(reference, folder)
    name, _, attribute = reference.partition(":")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        module = _run_file(file, version) if file == folder / f"{name}.py" else importlib.import_module(name)
    # A script's `sys.exit()` would otherwise end the build as if it had succeeded.
    except (Exception, SystemExit) as error:
        raise RecipeError(f"Importing {file} for {reference} failed: {type(error).__name__}: {error}") from error
    hook: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(hook):
        raise RecipeError(f"{file} has no function {attribute!r}, which the recipe names as {reference}.")
    return hook


def private_name(file: Path, code: bytes, version: str) -> str:
    """The name under which a file beside the recipe is imported."""
    return f"{file.stem}_{hashlib.sha256(bytes(file) + code + version.encode()).hexdigest()[:12]}"


def _run_file(file: Path, version: str) -> ModuleType:
    """Import by place and content: two recipes may each have a `mine.py`, and a daemon must see an edit."""
    code = file.read_bytes()
    name = private_name(file, code, version)
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(code, file, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
