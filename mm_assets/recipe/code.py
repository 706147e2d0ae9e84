"""What can be known of the user's code without running it."""

from __future__ import annotations

import ast
import hashlib
import site
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mm_assets.errors import RecipeError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe.hooks import hook_file

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))

_Definition = ast.FunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Code:
    """The module of a `module:name`, and every module of the user's that it imports, directly or not."""

    reference: str
    folder: Path
    files: dict[str, Path]
    """By module name, the reference's own first."""
    contents: dict[str, bytes]
    """Of each file, as it was read."""

    @property
    def file_digests(self) -> list[str]:
        return [hashlib.sha256(content).hexdigest() for content in self.contents.values()]

    @property
    def digest(self) -> str:
        """Of the files' content and of `name`, wherever the files lie."""
        return fingerprint(self.reference.partition(":")[2], self.file_digests)

    @property
    def sha256(self) -> str:
        """Of the one file, or of the digests of several."""
        first, *others = self.file_digests
        return hashlib.sha256("".join([first, *others]).encode()).hexdigest() if others else first

    @property
    def takes_device(self) -> bool:
        """True also where the module's own text does not show the arguments, as for a name that it imports."""
        module, _, attribute = self.reference.partition(":")
        defined = {node.name: node for node in self.tree(module).body if isinstance(node, _Definition)}
        return _takes_device(attribute, defined)

    def tree(self, module: str) -> ast.Module:
        try:
            return ast.parse(self.contents[module], str(self.files[module]))
        except (SyntaxError, ValueError) as error:
            raise RecipeError(f"{self.files[module]} is not valid Python: {error}.") from None


def is_installed(file: object) -> bool:
    return str(file).startswith(_INSTALLED)


def find_code(reference: str, folder: Path) -> Code:
    """The code of any hook. A file that does not parse is left for the import to complain of."""
    module = reference.partition(":")[0]
    code = Code(reference, folder, {module: hook_file(reference, folder)}, {})
    files, waiting, top = code.files, [module], module.partition(".")[0]
    root = files[module].parents[module.count(".") + (files[module].name == "__init__.py")]
    for name in waiting:
        code.contents[name] = files[name].read_bytes()
        package = name if files[name].name == "__init__.py" else name.rpartition(".")[0]
        with suppress(RecipeError):
            for other in _imports(code.tree(name), package):
                # An installed package lies beside all the others, which are not the user's.
                roots = (folder, root) if other.partition(".")[0] == top or not is_installed(root) else (folder,)
                if other not in files and (file := _file_in(roots, other)):
                    files[other] = file
                    waiting.append(other)
    return code


def read_code(reference: str, folder: Path) -> Code:
    """A column's code, refused unless all of it parses and has the name."""
    code, (module, _, attribute) = find_code(reference, folder), reference.partition(":")
    trees = {name: code.tree(name) for name in code.files}
    if {attribute, "*", "__getattr__"}.isdisjoint(_bound_names(trees[module])):
        raise RecipeError(f"{code.files[module]} has no function or class {attribute!r}.")
    return code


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


def _file_in(roots: Iterable[Path], module: str) -> Path | None:
    places = (root.joinpath(*module.split(".")) for root in roots)
    files = (file for place in places for file in (place / "__init__.py", place.with_suffix(".py")))
    return next(filter(Path.is_file, files), None)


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
