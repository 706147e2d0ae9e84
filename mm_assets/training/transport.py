"""Getting a batch from a worker to the trainer as one buffer, which is then used again.

torch gives each tensor a new block of shared memory and hands its descriptor over a socket. The handshakes, and the
page faults of fresh memory on both sides, cost several times as much as reading the samples. So a worker keeps a few
buffers. The first byte of each says that it is taken; the trainer's process clears it when the last tensor in that
buffer is gone, so a batch stays intact for as long as anything refers to it.
"""

from __future__ import annotations

import io
import math
import os
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

Spec = tuple[Sequence[int], torch.dtype]
Place = tuple[int, tuple[int, ...], torch.dtype]  # byte offset, shape, type

ALIGNMENT = 64
BUFFERS_PER_WORKER = 8

_packing: ContextVar[Outbox | None] = ContextVar("packing", default=None)


def zeros(specs: Mapping[str, Spec]) -> dict[str, torch.Tensor]:
    """Tensors of zeros to build a batch in. In a worker they lie in the buffer that will be sent, saving a copy."""
    if (outbox := _packing.get()) is None:
        return {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in specs.items()}
    places, size = _lay_out(list(specs.values()))
    buffer = outbox.take(size)
    buffer[ALIGNMENT:size].zero_()
    return {name: _view(buffer, place) for name, place in zip(specs, places, strict=True)}


class Outbox:
    """One worker's buffers."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []
        self._taken: list[torch.Tensor] = []  # for the batch being made
        self._used = 0  # bytes of the buffer taken last

    def parcel(self, make_batch: Callable[[], object]) -> Parcel:
        token = _packing.set(self)
        try:
            pickler = _Pickler(file := io.BytesIO())
            pickler.dump(make_batch())
            places, size = self._gather(pickler.tensors)
            return Parcel(file.getvalue(), self._taken.pop(), size, places)
        finally:
            _packing.reset(token)
            while self._taken:
                self._taken.pop()[0] = 0

    def take(self, size: int) -> torch.Tensor:
        free = [buffer for buffer in self._buffers if not buffer[0]]
        buffer = next((buffer for buffer in free if len(buffer) >= size), None)
        if buffer is None:
            # Room to spare, for batches of varying size; pages that are never touched cost nothing.
            # `share_memory_` would touch them all, and torch's own collate function allocates this way too.
            buffer = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(2 * size))
            busy = [kept for kept in self._buffers if kept[0]]
            self._buffers = [*busy, buffer][-BUFFERS_PER_WORKER:]
        buffer[0] = 1
        self._taken.append(buffer)
        self._used = size
        return buffer

    def _gather(self, tensors: list[torch.Tensor]) -> tuple[list[Place], int]:
        """Get all tensors into the buffer taken last. Returns their places, and the bytes in use."""
        if self._taken:
            # What `zeros` made stays where it is, if the other tensors fit behind it.
            buffer = self._taken[-1]
            places = [(tensor.data_ptr() - buffer.data_ptr(), tuple(tensor.shape), tensor.dtype) for tensor in tensors]
            others = [n for n, t in enumerate(tensors) if not (0 < places[n][0] < self._used and t.is_contiguous())]
            behind, size = _lay_out([places[n][1:] for n in others], self._used)
            if size <= len(buffer):
                for n, place in zip(others, behind, strict=True):
                    places[n] = place
                    _view(buffer, place).copy_(tensors[n])
                return places, size
        places, size = _lay_out([(tensor.shape, tensor.dtype) for tensor in tensors])
        buffer = self.take(size)
        for tensor, place in zip(tensors, places, strict=True):
            _view(buffer, place).copy_(tensor)
        return places, size


@dataclass(frozen=True)
class Parcel:
    """A batch on its way: its tensors in one buffer, and the rest pickled around them."""

    outline: bytes
    buffer: torch.Tensor
    size: int
    places: list[Place]
    tensors: Sequence[torch.Tensor] = ()  # on arrival; they free the buffer when they are gone

    @classmethod
    def around(cls, batch: object) -> Parcel:
        """A batch that no worker sends, to be pinned. torch would pin a tensor once for each of its names."""
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(batch)
        return cls(file.getvalue(), torch.empty(0), 0, [], pickler.tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        # Done on arrival, so that a batch that was fetched ahead and is never wanted frees its buffer too.
        return _arrive, (self.outline, self.buffer, self.size, self.places)

    def pin_memory(self) -> Parcel:
        """Called by the DataLoader's pinning thread.

        Each tensor gets a block of its own. torch holds a block back for a queued copy only if it knows the block by
        the tensor's storage, so a slice of one pinned storage could be refilled before the GPU has read it.
        """
        return replace(self, tensors=[tensor.pin_memory() for tensor in self.tensors])

    def unwrap(self) -> Any:
        return _Unpickler(self.outline, self.tensors).load()


def _arrive(outline: bytes, buffer: torch.Tensor, size: int, places: list[Place]) -> Parcel:
    array = buffer[:size].numpy()
    weakref.finalize(array, _release, buffer, os.getpid()).atexit = False
    content = torch.from_numpy(array)
    return Parcel(outline, buffer, size, places, [_view(content, place) for place in places])


def _release(buffer: torch.Tensor, holder: int) -> None:
    # A forked child that drops its copy of a batch has not ended the parent's use of it.
    if os.getpid() == holder:
        buffer.numpy()[0] = 0


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self._seen: dict[torch.Tensor, int] = {}  # by identity: a tensor that has two names is sent once

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
            return None
        if value not in self._seen:
            self._seen[value] = len(self.tensors)
            self.tensors.append(value.detach())
        return self._seen[value]


class _Unpickler(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(outline))
        self.tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.tensors[number]


def _lay_out(specs: Sequence[Spec], start: int = ALIGNMENT) -> tuple[list[Place], int]:
    places, size = [], start
    for shape, dtype in specs:
        places.append((size, tuple(shape), dtype))
        size += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
    return places, size


def _view(buffer: torch.Tensor, place: Place) -> torch.Tensor:
    """A tensor with a storage of its own inside `buffer`, which it keeps alive.

    With a plain view, `torch.save` would write the whole buffer or refuse its mixed types, and changing one field in
    place would spoil a graph that holds another.
    """
    offset, shape, dtype = place
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    storage = buffer.untyped_storage()[offset : offset + math.prod(shape) * dtype.itemsize]
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)
