"""The files that `source.path` names: one file, a glob, a range in braces or a folder, local or remote."""

from __future__ import annotations

import functools
import glob
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from braceexpand import braceexpand

from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Recipe
from mm_assets.sources.outputs import Outputs
from mm_assets.sources.stores import open_store, stamp_of, store_errors
from mm_assets.sources.suffixes import TABLES, suffix_of
from mm_assets.urls import is_url, public_url

_BRACES = re.compile(r"\{[^{}]*(?:\.\.|,)[^{}]*\}")
_PATTERN = re.compile(rf"[*?\[]|{_BRACES.pattern}")
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir")


@dataclass(frozen=True, slots=True)
class SourceFile:
    location: str  # a local path, an HTTP URL, or a path in `store`
    name: str  # relative to the source's folder, with forward slashes
    store: Any = None
    listed_stamp: str = ""

    @property
    def label(self) -> str:
        return public_url(self.store.unstrip_protocol(self.location) if self.store else self.location)

    def stamp(self) -> str:
        if self.store:
            return self.listed_stamp
        if is_http(self.location):
            from mm_assets.sources.web_tables import url_stamp

            return url_stamp(self.location)
        return file_signature(self.location)

    def open(self) -> AbstractContextManager[BinaryIO]:
        """A stream that can seek."""
        return self._open_remote() if self.store or is_http(self.location) else open(self.location, "rb")

    @contextmanager
    def _open_remote(self) -> Iterator[BinaryIO]:
        if self.store:
            with store_errors(self.label), self.store.open(self.location, "rb", block_size=4 * 1024**2) as stream:
                yield stream
            return
        from mm_assets.sources.web_tables import download_to

        with tempfile.TemporaryFile() as copy:
            download_to(self.location, copy)
            copy.seek(0)
            yield copy


