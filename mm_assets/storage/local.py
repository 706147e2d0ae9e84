"""Storage in a folder of a local or network file system."""

from __future__ import annotations

import ctypes
import errno
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import filelock

from mm_assets.storage.protocol import LockHeld, Stat

_NO_HARD_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)
# Each write to the file gives up the GIL, and may wait milliseconds for another stage's thread to give it back.
_BUFFER_BYTES = 1024**2
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass
class LocalStorage:
    root: str

    def url(self, path: str = "") -> str:
        return os.path.join(self.root, path) if path else self.root

    @contextmanager
    def writer(self, path: str) -> Iterator[BinaryIO]:
        with self._replacing(path) as temporary, temporary.open("wb", buffering=_BUFFER_BYTES) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def write(self, path: str, data: bytes) -> None:
        with self.writer(path) as stream:
            stream.write(data)

    def open(self, path: str) -> BinaryIO:
        return open(self.url(path), "rb")

    def read(self, path: str, offset: int = 0, size: int | None = None) -> bytes:
        with self.open(path) as stream:
            stream.seek(offset)
            return stream.read(-1 if size is None else size)

    def stat(self, path: str) -> Stat | None:
        try:
            found = os.stat(self.url(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Stat(found.st_size, found.st_mtime_ns)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.url(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def link(self, source: str, target: str) -> None:
        with self._replacing(target) as temporary:
            try:
                os.link(self.url(source), temporary)
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                shutil.copy2(self.url(source), temporary)
                _sync(temporary)

    def remove(self, path: str) -> None:
        place = Path(self.url(path))
        if place.is_dir() and not place.is_symlink():
            shutil.rmtree(place)
        else:
            place.unlink(missing_ok=True)

    @contextmanager
    def staging(self, folder: str) -> Iterator[str]:
        staged = "work/staging"
        self.remove(staged)
        _make_folder(Path(self.url(staged)))
        try:
            yield staged
            self.remove(folder)
            target = Path(self.url(folder))
            _make_folder(target.parent)
            os.rename(self.url(staged), target)
            _sync(target.parent)
        finally:
            self.remove(staged)

    def replace_folder(self, staged: str, folder: str, kept: Collection[str], last: str) -> None:
        for name in kept:
            if not self.stat(f"{staged}/{name}") and self.stat(f"{folder}/{name}"):
                self.link(f"{folder}/{name}", f"{staged}/{name}")
        if not _exchange(self.url(staged), self.url(folder)):
            self.remove(f"{folder}/{last}")
            self.remove(folder)
            os.rename(self.url(staged), self.url(folder))
        _sync(Path(self.url(folder)).parent)
        self.remove(staged)

    @contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[None]:
        path = Path(self.url(f"work/locks/{name}.lock"))
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path)
        try:
            lock.acquire(blocking=wait)
        except filelock.Timeout:
            raise LockHeld(name) from None
        try:
            yield
        finally:
            lock.release()

    def current(self) -> int | None:
        try:
            name = os.path.basename(os.readlink(self.url("current")).rstrip("/"))
        except OSError:
            return None
        return int(name) if name.isdigit() else None

    def set_current(self, version: int) -> None:
        # Copying a dataset with a tool that follows links leaves a real folder here, which a rename cannot replace.
        if not os.path.islink(self.url("current")):
            self.remove("current")
        with self._replacing("current") as temporary:
            os.symlink(f"versions/{version}", temporary)

    def free_bytes(self) -> int | None:
        root = Path(self.root)
        return shutil.disk_usage(next(place for place in (root, *root.parents) if place.exists())).free

    def scratch(self) -> Path:
        folder = Path(self.url("work"))
        _make_folder(folder)
        return folder

    @contextmanager
    def _replacing(self, path: str) -> Iterator[Path]:
        target = Path(self.url(path))
        _make_folder(target.parent)
        temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
        try:
            yield temporary
            os.replace(temporary, target)
            _sync(target.parent)
        finally:
            temporary.unlink(missing_ok=True)


def _exchange(one: str, other: str) -> bool:
    """Swap two folders in one step. Only Linux can, and not on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0)


def why_no_links(root: str) -> str | None:
    """What stops the link `current` being made in `root`, which need not be there yet. Leaves nothing behind."""
    folder = next(place for place in (Path(root), *Path(root).parents) if os.path.exists(place))
    if os.path.islink(f"{root}/current") or not (folder.is_dir() and os.access(folder, os.W_OK)):
        return None
    trial = folder / f".link.{secrets.token_hex(4)}.tmp"
    try:
        os.symlink("versions", trial)
        trial.unlink()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return error.strerror or str(error)
    return None


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)
