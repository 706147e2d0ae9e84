"""Opening a media file, and telling a fault of the file from a fault of the machine."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from av.error import FFmpegError
from PIL import Image, PngImagePlugin

from mm_assets.errors import BadSample

Source = Path | bytes

_REFUSALS = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)


class _Watched(io.BufferedReader):
    """Remembers a read that failed. Some decoders take one for the end of the file, or for damage."""

    error: OSError | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        try:
            return super().read(size)
        except OSError as error:
            self.error = error
            raise


@contextmanager
def open_file(source: Source) -> Iterator[BinaryIO]:
    """If a read failed, that error is raised at the end, whatever the decoder made of it."""
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    with _Watched(_open_path(source)) as file:
        try:
            yield file
        finally:
            if file.error:
                raise OSError(file.error.errno, file.error.strerror, str(source))


def _open_path(source: Path) -> io.FileIO:
    try:
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(os.stat(source).st_mode):
            raise BadSample("unreadable", "The path names a folder or a device, not a file.", lasting=False)
        return open(source, "rb", buffering=0)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise BadSample("missing", "There is no such file.", lasting=False) from None
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        raise BadSample("unreadable", f"The file cannot be opened: {error.strerror}.", lasting=False) from None


def read_at(file: BinaryIO, offset: int, size: int = -1) -> bytes:
    """Read without moving the position that a decoder relies on."""
    position = file.tell()
    file.seek(offset)
    data = file.read(size)
    file.seek(position)
    return data


def file_size(file: BinaryIO) -> int:
    position = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def damaged(kind: str) -> BadSample:
    return BadSample("unreadable", f"The {kind} is damaged or cut short.")


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Turn a decoder's complaint into a bad sample. Wrap only the library's calls, so that our bugs stay bugs.

    Pillow's parsers raise nearly any type on broken input. Their messages are dropped, since some hold addresses.
    """
    try:
        yield
    except (BadSample, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadSample("too_large", f"The {kind} has more pixels than Pillow decodes.") from None
    except Exception as error:
        if isinstance(error, ValueError) and "MAX_TEXT_" in str(error):
            detail = f"The {kind} has over {PngImagePlugin.MAX_TEXT_MEMORY >> 20} MiB of metadata; save it without."
            raise BadSample("too_large", detail) from None
        if isinstance(error, OSError) and not isinstance(error, FFmpegError):
            # EINVAL is a seek to an offset that the file made up.
            if error.errno not in (None, errno.EINVAL):
                raise
            if "out of memory" in str(error).lower():
                raise MemoryError(str(error)) from error
        raise damaged(kind) from error
