"""Where a media cell points: a local file, a member of an archive, an HTTP URL or an object in a store."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urljoin

from mm_assets.errors import BadSample, RecipeError
from mm_assets.recipe.model import Recipe
from mm_assets.sources.archives import Archive, is_archive
from mm_assets.sources.files import file_signature, find_files, is_http, is_zipped, located, source_folder
from mm_assets.sources.hub import HubFile, download_url, hub_headers
from mm_assets.sources.local_files import LocalFolder, is_absolute, read_local
from mm_assets.sources.stores import list_stamps, names_in_subfolders, object_stamp, open_store, read_object
from mm_assets.urls import is_url, public_url

if TYPE_CHECKING:
    from mm_assets.sources.downloads import Host

__all__ = ["Locator", "file_signature"]

# What a table may name. fsspec has many more, and several of those read the builder's own disk.
STORE_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")


@dataclass(frozen=True, slots=True)
class _Object:
    store: Any
    path: str
    url: str


class Locator:
    """Finds the media of one recipe. It remembers listings and dead hosts, so make a new one for each step."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._by_base_name = not recipe.has_captions
        root = recipe.source.root or (recipe.source.path if is_zipped(recipe) else None)
        self._root = located(recipe, root) if root else source_folder(recipe)
        self._archived = root is not None and is_archive(root) and not os.path.isdir(self._root)
        self._folder = None
        if not self._archived and not is_url(self._root):
            if root and not os.path.isdir(self._root):
                raise RecipeError(f"source.root, {self._root}, is not a folder, a tar or a zip file. Check the path.")
            self._folder = LocalFolder(self._root, is_url(located(recipe, recipe.source.path)), self._by_base_name)
        self._stores: dict[str, Any] = {}
        self._listings: dict[tuple[int, str], dict[str, str] | None] = {}
        self._hosts: dict[str, Host] = {}
        self._hub_headers: dict[str, str] | None = None

    def local_path(self, typed: str) -> Path | None:
        """The regular file that a cell names, or where it would be. Else None, and `fetch` has the answer."""
        if self._folder is None or _is_url(typed):
            return None
        found = self._folder.find(typed)
        return None if isinstance(found, BadSample) else Path(found[0])

    def signature(self, typed: str) -> str:
        """Changes when the file does; "missing" if it is not there. An HTTP URL is taken not to change, and has ""."""
        if not _is_url(typed):
            if self._folder:
                found = self._folder.find(typed)
                return "missing" if isinstance(found, BadSample) else found[1]
            if self._archived:
                member = self._archive.find(typed, self._by_base_name)
                return self._archive.signature(member) if member else "missing"
        place = self._remote(typed)
        if isinstance(place, _Object):
            return self._stamp(place) or "missing"
        return "missing" if isinstance(place, BadSample) else ""

    def fetch(self, typed: Sequence[str]) -> Generator[bytes | BadSample, None, None]:
        """The content of each, in order, as an `OptedOut` where the server opts out of AI training.

        Downloads run ahead in a thread of their own until the iterator is closed.
        """
        jobs = [self._job(cell) for cell in typed]
        if not any(not callable(job) or _is_remote(job) for job in jobs):
            yield from (job() for job in jobs if callable(job))
            return
        from mm_assets.sources.prefetch import prefetch

        yield from prefetch(jobs, self._recipe, self._hosts)

    def _job(self, typed: str) -> str | HubFile | Callable[[], bytes | BadSample]:
        """Something to download, or a call that reads the content."""
        most = self._recipe.limits.download_bytes
        if self._folder and not _is_url(typed):
            found = self._folder.find(typed)
            return (lambda: found) if isinstance(found, BadSample) else partial(read_local, found[0], typed)
        if self._archived and not _is_url(typed):
            if member := self._archive.find(typed, self._by_base_name):
                return partial(self._archive.read, member, typed, most)
            return lambda: BadSample("missing", f"There is no file {typed[:200]!r} in the archive.")
        place = self._remote(typed)
        if isinstance(place, _Object) and place.url[:5].lower() == "hf://":
            return self._hub_file(place)
        if isinstance(place, _Object):
            return partial(read_object, place.store, place.path, place.url, most)
        return place if isinstance(place, str) else lambda: place

    def _hub_file(self, place: _Object) -> HubFile | Callable[[], BadSample]:
        if self._hub_headers is None:
            self._hub_headers = hub_headers(place.store)
        if url := download_url(place.store.endpoint, place.path):
            return HubFile(url, place.url, self._hub_headers)
        return lambda: BadSample("missing", f"{public_url(place.url)[:300]} names no file of a repository.")

    def _remote(self, typed: str) -> str | _Object | BadSample:
        typed = typed.strip()
        if is_http(typed):
            return typed
        if not is_url(typed):
            return self._under_root(typed.replace("\\", "/"))
        scheme = typed.partition("://")[0].lower()
        if scheme not in STORE_SCHEMES or "::" in typed:
            allowed = ", ".join(("http", "https", *STORE_SCHEMES))
            return BadSample("download", f"A table may not name a {scheme}:// URL or a chained one, only {allowed}.")
        # Azure's account is part of the address; elsewhere one client serves every bucket.
        client = typed.split("/")[2] if scheme.startswith("a") else scheme
        if client not in self._stores:
            self._stores[client] = open_store(typed)[0]
        store = self._stores[client]
        return _Object(store, store._strip_protocol(scheme + typed[len(scheme) :]), typed)

    def _under_root(self, path: str) -> str | _Object | BadSample:
        if self._by_base_name and is_absolute(path):
            path = posixpath.basename(path)
            if not is_http(self._root) and path in self._names_in_subfolders:
                return BadSample(
                    "missing", f"A subfolder of source.root has a {path[:200]!r}; give its path from there."
                )
        if is_http(self._root):
            relative = quote(path, safe="/%?=&", errors="replace")
            try:
                return urljoin(self._root.partition("?")[0].rstrip("/") + "/", relative)
            except ValueError:
                return BadSample("download", "The path does not make a valid URL.")
        store, folder = self._root_store
        # A store that is only a view of the local disk must not be climbed out of.
        climbs = posixpath.normpath(path).startswith("..") and self._root.partition(":")[0] not in STORE_SCHEMES
        if path.startswith("/") or climbs:
            return BadSample("missing", f"The path is not under {public_url(self._root)}; make it relative to that.")
        return _Object(store, posixpath.normpath(f"{folder}/{path}"), f"{self._root.rstrip('/')}/{path}")

    def _stamp(self, place: _Object) -> str | None:
        """From one listing for each folder: a request for each object would take hours."""
        folder, name = posixpath.split(place.path)
        key = id(place.store), folder
        if key not in self._listings:
            self._listings[key] = list_stamps(place.store, folder, place.url) if folder else {}
        listing = self._listings[key]
        return object_stamp(place.store, place.path, place.url) if listing is None else listing.get(name)

    @cached_property
    def _root_store(self) -> tuple[Any, str]:
        return open_store(self._root)

    @cached_property
    def _names_in_subfolders(self) -> set[str]:
        return names_in_subfolders(*self._root_store, self._root)

    @cached_property
    def _archive(self) -> Archive:
        if not is_url(self._root) and not os.path.isfile(self._root):
            raise RecipeError(f"source.root, {self._root}, is not there. Check the path.")
        source = self._recipe.source.model_copy(update={"path": self._root})
        return Archive(find_files(self._recipe.model_copy(update={"source": source}))[0][0])


def _is_url(typed: str) -> bool:
    return "://" in typed and is_url(typed.lstrip())


def _is_remote(job: object) -> bool:
    return isinstance(job, partial) and job.func is read_object