def is_http(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def stat_signature(stat: os.stat_result) -> str:
    """Two files that one loop wrote can agree in all but the inode."""
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"


def file_signature(path: str | os.PathLike[str]) -> str:
    """Changes when the file does. The ctime catches a replacement that kept the size and the mtime."""
    try:
        return stat_signature(os.stat(path))
    except (OSError, ValueError):
        return "missing"


def located(recipe: Recipe, path: str) -> str:
    """A path of the recipe, as an absolute local path or a remote URL."""
    return recipe.resolve(unquote(path[len("file://") :]) if path.startswith("file://") else path)


def is_zipped(recipe: Recipe) -> bool:
    """Whether the source is one zip file, which stands for the folder that it holds."""
    path = recipe.source.path.partition("?")[0] if is_http(recipe.source.path) else recipe.source.path
    is_one = os.path.isfile(located(recipe, path)) or (is_url(path) and not _PATTERN.search(path))
    return path.lower().endswith(".zip") and is_one


def source_folder(recipe: Recipe) -> str:
    """The table's folder; for a pattern, the part before it varies. Needs no network."""
    location = located(recipe, recipe.source.path)
    if not is_url(location):
        if os.path.exists(location):
            return location if os.path.isdir(location) else os.path.dirname(location)
        typed = recipe.source.path
        return located(recipe, os.path.dirname(_PATTERN.split(typed, maxsplit=1)[0]) or ".")
    if is_http(location):
        scheme, _, rest = _BRACES.split(location.partition("?")[0], maxsplit=1)[0].partition("://")
        return f"{scheme}://{rest.rpartition('/')[0] or rest}"
    fixed = _PATTERN.split(location, maxsplit=1)[0]
    return fixed.rpartition("/")[0] if fixed != location or suffix_of(fixed) in (*TABLES, "txt") else fixed.rstrip("/")


def find_files(recipe: Recipe) -> tuple[list[SourceFile], bool]:
    """The files in order, and whether they are a folder's, among which the tables have yet to be picked."""
    location = located(recipe, recipe.source.path)
    if is_http(location):
        folder = source_folder(recipe)
        names = ((url, url.partition("?")[0][len(folder) + 1 :] or urlsplit(url).path) for url in _expanded(location))
        return [SourceFile(url, name) for url, name in names], False
    files, whole_folder = _remote_files(recipe, location) if is_url(location) else _local_files(recipe, location)
    if not files:
        problem = (
            "holds no files" if whole_folder else "matches no file" if _PATTERN.search(location) else "is not there"
        )
        raise RecipeError(f"The source {public_url(location)} {problem}. Check source.path.")
    return sorted(files, key=lambda file: file.name), whole_folder


def _expanded(pattern: str) -> list[str]:
    """`a-{08..10}.tar` as three names, and `{train,val}.csv` as two."""
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:  # The braces are not balanced.
        return [pattern]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _CLUTTER


def _names_versions(pattern: str) -> bool:
    """Whether a pattern such as `runs/*/current/*.tar` asks for the outputs that it matches."""
    return not {"current", "versions"}.isdisjoint(pattern.split("/"))


def _own_outputs(output: str, folder: str, real: Callable[[str], str] = str) -> tuple[str, ...]:
    """How the paths in a recipe's output and in its trial begin. A source `folder` inside the trial names the trial."""
    trial = f"{real(output + '-trial')}/"
    return f"{real(output)}/", *([] if f"{real(folder)}/".startswith(trial) else [trial])


def _local_files(recipe: Recipe, location: str) -> tuple[list[SourceFile], bool]:
    folder, outputs, real = source_folder(recipe), Outputs(), functools.cache(os.path.realpath)
    own = _own_outputs(located(recipe, recipe.output).rstrip("/"), folder, real)
    if os.path.isdir(location):
        # A folder that is named is read, even one inside the recipe's output.
        own = tuple(output for output in own if not f"{real(location)}/".startswith(output))
        return list(_walk(location, "", frozenset(), own, outputs)), True
    if os.path.exists(location):
        if not os.path.isfile(location):
            raise RecipeError(f"The source {location} is not a regular file. Save the table to a file first.")
        return [SourceFile(location, os.path.basename(location))], False
    files = {}
    for pattern in _expanded(os.path.relpath(location, folder)):
        names, named = glob.glob(pattern, root_dir=folder, recursive=True), _names_versions(pattern)
        if not names and not _PATTERN.search(pattern):
            raise RecipeError(f"The source {os.path.join(folder, pattern)} is not there. Check source.path.")
        for name in names:
            path = os.path.join(folder, name)
            is_own = f"{real(os.path.dirname(path))}/".startswith(own)
            if os.path.isfile(path) and not is_own and (named or not outputs.hold(folder, name)):
                files[name] = SourceFile(path, name.replace(os.sep, "/"))
    return list(files.values()), False


def _walk(
    folder: str, prefix: str, above: frozenset[str], own: tuple[str, ...], outputs: Outputs
) -> Iterator[SourceFile]:
    """Follows links, but not into any build's output or back up the tree."""
    above |= {os.path.realpath(folder)}
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise RecipeError(f"Cannot list {folder}: {error.strerror}. Allow it, or move it out of the source.") from None
    for entry in entries:
        if is_hidden(entry.name) or outputs.is_dagsters(folder, entry.name):
            continue
        if not (os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()):
            if entry.is_symlink() or entry.is_file():
                yield SourceFile(entry.path, prefix + entry.name)
        elif (real := os.path.realpath(entry.path)) not in above and not (
            f"{real}/".startswith(own) or outputs.is_output(entry.path)
        ):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above, own, outputs)


def _remote_files(recipe: Recipe, url: str) -> tuple[list[SourceFile], bool]:
    store, path = open_store(url)
    found: dict[str, Any] = {}
    whole_folder = False
    try:
        with store_errors(url):
            for pattern in _expanded(path):
                if _PATTERN.search(pattern):
                    found |= store.glob(pattern, detail=True)
                elif (info := store.info(pattern))["type"] == "file":
                    found[info["name"]] = info
                else:
                    found, whole_folder = store.find(pattern, detail=True), True
    except FileNotFoundError:
        raise RecipeError(
            f"The source {public_url(url)} is not there, or is private. Check source.path and the credentials."
        ) from None
    folder = path.rstrip("/") if whole_folder else posixpath.dirname(_PATTERN.split(path, maxsplit=1)[0])
    output = recipe.output.partition("://")[2].strip("/")
    own = _own_outputs(output, folder.strip("/")) if output else ()
    files, outputs, named = [], Outputs(store), _names_versions(path.removeprefix(folder))
    with store_errors(url):
        for location, info in found.items():
            name = location.removeprefix(folder).lstrip("/")
            skipped = location.lstrip("/").startswith(own) or any(map(is_hidden, name.split("/")))
            if info["type"] == "file" and (
                location == path or not (skipped or (not named and outputs.hold(folder, name)))
            ):
                files.append(SourceFile(location, name, store, stamp_of(info)))
    return files, whole_folder
