"""One-way messages between two processes, through a ring of shared memory.

A pipe holds a fraction of one picture, so a worker would stall whenever its parent is busy. The ring holds dozens,
costs one copy on each side, and outlives a writer that crashes. A socket carries only how far each side has got.
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

Part = bytes | bytearray | memoryview

TICK = 0.1
"""Seconds between calls of a reader's `on_silence`."""

_NUMBER = struct.Struct("=Q")
# The reader gives the ring back a quarter at a time, with one byte for each.
_QUARTERS = 4
# Messages below this size cost more than the pages that they cross, so those pages go back to the system.
_SMALL_MESSAGE = 16 << 10


def pack(value: object) -> list[Part]:
    """Pickle, leaving arrays where they are."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return [data, *(buffer.raw() for buffer in buffers)]


def unpack(parts: Sequence[Part]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def new_ring(size: int) -> int:
    """A descriptor of nameless memory, which no crash can leave behind and which a small /dev/shm does not limit."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("mm-assets")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size // mmap.PAGESIZE * mmap.PAGESIZE)
    return descriptor


def _allocate(length: int) -> Part:
    if length < 4 << 20:
        return bytearray(length)
    # numpy asks for huge pages and does not clear them, which for a clip is several times faster.
    import numpy as np

    return np.empty(length, np.uint8).data


class Writer:
    def __init__(self, ring: int, line: socket.socket) -> None:
        self._ring, self._line = memoryview(mmap.mmap(ring, 0)), line
        self._written = 0
        self._limit = len(self._ring)

    def send(self, parts: Sequence[Part]) -> None:
        """Blocks while the ring is full. Raises ConnectionError once the reader is gone."""
        self._write(struct.pack(f"={len(parts) + 1}Q", len(parts), *map(len, parts)))
        for part in parts:
            self._write(part)
        self._line.sendall(_NUMBER.pack(self._written))

    def _write(self, part: Part) -> None:
        rest, size = memoryview(part), len(self._ring)
        while rest:
            if self._written == self._limit:
                self._line.sendall(_NUMBER.pack(self._written))
                freed = self._line.recv(_QUARTERS)
                if not freed:
                    raise ConnectionResetError
                self._limit += len(freed) * size // _QUARTERS
            at = self._written % size
            length = min(len(rest), size - at, self._limit - self._written)
            self._ring[at : at + length] = rest[:length]
            self._written += length
            rest = rest[length:]


class Reader:
    def __init__(self, ring: int, line: socket.socket, on_silence: Callable[[], None] | None = None) -> None:
        self._memory = mmap.mmap(ring, 0)
        self._ring, self._line, self._on_silence = memoryview(self._memory), line, on_silence
        line.settimeout(TICK if on_silence else None)
        self._read = self._written = self._messages = 0
        self._notices = b""

    @property
    def drained(self) -> bool:
        """Whether `receive` would have to ask the writer for more."""
        return self._read == self._written

    def receive(self) -> list[Part]:
        """Raises ConnectionError once the writer is gone and all that it sent has been read."""
        self._messages += 1
        (count,) = _NUMBER.unpack(self._take(_NUMBER.size))
        return [self._take(length) for length in struct.unpack(f"={count}Q", self._take(count * _NUMBER.size))]

    def _take(self, length: int) -> Part:
        part, quarter = _allocate(length), len(self._ring) // _QUARTERS
        rest = memoryview(part)
        while rest:
            while self._read == self._written:
                self._listen()
            at = self._read % len(self._ring)
            length = min(len(rest), quarter - at % quarter, self._written - self._read)
            rest[:length] = self._ring[at : at + length]
            self._read += length
            rest = rest[length:]
            if self._read % quarter == 0:
                self._release(at - at % quarter, quarter)
                try:
                    self._line.send(b".")
                except ConnectionError:
                    continue  # What a dead writer left in the ring is still good.
        return part

    def _release(self, start: int, length: int) -> None:
        """Before the writer may use this part again. Without it, a trickle would in time occupy the whole ring."""
        if self._messages * _SMALL_MESSAGE > length and hasattr(mmap, "MADV_REMOVE"):
            first, end = start + -start % mmap.PAGESIZE, (start + length) // mmap.PAGESIZE * mmap.PAGESIZE
            with suppress(OSError, ValueError):
                self._memory.madvise(mmap.MADV_REMOVE, first, max(end - first, 0))
        self._messages = 0

    def _listen(self) -> None:
        try:
            data = self._line.recv(65536)
        except TimeoutError:
            if self._on_silence:
                self._on_silence()
            return
        if not data:
            raise ConnectionResetError
        self._notices += data
        if whole := len(self._notices) // _NUMBER.size * _NUMBER.size:
            (self._written,) = _NUMBER.unpack_from(self._notices, whole - _NUMBER.size)
            self._notices = self._notices[whole:]
