"""Getting a batch from a worker to the trainer as one buffer.

torch gives each tensor its own block of shared memory and hands its descriptor over a socket. For a dozen small
tensors that costs more than reading the samples.
"""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import get_worker_info

Spec = tuple[Sequence[int], torch.dtype]
Place = tuple[int, tuple[int, ...], torch.dtype]  # byte offset, shape, type

ALIGNMENT = 64


def zeros(specs: Mapping[str, Spec]) -> dict[str, torch.Tensor]:
    """Tensors of zeros to build a batch in. In a worker they share the buffer that will be sent, saving a copy."""
    if get_worker_info() is None:
        return {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in specs.items()}
    buffer, places = _shared(list(specs.values()))
    return {name: _view(buffer, place) for name, place in zip(specs, places, strict=True)}


@dataclass(frozen=True)
class Parcel:
    """A batch on its way: its tensors in one buffer, and the rest pickled around them."""

    outline: bytes
    buffer: torch.Tensor
    places: list[Place]

    @classmethod
    def wrap(cls, batch: object) -> Parcel:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(batch)
        tensors = pickler.tensors
        blocks = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        if len(blocks) == 1 and all(tensor.is_shared() and tensor.is_contiguous() for tensor in tensors):
            buffer = torch.empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
            places = [(int(t.storage_offset()) * t.element_size(), tuple(t.shape), t.dtype) for t in tensors]
        else:
            buffer, places = _shared([(tensor.shape, tensor.dtype) for tensor in tensors])
            for tensor, place in zip(tensors, places, strict=True):
                _view(buffer, place).copy_(tensor)
        return cls(file.getvalue(), buffer, places)

    def pin_memory(self) -> Parcel:
        """Called by the DataLoader's pinning thread."""
        return replace(self, buffer=self.buffer.pin_memory())

    def unwrap(self) -> Any:
        return _Unpickler(self).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.outline))
        self.parcel = parcel

    def persistent_load(self, number: int) -> torch.Tensor:
        return _view(self.parcel.buffer, self.parcel.places[number])


def _shared(specs: Sequence[Spec]) -> tuple[torch.Tensor, list[Place]]:
    """New shared memory for these tensors. The system gives it zeroed, and padding that nobody writes is free."""
    places, size = [], 0
    for shape, dtype in specs:
        places.append((size, tuple(shape), dtype))
        size += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
    buffer = torch.empty(0, dtype=torch.uint8)
    # `share_memory_` would copy; torch's own collate function allocates this way too.
    return buffer.set_(torch.UntypedStorage._new_shared(size)) if size else buffer, places


def _view(buffer: torch.Tensor, place: Place) -> torch.Tensor:
    offset, shape, dtype = place
    # Not a view in autograd's sense, so that changing one field in place does not spoil a graph that holds another.
    return torch.empty(0, dtype=dtype).set_(buffer.untyped_storage(), offset // dtype.itemsize, shape)
