"""A tar or zip file as `source.root`: its members by name, without unpacking it."""

from __future__ import annotations

import posixpath
import threading
import unicodedata
import zipfile
import zlib
from collections import Counter
from contextlib import ExitStack
from functools import cached_property
from typing import BinaryIO

from mm_assets.errors import BadSample, RecipeError
from mm_assets.sources.files import SourceFile
from mm_assets.sources.local_files import is_absolute
from mm_assets.sources.tars import tar_members

# A member's offset in a tar or its number in a zip, and its size.
Member = tuple[int, int]

# Each shard opens the archive again, and listing a large one takes long. Only the latest listing is kept.
_listed: dict[tuple[str, str], dict[str, Member]] = {}


def is_archive(path: str) -> bool:
    return path.partition("?")[0].lower().endswith((".tar", ".zip", ".tar.gz", ".tgz"))


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")).lstrip("/"))


class Archive:
    def __init__(self, file: SourceFile) -> None:
        self._closing = ExitStack()
        self._lock = threading.Lock()
        self._stamp = file.stamp()
        self._stream: BinaryIO = self._closing.enter_context(file.open())
        self._zip = None
        head = self._stream.read(2)
        self._stream.seek(0)
        if head == b"\x1f\x8b":
            raise RecipeError(f"source.root, {file.label}, is compressed and cannot be read by name. Run gunzip on it.")
        if file.name.lower().endswith(".zip"):
            try:
                self._zip = zipfile.ZipFile(self._stream)
            except zipfile.BadZipFile:
                raise RecipeError(f"{file.label} is cut short or is no zip file. Copy it again.") from None
        members = _listed.get((file.location, self._stamp))
        if members is None:
            members = self._list(file.label)
            _listed.clear()
            _listed[file.location, self._stamp] = members
        self._members = members

    def __del__(self) -> None:
        self._closing.close()

    def find(self, typed: str, by_base_name: bool) -> Member | None:
        name = _normal(typed.strip())
        member = self._members.get(name) or self._members.get(f"{self._top}/{name}")
        if member is None and by_base_name and (is_absolute(typed) or "/" not in name):
            return self._by_base_name.get(posixpath.basename(name))
        return member

    def signature(self, member: Member) -> str:
        return f"{self._stamp}:{member[0]}"

    def read(self, member: Member, typed: str, most: int) -> bytes | BadSample:
        place, size = member
        if size > most:
            return BadSample("too_large", f"{typed} is larger than limits.download_bytes ({most:,}).")
        with self._lock:
            if self._zip is None:
                self._stream.seek(place)
                return self._stream.read(size)
            try:
                with self._zip.open(self._zip.infolist()[place]) as content:
                    return content.read(size)
            except (zipfile.BadZipFile, zlib.error, RuntimeError):
                return BadSample("unreadable", f"{typed} is damaged or encrypted in the zip file.")

    def _list(self, label: str) -> dict[str, Member]:
        if self._zip:
            entries = enumerate(self._zip.infolist())
            return {_normal(entry.filename): (place, entry.file_size) for place, entry in entries if not entry.is_dir()}
        members = {}
        for member in tar_members(self._stream, label):
            name = _normal(member.name)
            if member.isfile():
                members[name] = member.offset_data, member.size
            elif member.islnk() and _normal(member.linkname) in members:
                members[name] = members[_normal(member.linkname)]
        return members

    @cached_property
    def _top(self) -> str:
        """The folder that holds every member, as after `tar cf images.tar images`."""
        tops = {name.partition("/")[0] for name in self._members}
        return tops.pop() if len(tops) == 1 else ""

    @cached_property
    def _by_base_name(self) -> dict[str, Member]:
        counts = Counter(map(posixpath.basename, self._members))
        named = ((posixpath.basename(name), member) for name, member in self._members.items())
        return {base: member for base, member in named if counts[base] == 1}
