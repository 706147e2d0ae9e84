"""Pickles and `torch.save` files: written so that any reader loads them, and read so that none runs code."""

from __future__ import annotations

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The opcodes that numpy 1.x writes around an fp16 array's shape and bytes. numpy 2 would name `numpy._core`, which
# numpy 1 lacks, while both load this.
_BEFORE_SHAPE = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85C\x01b\x87R(K\x01("
_BEFORE_BYTES = (
    b"tcnumpy\ndtype\n\x8c\x02f2\x89\x88\x87R(K\x03\x8c\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89B"
)
_AFTER_BYTES = b"tb"
_PROTOCOL = b"\x80\x04"
_NOT_WHOLE = (zipfile.BadZipFile, pickle.UnpicklingError, LookupError, TypeError, ValueError)


def dump_halves(array: NDArray[Any]) -> bytes:
    """A protocol 4 pickle of an fp16 array."""
    return _PROTOCOL + _array_opcodes(array) + pickle.STOP


def dump_torch_halves(value: NDArray[Any] | Mapping[str, NDArray[Any]]) -> bytes:
    """A protocol 4 pickle that loads as an fp16 torch tensor, or as a dict of them.

    Torch's own pickle of a tensor holds the address of its storage, so it is never the same bytes twice. This one
    calls `torch.from_numpy` on an array, and `load_pickle` gives that array without importing torch.
    """
    if not isinstance(value, Mapping):
        return _PROTOCOL + _tensor_opcodes(value) + pickle.STOP
    items = (pickle.UNICODE + f"{name}\n".encode() + _tensor_opcodes(array) for name, array in value.items())
    return b"".join((_PROTOCOL, pickle.MARK, *items, pickle.DICT, pickle.STOP))


def _tensor_opcodes(array: NDArray[Any]) -> bytes:
    return b"".join((pickle.GLOBAL, b"torch\nfrom_numpy\n", _array_opcodes(array), pickle.TUPLE1, pickle.REDUCE))


def _array_opcodes(array: NDArray[Any]) -> bytes:
    shape = b"".join(pickle.BININT + struct.pack("<i", side) for side in array.shape)
    data = array.astype("<f2", copy=False).tobytes()
    return b"".join((_BEFORE_SHAPE, shape, _BEFORE_BYTES, struct.pack("<I", len(data)), data, _AFTER_BYTES))


def dump_bfloat16(bits: NDArray[np.uint16]) -> bytes:
    """`torch.save` of the bf16 tensor with these bit patterns."""
    import torch

    buffer = io.BytesIO()
    # The copy has a storage of its own: a view would save its whole batch.
    torch.save(torch.from_numpy(bits.view(np.int16).copy()).view(torch.bfloat16).clone(), buffer)
    return buffer.getvalue()


def load_pickle(data: bytes) -> Any:
    """Plain data, numeric numpy arrays and torch tensors. Anything else raises `pickle.UnpicklingError`."""
    return _resolved(_Unpickler(data, _DATA).load())


def load_torch(data: bytes) -> Any:
    """A `torch.save` file of tensors and plain data, on the CPU."""
    import torch

    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # Torch's own message advises switching the protection off.
        raise pickle.UnpicklingError("it is not a file of tensors and plain data, so it is not loaded") from None


def load_bfloat16(data: bytes) -> NDArray[np.uint16]:
    """The bf16 bit patterns of a `torch.save`d tensor. What `dump_bfloat16` wrote needs no torch."""
    try:
        return _whole_bfloat16(data)
    except _NOT_WHOLE:
        import torch

        tensor = load_torch(data)
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"it holds a {type(tensor).__name__} and not a tensor") from None
        return tensor.detach().to(torch.bfloat16).contiguous().view(torch.int16).numpy().view(np.uint16)


def saved_dtype(data: bytes) -> str:
    """The type of a `torch.save`d tensor, such as `bfloat16`."""
    try:
        _whole_bfloat16(data)
    except _NOT_WHOLE:
        return str(load_torch(data).dtype).removeprefix("torch.")
    return "bfloat16"


def _whole_bfloat16(data: bytes) -> NDArray[np.uint16]:
    """Several times as fast as `torch.load`, for a contiguous bf16 tensor that is all of its storage."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        description, content = archive.getinfo("archive/data.pkl"), archive.getinfo("archive/data/0")
        order = archive.getinfo("archive/byteorder")
    reader = _TensorUnpickler(bytes(_stored(data, description)), _BFLOAT16_TENSOR)
    _, offset, shape, strides, *_ = reader.load()
    contiguous = all(side == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, side in enumerate(shape))
    if offset or not contiguous or bytes(_stored(data, order)) != b"little":
        raise ValueError("a view")
    return np.frombuffer(_stored(data, content), "<u2").reshape(shape).copy()


def _stored(data: bytes, member: zipfile.ZipInfo) -> memoryview:
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("compressed")
    start = member.header_offset + 30 + sum(struct.unpack_from("<HH", data, member.header_offset + 26))
    return memoryview(data)[start : start + member.file_size]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, allowed: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(io.BytesIO(data))
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        function = self._allowed.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if function is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays, tensors and plain data load")
        # A pickle can set attributes of what it is given, so it gets a wrapper of its own.
        return lambda *arguments: function(*arguments)


class _TensorUnpickler(_Unpickler):
    def persistent_load(self, pid: Any) -> None:
        return None


class _Dtype:
    """Stands in for numpy's, whose state a pickle could set so that bytes are taken for pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufc":
            raise pickle.UnpicklingError(f"it holds an array of {code!r}, and only arrays of numbers load")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for an array until its state arrives."""

    array: NDArray[Any]

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).astype(dtype.dtype.newbyteorder("="), "C")


def _rebuild_tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Any:
    import torch

    flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
    return flat.as_strided(shape, strides, offset)


def _resolved(value: Any) -> Any:
    if isinstance(value, _Array):
        return value.array
    if isinstance(value, dict):
        return {name: _resolved(item) for name, item in dict.items(value)}
    return type(value)(map(_resolved, value)) if isinstance(value, list | tuple) else value


_DATA: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C")[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch.from_numpy": lambda array: array,
    # Torch's own function of this name is an unrestricted `torch.load`.
    "torch.storage._load_from_bytes": load_torch,
}
_BFLOAT16_TENSOR: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.BFloat16Storage": object,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: arguments,
}
