"""A seekable stream over ranged reads."""

from __future__ import annotations

import io
from collections.abc import Callable

LEAST_AHEAD, MOST_AHEAD = 64 * 1024, 16 * 1024**2


class RangedStream(io.BufferedIOBase):
    """Reads ahead twice as far each time that reading goes on forwards, and hardly at all after a jump.

    So a pass over a tar takes few requests, and a look into a large Arrow file fetches little more than it needs.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._position = self._start = 0
        self._window = b""
        self._ahead = LEAST_AHEAD

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(22, "Seek before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(self._size - self._position, 0)
        wanted = left if size is None or size < 0 else min(size, left)
        skip = self._position - self._start
        data = self._window[skip : skip + wanted] if skip >= 0 else b""
        if missing := wanted - len(data):
            onwards = bool(self._window) and 0 <= skip <= len(self._window) + self._ahead
            self._ahead = min(2 * self._ahead, MOST_AHEAD) if onwards else LEAST_AHEAD
            start = self._position + len(data)
            self._window, self._start = self._fetch(start, min(max(missing, self._ahead), self._size - start)), start
            data += self._window[:missing]
        self._position += len(data)
        return data

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(size)
