"""Running just the code that was read, in a process that may outlive an edit or serve several recipes."""

from __future__ import annotations

import importlib.util
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from mm_assets.fingerprints import fingerprint
from mm_assets.recipe.code import Code, is_installed
from mm_assets.recipe.hooks import load_hook, private_name


class Imports:
    """One copy of the user's modules. They are in `sys.modules` just while that code runs, which may import late."""

    def __init__(self, code: Code, version: str) -> None:
        self._folder, self._version = code.folder, version
        own = {name: file for name, file in code.files.items() if not is_installed(file)}
        packages = {name.partition(".")[0] for name in own} - {__name__.partition(".")[0]}
        # A file may have the name of a library that the build itself is using.
        self._names = {name for name in packages if not is_installed(getattr(sys.modules.get(name), "__file__", ""))}
        self._names |= {private_name(file, file.read_bytes(), version) for file in own.values()}
        self._modules: dict[str, ModuleType] = {}
        # Python takes its compiled copy for current after any edit that keeps the size and the mtime's second.
        for file in own.values():
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()

    def load(self, reference: str) -> Callable[..., Any]:
        with self.active():
            return load_hook(reference, self._folder, self._version)

    @contextmanager
    def active(self) -> Iterator[None]:
        with _running:
            others = self._swap(self._modules)
            sys.path.insert(0, str(self._folder))
            try:
                yield
            finally:
                with suppress(ValueError):
                    sys.path.remove(str(self._folder))
                self._modules = self._swap(others)

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(modules)
        return taken


def imports_of(code: Code, revision: str | None) -> Imports:
    """Columns of one file share a copy. Another `revision` gets its own, since a module may load weights as it runs."""
    version = fingerprint(str(code.folder), list(map(str, code.files.values())), code.file_digests, revision)
    return _copies.get(version) or _copies.setdefault(version, Imports(code, version))


_copies: weakref.WeakValueDictionary[str, Imports] = weakref.WeakValueDictionary()
_running = threading.RLock()
