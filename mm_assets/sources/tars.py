"""WebDataset tars. A sample's JSON fields are its columns, and so is each member, under its suffix."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any, BinaryIO

from mm_assets.errors import BadSample, RecipeError
from mm_assets.sources.chunks import NAME_COLUMN, Chunk, Request, SizedRecord, record_chunks
from mm_assets.sources.conversations import with_members
from mm_assets.sources.json_scanner import decode
from mm_assets.sources.suffixes import MEDIA, PICTURES, VIDEOS, suffix_of
from mm_assets.sources.text import well_formed, whole_text

_TEXTS = ("txt", "text", "caption", "cls")


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive, which would drop rows in silence."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> _StrictHeader:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(str(error)) from None


def tar_members(stream: BinaryIO, label: str) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
    try:
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader) as archive:
            for member in archive:
                yield member, archive
    except tarfile.TarError as error:
        raise _damaged(label, error) from None


def read_tar(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    return record_chunks(_samples(stream, label, request), request)


def _damaged(label: str, error: Exception) -> RecipeError:
    return RecipeError(f"{label} is cut short or is no tar ({error}). Copy or write it again.")


def _files(stream: BinaryIO, label: str) -> Iterator[tuple[str, str, bytes]]:
    for member, archive in tar_members(stream, label):
        folder, slash, base = well_formed(member.name).removeprefix("./").rpartition("/")
        stem, _, suffix = base.partition(".")
        try:
            if stem and suffix and (member.isfile() or member.islnk()) and (content := archive.extractfile(member)):
                yield folder + slash + stem, suffix.lstrip(".").lower(), content.read()
        except (tarfile.TarError, KeyError) as error:
            raise _damaged(label, error) from None


def _samples(stream: BinaryIO, label: str, request: Request) -> Iterator[SizedRecord]:
    for name, group in groupby(_files(stream, label), key=lambda file: file[0]):
        members = {suffix: data for _, suffix, data in group}
        yield _record(name, members, request), sum(map(len, members.values()))


def _record(name: str, members: dict[str, bytes], request: Request) -> dict[str, Any] | BadSample:
    record: dict[str, Any] = {}
    if "json" in members:
        try:
            fields = decode((whole_text(members.pop("json")) or "").strip())[0]
        except (ValueError, RecursionError):
            return BadSample("unreadable", f"The member {name}.json is not valid JSON.")
        record = fields if isinstance(fields, dict) else {"json": fields}
    for suffix, data in members.items():
        record[suffix] = whole_text(data, request.encoding) if suffix_of(f".{suffix}") in _TEXTS else data
    if "txt" in members:
        record["caption"] = record["txt"]
    media = [suffix for suffix in members if suffix_of(f".{suffix}") in MEDIA]
    by_kind = ({name: members[name] for name in media if suffix_of(f".{name}") in kind} for kind in (PICTURES, VIDEOS))
    record = with_members(record, *by_kind)
    if media:
        # A member that the recipe names is its hint; a picture beside a video is its thumbnail.
        first = min(media, key=lambda suffix: (request.expects(suffix), suffix not in VIDEOS, "." in suffix))
        record["media"] = members[first]
    return record | {NAME_COLUMN: name}
