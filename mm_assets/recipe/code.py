"""What can be known of a column's code without running it, and running just the code that was read."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from mm_assets.errors import RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe.hooks import hook_file, load_hook

_Definition = ast.FunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Code:
    """The module of a `module:name`, and every module beside the recipe that it imports, directly or not."""

    reference: str
    folder: Path
    files: dict[str, Path]
    """By module name."""
    digest: str
    """Of the files' content and of `name`, wherever the files lie."""
    tree: ast.Module

    @property
    def takes_device(self) -> bool:
        """True also where the module's own text does not show the arguments, as for a name that it imports."""
        defined = {node.name: node for node in self.tree.body if isinstance(node, _Definition)}
        return _takes_device(self.reference.partition(":")[2], defined)

    def load(self) -> Callable[..., Any]:
        """A process may outlive an edit, or serve two recipes, so modules that it imported before are not trusted."""
        # The time at which a process began is known only to the second.
        began = psutil.Process().create_time() - 2
        edited = any(file.stat().st_ctime > began for file in self.files.values())
        for name, file in self.files.items():
            imported = getattr(sys.modules.get(name), "__file__", None)
            is_installed = str(imported).startswith((sys.prefix, sys.base_prefix))
            if imported and (edited if imported == str(file) else not is_installed):
                del sys.modules[name]
                package, _, last = name.rpartition(".")
                getattr(sys.modules.get(package), "__dict__", {}).pop(last, None)
            # Python takes its compiled copy for current after an edit of equal length within the same second.
            with suppress(OSError):
                if edited and file.is_relative_to(self.folder):
                    Path(importlib.util.cache_from_source(str(file))).unlink()
        sys.path.insert(0, str(self.folder))
        try:
            return load_hook(self.reference, self.folder, self.digest)
        finally:
            sys.path.remove(str(self.folder))
            if str(self.folder) not in sys.path:
                sys.path.append(str(self.folder))


def read_code(reference: str, folder: Path) -> Code:
    module, _, attribute = reference.partition(":")
    files, trees, digests = {module: hook_file(reference, folder)}, {}, []
    waiting = [module]
    for name in waiting:
        content = files[name].read_bytes()
        digests.append(hashlib.sha256(content).hexdigest())
        try:
            trees[name] = ast.parse(content, str(files[name]))
        except (SyntaxError, ValueError) as error:
            raise RecipeError(f"{files[name]} is not valid Python: {error}.") from None
        package = name if files[name].name == "__init__.py" else name.rpartition(".")[0]
        for other in _imports(trees[name], package):
            if other not in files and (file := _file_beside(other, folder)):
                files[other] = file
                waiting.append(other)
    if {attribute, "*", "__getattr__"}.isdisjoint(_bound_names(trees[module])):
        raise RecipeError(f"{files[module]} has no function or class {attribute!r}.")
    return Code(reference, folder, files, fingerprint(attribute, digests), trees[module])


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Each name that may be a module which `tree` imports, with the packages above it."""
    names = [package]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names += [".".join(filter(None, (start, node.module, alias.name))) for alias in node.names]
    for parts in (name.split(".") for name in names if name):
        # A recipe may lie in this package's own checkout.
        if parts[0] != __name__.partition(".")[0]:
            yield from (".".join(parts[: end + 1]) for end in range(len(parts)))


def _file_beside(module: str, folder: Path) -> Path | None:
    place = folder.joinpath(*module.split("."))
    return next(filter(Path.is_file, (place / "__init__.py", place.with_suffix(".py"))), None)


def _bound_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _takes_device(name: str, defined: dict[str, _Definition]) -> bool:
    node = defined.pop(name, None)
    if isinstance(node, ast.ClassDef):
        methods = {item.name: item for item in node.body if isinstance(item, ast.FunctionDef)}
        if "__init__" not in methods:
            fields = [ast.unparse(item.target) for item in node.body if isinstance(item, ast.AnnAssign)]
            return "device" in fields or any(_takes_device(ast.unparse(base), defined) for base in node.bases)
        node = methods["__init__"]
    return node is None or any(argument.arg == "device" for argument in (*node.args.args, *node.args.kwonlyargs))
