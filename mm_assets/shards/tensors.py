"""safetensors files, and bf16, with numpy alone.

numpy has no bf16, so the safetensors library needs torch for a latent. Here `BFLOAT16` stands in for it.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# bf16 bit patterns, as a type that differs from uint16. `view` turns one into the other.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: BFLOAT16 if code == "BF16" else np.dtype(name).newbyteorder("<") for name, code in _CODES.items()}


def dtype_name(array: NDArray[Any]) -> str:
    """The name that the manifest gives to an array's type."""
    return "bfloat16" if array.dtype == BFLOAT16 else array.dtype.name


def dump_tensors(tensors: Mapping[str, NDArray[Any]]) -> bytes:
    header, contents, position = {}, [], 0
    for name, array in tensors.items():
        if (code := _CODES.get(dtype_name(array))) is None:
            raise ValueError(f"The tensor {name!r} is {array.dtype}. These types can be stored: {', '.join(_CODES)}.")
        span = [position, position := position + array.nbytes]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
        contents.append(array.astype(_DTYPES[code], copy=False).tobytes())
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join((struct.pack("<Q", len(text)), text, *contents))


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


def as_numbers(array: NDArray[Any]) -> NDArray[Any]:
    """An array that numpy can compute with: bf16 as float32, and any other as it is."""
    return bfloat16_to_floats(array.view(np.uint16)) if array.dtype == BFLOAT16 else array


def floats_to_bfloat16(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Rounded to nearest, ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)
