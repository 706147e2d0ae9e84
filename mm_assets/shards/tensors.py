"""safetensors files, and bf16, with numpy alone.

numpy has no bf16, so the safetensors library needs torch for a latent. Here uint16 arrays hold its bit patterns.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DTYPES: dict[str, np.dtype[Any]] = {"BF16": np.dtype("<u2"), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def dump_tensors(tensors: Mapping[str, NDArray[Any]]) -> bytes:
    header, position = {}, 0
    for name, array in tensors.items():
        span = [position, position := position + array.nbytes]
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join((struct.pack("<Q", len(text)), text, *(array.tobytes() for array in tensors.values())))


def load_tensors(data: bytes) -> dict[str, NDArray[Any]]:
    start = 8 + int.from_bytes(data[:8], "little")
    body = memoryview(data)[start:]
    return {
        name: np.frombuffer(body[slice(*entry["data_offsets"])], _DTYPES[entry["dtype"]]).reshape(entry["shape"]).copy()
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def bfloat16_to_floats(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def floats_to_bfloat16(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Rounded to nearest, ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)
