"""Running just the code that was read, in a process that may outlive an edit or serve several recipes."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from mm_assets.errors import BuildError, RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe.code import Code, is_installed


class Imports:
    """One copy of the user's modules. They are in `sys.modules` just while that code runs, which may import late."""

    def __init__(self, code: Code) -> None:
        self._code = code
        own = {name: file for name, file in code.files.items() if not is_installed(file) and file.suffix == ".py"}
        packages = {name.partition(".")[0] for name in own} - {__name__.partition(".")[0]}
        # A file may have the name of a library that the build itself is using.
        self._names = {name for name in packages if not is_installed(getattr(sys.modules.get(name), "__file__", ""))}
        self._sources = {name: name for name in own if name.partition(".")[0] in self._names}
        """For each name that can be imported from `code`, the module of `code` that it stands for."""
        self._private = {name: f"{name}_{code.sha256[:12]}" for name in own if own[name] == code.folder / f"{name}.py"}
        self._sources |= {private: name for name, private in self._private.items()}
        self._names |= set(self._private.values())
        self._modules: dict[str, ModuleType] = {}

    def load(self, reference: str) -> Callable[..., Any]:
        name, _, attribute = reference.partition(":")
        file = self._code.files[name]
        self._require_unchanged_libraries()
        with self.active():
            try:
                hook: Callable[..., Any] | None = getattr(
                    importlib.import_module(self._private.get(name, name)), attribute, None
                )
            # A script's `sys.exit()` would otherwise end the build as if it had succeeded.
            except (Exception, SystemExit) as error:
                raise RecipeError(
                    f"Importing {file} for {reference} failed: {type(error).__name__}: {error}"
                ) from error
        if not callable(hook):
            raise RecipeError(f"{file} has no function {attribute!r}, which the recipe names as {reference}.")
        return hook

    @contextmanager
    def active(self) -> Iterator[None]:
        with _running:
            others = self._swap(self._modules)
            # New lists, since another thread may be going through the old ones for an import of its own.
            folder = str(self._code.folder)
            sys.path, sys.meta_path = [folder, *sys.path], [self, *sys.meta_path]
            try:
                yield
            finally:
                path = list(sys.path)
                with suppress(ValueError):
                    path.remove(folder)
                sys.path, sys.meta_path = path, [finder for finder in sys.meta_path if finder is not self]
                self._modules = self._swap(others)

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Python's import system calls this while the copy is active."""
        if (name := self._sources.get(fullname)) is None:
            return None
        loader = _ReadAlready(fullname, str(self._code.files[name]), self._code.contents[name])
        return importlib.util.spec_from_file_location(fullname, loader.path, loader=loader)

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(modules)
        return taken

    def _require_unchanged_libraries(self) -> None:
        """An installed module is imported once in a process, since few libraries bear a second import."""
        for (name, file), digest in zip(self._code.files.items(), self._code.file_digests, strict=True):
            if name not in self._sources.values():
                if name not in sys.modules:
                    _libraries[file] = digest
                elif _libraries.setdefault(file, digest) != digest:
                    raise BuildError(f"{file} has changed since this process imported it. Start the process again.")


class _ReadAlready(SourceFileLoader):
    """Runs the bytes that were hashed. The file may have been edited since, and its compiled copy may be older."""

    def __init__(self, fullname: str, path: str, content: bytes) -> None:
        super().__init__(fullname, path)
        self._content = content

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._content, self.path, "exec", dont_inherit=True)


def imports_of(code: Code, revision: str | None) -> Imports:
    """Hooks of one file share a copy. Another `revision` gets its own, since a module may load weights as it runs."""
    version = fingerprint(str(code.folder), list(map(str, code.files.values())), code.file_digests, revision)
    return _copies.get(version) or _copies.setdefault(version, Imports(code))


_copies: weakref.WeakValueDictionary[str, Imports] = weakref.WeakValueDictionary()
_libraries: dict[Path, str] = {}
_running = threading.RLock()
