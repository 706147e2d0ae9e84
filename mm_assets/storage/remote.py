"""Storage at an fsspec URL. S3 is the tested one."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar, cast

from mm_assets.errors import DatasetError, MMAssetsError
from mm_assets.storage.conditional import read_tagged, swap
from mm_assets.storage.connection import Connection, error_code
from mm_assets.storage.lease import LeaseLost, confirm_leases, leased
from mm_assets.storage.protocol import Stat
from mm_assets.storage.ranged import RangedStream

T = TypeVar("T")

CURRENT = "current.json"
IN_MEMORY_BYTES = 16 * 1024**2


class RemoteStorage:
    """An object appears only when its upload is complete, and nothing about objects is cached."""

    def __init__(self, url: str) -> None:
        self._connection = Connection(url)
        self.root = self._connection.root

    def __repr__(self) -> str:
        return f"RemoteStorage({self.root!r})"

    @property
    def is_s3(self) -> bool:
        return self._connection.is_s3

    def url(self, path: str = "") -> str:
        return f"{self.root}/{path}" if path else self.root

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[BinaryIO]:
        # Spooled, so that the upload can be retried and its parts sent at once. The file has no name to leave behind.
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as spool:
            yield cast(BinaryIO, spool)
            if spool.seek(0, os.SEEK_END) <= IN_MEMORY_BYTES:
                spool.seek(0)
                self.write(path, spool.read())
                return

            def upload(files: Any, url: str) -> None:
                spool.seek(0)
                files.put_file(f"/dev/fd/{spool.fileno()}", url)

            spool.flush()
            self._change(path, upload)

    def write(self, path: str, data: bytes) -> None:
        self._change(path, lambda files, url: files.pipe_file(url, data))

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, RangedStream(partial(self.read, path), self._info(path)["size"]))

    def read(self, path: str, offset: int = 0, size: int | None = None) -> bytes:
        def get(files: Any, url: str) -> bytes:
            try:
                # An empty range cannot be asked for.
                return bytes(files.cat_file(url, start=offset, end=None if size is None else offset + max(size, 1)))
            except OSError as error:
                if error_code(error) in ("InvalidRange", "416"):
                    return b""
                raise

        return self._ask(path, get)[:size]

    def stat(self, path: str) -> Stat | None:
        try:
            return Stat(self._info(path)["size"], 0)
        except FileNotFoundError:
            return None

    def revision(self, path: str) -> str:
        """Changes when the object is replaced."""
        info = self._info(path)
        return str(info.get("ETag") or self._ask(path, lambda files, url: files.ukey(url)))

    def names(self, folder: str) -> list[str]:
        def listing(files: Any, url: str) -> set[str]:
            prefix = files._strip_protocol(url).rstrip("/") + "/"
            return {
                name.removeprefix(prefix).strip("/") for name in files.ls(url, detail=False) if name.startswith(prefix)
            }

        try:
            return sorted(self._ask(folder, listing) - {""})
        except FileNotFoundError:
            return []

    def glob(self, pattern: str) -> list[str]:
        """The sorted relative paths that match."""

        def matches(files: Any, root: str) -> list[str]:
            prefix = files._strip_protocol(root).rstrip("/") + "/"
            return sorted(name.removeprefix(prefix) for name in files.glob(f"{root}/{pattern}"))

        return self._ask("", matches)

    def link(self, source: str, target: str) -> None:
        """A copy that the server makes."""
        self._change(source, lambda files, url: files.cp_file(url, self.url(target)))

    def remove(self, path: str) -> None:
        def delete(files: Any, url: str) -> None:
            found = files.find(url)
            # A version without its manifest is refused, so no reader meets one that is half removed.
            manifests = [name for name in found if name.endswith("/manifest.json")]
            for names in (manifests, sorted(set(found) - set(manifests))):
                if names:
                    files.rm(names)
            if self.is_s3:
                _remove_folders(files, url, found)

        with contextlib.suppress(FileNotFoundError):
            self._change(path, delete)

    @contextlib.contextmanager
    def staging(self, folder: str) -> Iterator[str]:
        """Objects cannot be renamed, so this is `folder` itself. Readers refuse it until its manifest is there."""
        self.remove(folder)
        try:
            yield folder
        except BaseException:
            with contextlib.suppress(MMAssetsError):
                confirm_leases(self._connection, always=True)
                self.remove(folder)
            raise

    def replace_folder(self, staged: str, folder: str, kept: Collection[str], last: str) -> None:
        def found_in(path: str) -> set[str]:
            def find(files: Any, url: str) -> set[str]:
                return {name.removeprefix(f"{files._strip_protocol(url)}/") for name in files.find(url)}

            return self._ask(path, find)

        new = found_in(staged)
        self.remove(f"{folder}/{last}")
        for name in found_in(folder).difference(new, kept):
            self.remove(f"{folder}/{name}")
        for name in sorted(new, key=lambda name: name == last):
            self.link(f"{staged}/{name}", f"{folder}/{name}")
        self.remove(staged)

    def lock(self, name: str, wait: bool = True) -> contextlib.AbstractContextManager[None]:
        return leased(self._connection, name, wait)

    def current(self) -> int | None:
        try:
            data = self.read(CURRENT)
        except FileNotFoundError:
            return None
        try:
            version = json.loads(data)["version"]
        except (ValueError, LookupError, TypeError):
            version = None
        if not isinstance(version, int):
            raise DatasetError(f"{self.url(CURRENT)} is damaged. Delete it and build again, or open versions/N.")
        return version

    def set_current(self, version: int) -> None:
        data = json.dumps({"version": version, "path": f"versions/{version}"}).encode() + b"\n"
        # Read before the leases are confirmed: if this process stalls after that and another publishes, the swap fails.
        before = read_tagged(self._connection, self.url(CURRENT))
        confirm_leases(self._connection, always=True)
        swapped = swap(self._connection, self.url(CURRENT), data, before.tag if before else None)
        if swapped is None and self.current() != version:
            raise LeaseLost(f"Another build published to {self.root} at the same moment. Run this one again.")

    def free_bytes(self) -> int | None:
        return None

    def scratch(self) -> Path:
        return Path(tempfile.gettempdir())

    def _info(self, path: str) -> dict[str, Any]:
        info: dict[str, Any] = self._ask(path, lambda files, url: files.info(url))
        if info["type"] == "directory":
            raise FileNotFoundError(2, "No such file", self.url(path))
        return info

    def _ask(self, path: str, request: Callable[[Any, str], T]) -> T:
        return self._connection.call(self.url(path), request)

    def _change(self, path: str, request: Callable[[Any, str], object]) -> None:
        confirm_leases(self._connection)
        self._ask(path, request)


def _remove_folders(files: Any, url: str, removed: list[str]) -> None:
    """Servers with real folders behind their keys, such as SeaweedFS, go on listing the empty ones."""
    bucket, top, _ = files.split_path(url)
    folders = {f"{parent}/" for name in removed for parent in PurePosixPath(files.split_path(name)[1]).parents}
    for folder in sorted(folders, reverse=True):
        if folder.startswith(f"{top}/"):
            files.call_s3("delete_object", Bucket=bucket, Key=folder)
