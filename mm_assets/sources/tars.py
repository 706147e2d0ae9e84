"""WebDataset tars. A sample's JSON fields are its columns, and so is each member, under its suffix."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from mm_assets.errors import BadSample, RecipeError
from mm_assets.sources.chunks import NAME_COLUMN, Chunk, Request, SizedRecord, record_chunks
from mm_assets.sources.conversations import with_members
from mm_assets.sources.json_scanner import decode
from mm_assets.sources.suffixes import MEDIA, PICTURES, VIDEOS, suffix_of
from mm_assets.sources.text import NotText, well_formed, whole_text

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


@contextmanager
def _opened(stream: BinaryIO, label: str) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(fileobj=stream, mode="r:", tarinfo=_StrictHeader) as archive:
            yield archive
    except tarfile.TarError as error:
        raise RecipeError(f"{label} is cut short or is no tar ({error}). Copy or write it again.") from None


def tar_members(stream: BinaryIO, label: str) -> list[tarfile.TarInfo]:
    with _opened(stream, label) as archive:
        return archive.getmembers()


def read_tar(stream: BinaryIO, label: str, request: Request) -> Iterator[Chunk]:
    return record_chunks(_samples(stream, label, request), request)


@dataclass
class _Sample:
    name: str
    members: dict[str, tarfile.TarInfo] = field(default_factory=dict)
    """By suffix."""
    contents: dict[str, bytes] = field(default_factory=dict)
    is_apart: bool = False


def _samples(stream: BinaryIO, label: str, request: Request) -> Iterator[SizedRecord]:
    # A tar of a folder has its files in any order. Only on a local disk is it cheap to go back for one.
    can_go_back = isinstance(stream, io.BufferedReader)
    seen: dict[str, _Sample] = {}
    waiting: list[_Sample] = []
    with _opened(stream, label) as archive:
        for member in archive:
            folder, slash, base = well_formed(member.name).removeprefix("./").rpartition("/")
            stem, _, suffix = base.partition(".")
            if not (stem and suffix and (member.isfile() or member.islnk())):
                continue
            name, suffix = folder + slash + stem, suffix.lstrip(".").lower()
            if not waiting or waiting[-1].name != name or suffix in waiting[-1].members:
                if not can_go_back:
                    yield from (_read(archive, sample, label, request) for sample in _gathered(waiting, seen, False))
                    waiting.clear()
                waiting.append(_Sample(name))
            waiting[-1].members[suffix] = member
            if not can_go_back:
                waiting[-1].contents[suffix] = _content(archive, member)
        yield from (_read(archive, sample, label, request) for sample in _gathered(waiting, seen, can_go_back))


def _gathered(runs: list[_Sample], seen: dict[str, _Sample], can_join: bool) -> list[_Sample]:
    """A run of members that has none of the suffixes of the last sample of its name is the rest of that sample."""
    samples = []
    for run in runs:
        earlier = seen.get(run.name)
        run.is_apart = bool(earlier and earlier.members.keys().isdisjoint(run.members))
        if earlier and run.is_apart and can_join:
            earlier.members |= run.members
        else:
            seen[run.name] = run
            samples.append(run)
    return samples


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    try:
        content = archive.extractfile(member)
    except KeyError as error:
        raise tarfile.ReadError(str(error)) from None
    return content.read() if content else b""


def _read(archive: tarfile.TarFile, sample: _Sample, label: str, request: Request) -> SizedRecord:
    members = sample.contents or {suffix: _content(archive, member) for suffix, member in sample.members.items()}
    sample.contents, size = {}, sum(map(len, members.values()))
    if sample.is_apart:
        problem = (
            f"The members of {sample.name[:200]!r} are not adjacent in {label}. Unpack it and name the folder, "
            "or write it again with `tar --sort=name`."
        )
        request.notes.warn("adjacent", problem)
        return BadSample("unreadable", problem), size
    try:
        return _record(sample.name, members, request), size
    except NotText as error:
        return BadSample("unreadable", str(error)), size


def _record(name: str, members: dict[str, bytes], request: Request) -> dict[str, Any] | BadSample:
    record: dict[str, Any] = {}
    if "json" in members:
        try:
            fields = decode(whole_text(members.pop("json"), f"{name}.json", None, request.notes).strip())[0]
        except (ValueError, RecursionError):
            return BadSample("unreadable", f"The member {name}.json is not valid JSON.")
        record = fields if isinstance(fields, dict) else {"json": fields}
    texts = [suffix for suffix in members if suffix_of(f".{suffix}") in _TEXTS]
    record |= members
    record |= {
        suffix: whole_text(members[suffix], f"{name}.{suffix}", request.encoding, request.notes) for suffix in texts
    }
    if "txt" in members:
        record["caption"] = record["txt"]
    media = [suffix for suffix in members if suffix_of(f".{suffix}") in MEDIA]
    by_kind = ({name: members[name] for name in media if suffix_of(f".{name}") in kind} for kind in (PICTURES, VIDEOS))
    record = with_members(record, *by_kind)
    if not media and texts and len(others := members.keys() - texts) == 1:
        media = list(others)
    if media:
        # A member that the recipe names is its hint; a picture beside a video is its thumbnail.
        first = min(media, key=lambda suffix: (request.expects(suffix), suffix not in VIDEOS, "." in suffix))
        record["media"] = members[first]
    return record | {NAME_COLUMN: name}
