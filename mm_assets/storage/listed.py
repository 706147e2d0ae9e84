"""Many objects' sizes and tags from a listing, which on S3 takes one request for a thousand."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mm_assets.storage.conditional import Tagged, read_tagged
from mm_assets.storage.protocol import Stat, Storage
from mm_assets.storage.remote import RemoteStorage


class ListedStorage(RemoteStorage):
    """`stat` answers as of the listing, so this is for one look at many files, and not for a job that changes them.

    An object that is not listed is asked for: it may have been written since.
    """

    def __init__(self, storage: RemoteStorage, folders: Iterable[str]) -> None:
        self._connection, self.root = storage._connection, storage.root
        with ThreadPoolExecutor(16) as threads:
            self._listed = {path: entry for found in threads.map(self._under, folders) for path, entry in found.items()}

    def stat(self, path: str) -> Stat | None:
        return Stat(self._listed[path][0], 0) if path in self._listed else super().stat(path)

    def listed_tag(self, path: str) -> str | None:
        """Changes with the object's content. None for an object that was not listed."""
        return self._listed[path][1] if path in self._listed else None

    def read_tagged(self, path: str) -> Tagged | None:
        return read_tagged(self._connection, self.url(path))

    def _under(self, folder: str) -> dict[str, tuple[int, str]]:
        def find(files: Any, url: str) -> dict[str, tuple[int, str]]:
            prefix, found = files._strip_protocol(url), files.find(url, detail=True)
            return {
                folder + name.removeprefix(prefix): (info["size"], info.get("ETag", ""))
                for name, info in found.items()
                if info["type"] == "file"
            }

        return self._ask(folder, find)


def listed(storage: Storage, folders: Iterable[str]) -> Storage:
    """On S3 a `ListedStorage` of all in `folders`. Any other storage as it is, with `folders` left unread."""
    return ListedStorage(storage, folders) if isinstance(storage, RemoteStorage) and storage.is_s3 else storage
