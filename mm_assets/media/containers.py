"""Opening a video container so that it reaches nothing but its own bytes, and seeing whether it is whole."""

from __future__ import annotations

import mmap
import struct
from typing import BinaryIO

import av
from av.container import InputContainer

from mm_assets.errors import BadSample
from mm_assets.media.files import damaged, decoding, file_size, read_at

# FFmpeg's demuxer: the extension. Playlists (hls, concat, dash) and all else are refused before they are parsed.
_VIDEO = {
    "mov": "mp4",
    "matroska": "mkv",
    "avi": "avi",
    "mpegts": "ts",
    "mpeg": "mpg",
    "flv": "flv",
    "asf": "wmv",
    "ogg": "ogv",
    "mxf": "mxf",
    "nut": "nut",
    "ivf": "ivf",
    "dv": "dv",
    "rm": "rm",
    "yuv4mpegpipe": "y4m",
    "h264": "h264",
    "hevc": "hevc",
    "m4v": "m4v",
    "mpegvideo": "m2v",
    "obu": "obu",
}
# Let in only so that the detail can say what they are.
_AUDIO = ("mp3", "wav", "flac", "aac", "aiff")
_OPTIONS = {"format_whitelist": ",".join([*_VIDEO, *_AUDIO]), "protocol_whitelist": "none"}
_MATROSKA = b"\x1a\x45\xdf\xa3"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")


class _Nameless:
    """A file without its name, so that FFmpeg goes by content, and with a position of its own."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size, self._position = file, file_size(file), 0

    def read(self, size: int) -> bytes:
        if self._position >= self._size:
            return b""
        self._file.seek(self._position)
        data = self._file.read(size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


def open_container(file: BinaryIO) -> InputContainer:
    head = read_at(file, 0, 64)
    if _is_cut_short(file, head):
        raise damaged("video")
    try:
        with decoding("video"):
            return av.open(_Nameless(file), "r", container_options=dict(_OPTIONS), metadata_errors="replace")
    except av.error.MemoryError:
        # FFmpeg also says this of a header that claims a table above its own cap of 2 GiB, whatever memory is free.
        if not _can_allocate(2**31):
            raise
        raise BadSample("unreadable", "The video's header is damaged.", lasting=False) from None
    except BadSample:
        if head[4:8] in _FIRST_BOXES or head.startswith((_MATROSKA, b"RIFF")):
            raise
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise BadSample("unreadable", "The file is HTML or XML, not a picture or a video.") from None
        raise BadSample("unreadable", "The file is not a picture or a video of a known format.") from None


def _can_allocate(size: int) -> bool:
    """The pages are never touched, so this costs nothing."""
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def demuxer(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def extension(container: InputContainer, file: BinaryIO) -> str:
    head = read_at(file, 0, 64)
    if head[4:12] == b"ftypqt  ":
        return "mov"
    if head.startswith(_MATROSKA) and b"webm" in head:
        return "webm"
    return _VIDEO.get(demuxer(container), "bin")


def _is_cut_short(file: BinaryIO, head: bytes) -> bool:
    """Whether the file ends before the length that it states. FFmpeg would play what is there and say nothing."""
    size = file_size(file)
    if head[4:8] in _FIRST_BOXES:
        return _last_box_overruns(file, size)
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        stated = int.from_bytes(head[4:8], "little")
        return stated != 0xFFFFFFFF and stated + 8 > size + 1  # The last byte of padding is often left out.
    if head.startswith(_MATROSKA):
        _, found, rest = read_at(file, 0, 256).partition(b"\x18\x53\x80\x67")
        if found and rest and rest[0]:
            width = 9 - rest[0].bit_length()
            unknown = (1 << 7 * width) - 1  # As a live recording leaves it.
            stated = int.from_bytes(rest[:width]) & unknown
            return stated != unknown and min(size, 256) - len(rest) + width + stated > size
    return False


def _last_box_overruns(file: BinaryIO, size: int) -> bool:
    offset = 0
    while offset + 16 <= size:
        length, name, long_length = struct.unpack(">I4sQ", read_at(file, offset, 16))
        length = long_length if length == 1 else length
        if length < 8:
            return False
        offset += length
        if offset > size:
            return name in (b"mdat", b"moov", b"moof")  # Cameras append trailers that are not boxes.
    return False
