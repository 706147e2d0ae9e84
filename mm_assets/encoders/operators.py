"""Running a model in a precision, or on a device, that its author did not plan for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_HALVES = (torch.bfloat16, torch.float16)


def cpu_pooling(like: Tensor) -> AbstractContextManager[object]:
    """A CPU has no `avg_pool3d` in half precision, and Cosmos calls it."""
    return PoolingInFp32() if like.is_cpu and like.dtype in _HALVES else nullcontext()  # type: ignore[no-untyped-call]


class PoolingInFp32(TorchDispatchMode):
    """A dispatch mode, since nothing else reaches into TorchScript."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under this mode, and shielding it would import the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.avg_pool3d.default and args[0].is_cpu:
            return func(args[0].float(), *args[1:], **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class Retargeted(PoolingInFp32):
    """A trace keeps its casts, its devices and its leave to use TF32 as constants. Cosmos is traced in bf16."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype, self._device = like.dtype, like.device
        self._errors: list[BaseException] = []

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        if error and self._errors:
            # TorchScript turns whatever a dispatch mode raises, even out of memory, into an empty RuntimeError.
            # The original is popped, since a reference from here would keep its frames' tensors alive in a cycle.
            raise self._errors.pop() from None

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten._convolution.default and self._dtype == torch.float32:
            args = (*args[:-1], False)  # allow_tf32
        try:
            named = {name: self._retarget(value) for name, value in (kwargs or {}).items()}
            return super().__torch_dispatch__(func, types, tuple(map(self._retarget, args)), named)
        except BaseException as error:
            self._errors = [error]
            raise

    def _retarget(self, value: object) -> object:
        if value is torch.bfloat16:
            return self._dtype
        if isinstance(value, torch.device):
            return self._device
        if isinstance(value, Tensor) and value.dtype == torch.bfloat16 != self._dtype:
            return value.to(self._dtype)
        return value
