"""Tar headers, written and read.

`tarfile` spends longer on a header than we spend on the rest of a sample, and it takes an archive that was cut
between two members for a whole one.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK = 512
END = bytes(2 * BLOCK)

_OWNERLESS = b"0000644\0" + b"0000000\0" * 2
_NO_CLOCK = b"00000000000\0"
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_FILE_KINDS = (b"0", b"\0", b"7")
_MAX_EXTENSION = 1024**2


class BadTar(ValueError):
    """The bytes are not a whole tar."""


class Member(NamedTuple):
    name: str
    start: int
    """Offset of its first header."""
    offset: int
    """Offset of its content."""
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size + -self.size % BLOCK


def member_blocks(name: str, content: bytes) -> tuple[bytes, bytes, bytes]:
    """Header, content and padding of a ustar member with no clock, owner or host."""
    encoded, size = name.encode("ascii"), len(content)
    if len(encoded) > 100:
        raise ValueError(f"The member name {name!r} is longer than 100 characters.")
    size_field = b"%011o\0" % size if size < 8**11 else b"\x80" + size.to_bytes(11)
    head = encoded.ljust(100, b"\0") + _OWNERLESS + size_field + _NO_CLOCK
    return b"%s%06o\0 %s" % (head, _checksum(head, _AFTER_CHECKSUM), _AFTER_CHECKSUM), content, bytes(-size % BLOCK)


def walk(read: Callable[[int, int], bytes], size: int, *, whole: bool) -> Iterator[Member]:
    """The regular files in `size` bytes of ustar, PAX or GNU tar, given `read(offset, count)`.

    A `whole` archive must have its end marker; a range of one need not.
    """
    start = position = 0
    extended: dict[bytes, bytes] = {}
    while whole or position < size:
        header = read(position, BLOCK)
        if len(header) < BLOCK:
            raise BadTar("it is cut short")
        if not header[0] and not any(header):
            return
        if _number(header[148:156]) != _checksum(header[:148], header[156:]):
            raise BadTar("it has a damaged header" if position or not whole else "it is not an uncompressed tar")
        kind, offset, length = header[156:157], position + BLOCK, _number(header[124:136])
        if b"size" in extended and extended[b"size"].isdigit():
            length = int(extended[b"size"])
        if length < 0 or (kind in b"xL" and length > _MAX_EXTENSION):
            raise BadTar("it has a damaged header")
        if offset + length > size:
            raise BadTar("it is cut short")
        position = offset + length + -length % BLOCK
        if kind == b"x":
            extended |= _pax_records(read(offset, length))
        elif kind == b"L":
            extended[b"path"] = read(offset, length).rstrip(b"\0")
        else:
            if kind in _FILE_KINDS:
                yield Member((extended.get(b"path") or _name(header)).decode(errors="replace"), start, offset, length)
            start, extended = position, {}


def split_name(name: str) -> tuple[str, str]:
    """WebDataset's rule: a sample's name ends at the first dot of the file name. The suffix is empty for no sample."""
    folder, slash, file = name.rpartition("/")
    stem, _, suffix = file.partition(".")
    return folder + slash + stem, suffix.lstrip(".").lower() if stem else ""


def sample_files(data: bytes) -> dict[str, bytes]:
    """The members in one sample's bytes, by suffix without leading dots."""
    files = {}
    for member in walk(lambda offset, count: data[offset : offset + count], len(data), whole=False):
        if suffix := split_name(member.name)[1]:
            files[suffix] = data[member.offset : member.offset + member.size]
    if not files:
        raise BadTar("it has no sample where one should be")
    return files


def _checksum(before: bytes, after: bytes) -> int:
    """The sum of a header's bytes, its checksum field counted as spaces."""
    # Adler-32's low half is the sum of the bytes, exact for up to 256 of them, and ten times as fast as `sum`.
    return sum(zlib.adler32(part, 0) & 0xFFFF for part in (before, after[:200], after[200:])) + 8 * ord(" ")


def _number(field: bytes) -> int:
    """An octal or base-256 field; -1 if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records = {}
    while data:
        digits = data[:20].partition(b" ")[0]
        if not digits.isdigit() or int(digits) <= len(digits):
            raise BadTar("it has a damaged header")
        name, _, value = data[len(digits) + 1 : int(digits) - 1].partition(b"=")
        records[name] = value
        data = data[int(digits) :]
    return records
