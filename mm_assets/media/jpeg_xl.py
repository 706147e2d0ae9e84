"""The header of a JPEG XL picture (ISO/IEC 18181).

Pillow's plug-in decodes all pixels as it opens a file, and takes an animation for a still. So the size and the
animation flag are read here first.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import BinaryIO

from mm_assets.media.files import read_at
from mm_assets.media.geometry import Size

_SIGNATURE = b"\xff\x0a"
_HEADER_BYTES = 64
_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))

Ranges = tuple[tuple[int, int], ...]
"""The four ways in which a number may be written, each as its least value and its count of bits."""

_SIDE: Ranges = ((1, 9), (1, 13), (1, 18), (1, 30))
_PREVIEW_SIDE: Ranges = ((1, 6), (65, 8), (321, 10), (1345, 12))
_PREVIEW_EIGHTHS: Ranges = ((16, 0), (32, 0), (1, 5), (33, 9))


@dataclass(frozen=True)
class Header:
    size: Size
    """As stored."""
    is_animated: bool


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._rest = int.from_bytes(data, "little")

    def take(self, count: int) -> int:
        self._rest, value = divmod(self._rest, 1 << count)
        return value

    def number(self, ranges: Ranges) -> int:
        least, count = ranges[self.take(2)]
        return least + self.take(count)


def read_header(file: BinaryIO) -> Header:
    """Raises ValueError or struct.error if the file is damaged."""
    bits = _Bits(_codestream_start(file).removeprefix(_SIGNATURE))
    size = _size(bits)
    all_default = bits.take(1)
    if all_default or not bits.take(1):
        return Header(size, False)
    bits.take(3)  # The orientation, which the decoder applies.
    if bits.take(1):
        _size(bits)  # The size at which it is best shown.
    if bits.take(1):
        ranges = _PREVIEW_EIGHTHS if bits.take(1) else _PREVIEW_SIDE
        bits.number(ranges)
        if not bits.take(3):
            bits.number(ranges)
    return Header(size, bool(bits.take(1)))


def _size(bits: _Bits) -> Size:
    def side() -> int:
        return 8 * (bits.take(5) + 1) if in_eighths else bits.number(_SIDE)

    in_eighths = bits.take(1)
    height, ratio = side(), bits.take(3)
    return height * _RATIOS[ratio - 1][0] // _RATIOS[ratio - 1][1] if ratio else side(), height


def _codestream_start(file: BinaryIO) -> bytes:
    """A file is a bare codestream, or boxes that hold it whole (`jxlc`) or in numbered pieces (`jxlp`)."""
    if read_at(file, 0, 2) == _SIGNATURE:
        return read_at(file, 0, _HEADER_BYTES)
    found, offset = b"", 0
    while len(found) < _HEADER_BYTES and (head := read_at(file, offset, 16)):
        length, name = struct.unpack_from(">I4s", head)
        start, length = (16, int.from_bytes(head[8:])) if length == 1 else (8, length)
        if name in (b"jxlc", b"jxlp"):
            content = read_at(file, offset, start + 4 + _HEADER_BYTES)[start : length or None]
            found += content[4:] if name == b"jxlp" else content
        if length < start:  # The last box may state no length.
            break
        offset += length
    if not found.startswith(_SIGNATURE):
        raise ValueError("no codestream")
    return found
