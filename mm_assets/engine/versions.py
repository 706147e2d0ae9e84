"""The kept versions as a build sees them: their numbers, and where a file of given content lies."""

from __future__ import annotations

import errno
import functools
import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO

from mm_assets.errors import DatasetError
from mm_assets.shards.contents import contents
from mm_assets.shards.manifest import Manifest, read_manifest
from mm_assets.shards.tar import sample_files
from mm_assets.storage import Stat, Storage, open_storage, sha256_of
from mm_assets.urls import is_url

PINS, ROLLBACK = "pins", "rollback.json"

Span = tuple[int, int]
"""A sample's offset and size in its tar."""


def version_numbers(storage: Storage) -> list[int]:
    return sorted(int(name) for name in storage.names("versions") if name.isdecimal())


def version_manifest(storage: Storage, version: int | None, under: str = "versions") -> Manifest | None:
    """None where the version is not there or not whole. A failing disk is an error, and says neither."""
    try:
        return None if version is None else read_manifest(storage, f"{under}/{version}")
    except DatasetError as error:
        if isinstance(cause := error.__context__, OSError) and cause.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise
        return None


def is_meant(storage: Storage, version: int) -> bool:
    """Whether a version without a manifest has lost it. Any other is what a killed build or removal left."""
    is_rolled_from = storage.stat(ROLLBACK) is not None and version == max(version_numbers(storage), default=None)
    return is_rolled_from or version == storage.current() or storage.stat(f"{PINS}/{version}") is not None


def digest_once(storage: Storage, path: str) -> str | None:
    """The SHA-256 of a version's file, for callers that would otherwise hash it for every shard."""
    stat = storage.stat(path)
    return _digest(storage.root, path, stat) if stat else None


@functools.lru_cache(maxsize=100_000)
def _digest(root: str, path: str, stat: Stat) -> str:
    return sha256_of(open_storage(root), path)


def kept_manifests(storage: Storage) -> Iterator[tuple[int, Manifest]]:
    """The newest first."""
    for number in reversed(version_numbers(storage)):
        if manifest := version_manifest(storage, number):
            yield number, manifest


def listed_files(manifest: Manifest) -> dict[str, str]:
    """The SHA-256 of each tar and other file, by name."""
    return {shard.name: shard.sha256 for shard in manifest.shards} | manifest.files


class KeptFiles:
    """Finds the versions' files by their SHA-256. It remembers what it has read, so make a new one for each job."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._names = functools.cache(self._names_in)
        self._digests: dict[object, str] = {}

    @functools.cached_property
    def _numbers(self) -> list[int]:
        return version_numbers(self._storage)[::-1]

    def _names_in(self, version: int) -> dict[str, str]:
        storage, folder = self._storage, f"versions/{version}"
        if manifest := version_manifest(storage, version):
            return {sha256: name for name, sha256 in listed_files(manifest).items()}
        tars = [name for name in storage.names(folder) if name.endswith(".tar")] if is_meant(storage, version) else []
        return {str(digest_once(storage, f"{folder}/{name}")): name for name in tars}

    def paths(self, sha256: str) -> Iterator[str]:
        """Where the manifests say that it is, in the newest version first."""
        return (f"versions/{number}/{name}" for number in self._numbers if (name := self._names(number).get(sha256)))

    def is_whole(self, path: str, sha256: str) -> bool:
        """By hashing the file, whatever its stamp says. A file with several names is hashed once."""
        if (stat := self._storage.stat(path)) is None:
            return False
        place = self._storage.url(path)
        file = stat, (not is_url(place) and os.stat(place).st_ino) or path
        if file not in self._digests:
            self._digests[file] = sha256_of(self._storage, path)
        return self._digests[file] == sha256

    def whole(self, sha256: str) -> str | None:
        return next((path for path in self.paths(sha256) if self.is_whole(path, sha256)), None)


class PublishedTar(ExitStack):
    """Reads results out of a tar, from whichever version has them undamaged."""

    def __init__(self, storage: Storage, sha256: str, kept: KeptFiles) -> None:
        super().__init__()
        self._storage, self._sha256, self._kept = storage, sha256, kept
        self._length, self._too_long = 0, math.inf
        self._streams: dict[str, BinaryIO] = {}
        self._last: tuple[tuple[str, Span] | None, dict[str, bytes]] = None, {}
        self._kind = ""

    def reaches(self, end: int) -> bool:
        """Whether some version has a copy that is so long."""
        if self._length < end < self._too_long:
            stats = filter(None, map(self._storage.stat, self._kept.paths(self._sha256)))
            self._length = next((stat.size for stat in stats if stat.size >= end), self._length)
            self._too_long = self._too_long if end <= self._length else end
        return end <= self._length

    def result(self, sample: Span, sha256: str) -> bytes | None:
        for path in self._kept.paths(self._sha256):
            found = self._contents(path, sample)
            # A part's results are of one kind, so the kind that matched last spares hashing the others.
            for kind in sorted(found, key=lambda kind: kind != self._kind):
                if hashlib.sha256(found[kind]).hexdigest() == sha256:
                    self._kind = kind
                    return found[kind]
        return None

    def _contents(self, path: str, sample: Span) -> dict[str, bytes]:
        if self._last[0] != (path, sample):
            try:
                if path not in self._streams:
                    self._streams[path] = self.enter_context(self._storage.open(path))
            except FileNotFoundError:
                return {}
            self._streams[path].seek(sample[0])
            data, found = self._streams[path].read(sample[1]), {}
            # A damaged sample can make its parsers raise anything.
            with suppress(Exception):
                found = contents(sample_files(data))
            self._last = (path, sample), found
        return self._last[1]
