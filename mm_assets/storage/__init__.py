"""Every read and write of a dataset's folder, by relative path."""

from __future__ import annotations

import os

from mm_assets.storage.files import StoredFile, confirmed, recording, sha256_of, store
from mm_assets.storage.local import LocalStorage
from mm_assets.storage.protocol import LockHeld, Stat, Storage
from mm_assets.urls import is_url

__all__ = ["LockHeld", "Stat", "Storage", "StoredFile", "confirmed", "open_storage", "recording", "sha256_of", "store"]


def open_storage(root: str | os.PathLike[str]) -> Storage:
    """The storage at a path or an fsspec URL. Creates nothing."""
    location = os.fspath(root).removeprefix("file://")
    if is_url(location):
        from mm_assets.storage.remote import RemoteStorage

        return RemoteStorage(location)
    return LocalStorage(os.path.abspath(location))
