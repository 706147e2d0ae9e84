"""All that differs between a CPU and an accelerator."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from mm_assets.errors import BuildError, RecipeError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU = torch.device("cpu")

# Two models both fit if this share of the device stays free for their batches.
_WORKING_SHARE = 0.4
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "alloc_failed",
    "bad_alloc",
    # cuDNN, when there is no room for the workspace of any of its algorithms.
    "unable to find an engine to execute this computation",
    "unable to find a valid cudnn algorithm",
)

M = TypeVar("M", bound=torch.nn.Module)
R = TypeVar("R")


def choose_device(name: str) -> torch.device:
    # With a driver that is too old, torch still counts the GPUs.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(("cuda" if count else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= count:
        raise RecipeError(
            f"There is no device {name}: torch sees {count} GPUs. {'' if count else _why_no_gpu() + ' '}"
            "The recipe asks for it in an encoder's `device`, in compute.devices or in compute.gpus_per_worker."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise RecipeError("There is no device mps on this machine. Set `device: auto`.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA: install a build that has it."
    return f"Check CUDA_VISIBLE_DEVICES, and that the NVIDIA driver is new enough for CUDA {torch.version.cuda}."


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN rounds the inputs of an fp32 convolution to 10 bits. No other dtype is affected."""
    cudnn: Any = torch.backends.cudnn
    off: object
    try:
        owner, name, off, before = cudnn, "allow_tf32", False, cudnn.allow_tf32
    except RuntimeError:
        # Once a program has used the switch that came with torch 2.9, the older one cannot be read.
        owner, name, off, before = cudnn.conv, "fp32_precision", "ieee", cudnn.conv.fp32_precision
    setattr(owner, name, off)
    try:
        yield
    finally:
        setattr(owner, name, before)


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def memory(device: torch.device) -> tuple[int, int] | None:
    """Free and total bytes of a GPU, counting torch's idle cache as free. None for a device that shares the host's."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


def power_of_two(most: float) -> int:
    """Rounding a batch size down keeps it the same from run to run, while free memory wavers."""
    return 1 << (max(1, int(most)).bit_length() - 1)


def send(arrays: Sequence[NDArray[Any]], device: torch.device) -> torch.Tensor:
    """Stack the arrays on the device. Torch reuses its pinned buffers, each once its copy has finished."""
    dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
    buffer = torch.empty((len(arrays), *arrays[0].shape), dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(arrays, out=buffer.numpy())
    return buffer.to(device, non_blocking=device.type == "cuda")


def model_input(clips: Sequence[NDArray[Any]], device: torch.device) -> torch.Tensor:
    """`[T, H, W, 3]` levels from 0 to 255 each, to float32 `[B, 3, T, H, W]` in [-1, 1] on the device."""
    if device != CPU:
        return send(clips, device).permute(0, 4, 1, 2, 3).contiguous().float().div_(127.5).sub_(1)
    # A plane at a time stays in the cache, and numpy asks for huge pages, which spares most page faults.
    batch = np.empty((len(clips), 3, *clips[0].shape[:3]), np.float32)
    for number, colour, frame in np.ndindex(batch.shape[:3]):
        plane = batch[number, colour, frame]
        plane[...] = clips[number][frame, :, :, colour]
        plane /= 127.5
        plane -= 1
    return torch.from_numpy(batch)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # TorchScript and the CPU's allocator raise a plain RuntimeError.
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)


@dataclass(frozen=True)
class Shortage:
    """Memory ran out. The error's own words are kept, since cuDNN's can also mean that it lacks an operation."""

    words: str

    @classmethod
    def of(cls, error: Exception) -> Shortage:
        # TorchScript puts a traceback before the message.
        lines = [line for line in str(error).splitlines() if any(words in line.lower() for words in _OUT_OF_MEMORY)]
        return cls(lines[-1].strip() if lines else str(error) or type(error).__name__)

    def error(self, message: str) -> BuildError:
        return BuildError(f"{message} The error was: {self.words}")


def attempt(work: Callable[[], R]) -> R | Shortage:
    """Any error but a lack of memory is raised."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        shortage = Shortage.of(error)
    # Only here has the traceback let go of the tensors.
    torch.cuda.empty_cache()
    return shortage


class Resident(Generic[M]):
    """A model that moves to its device when it is used, and back to the host when another needs the room."""

    def __init__(self, module: M, device: torch.device) -> None:
        self.module, self.device = module, device
        self._bytes = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
        self._spans: list[tuple[Any, Any]] = []
        self._seconds = 0.0

    def on_device(self, partners: Sequence[Resident[Any]] = ()) -> M:
        """`partners` leave the device only if the weights do not fit beside them."""
        with _moving:
            if self not in _residents:
                room = memory(self.device)
                if room and room[0] - self._bytes < _WORKING_SHARE * room[1]:
                    self.evict_others(but=partners)
                moved = attempt(lambda: self.module.to(self.device))
                if isinstance(moved, Shortage) and self.evict_others():
                    moved = attempt(lambda: self.module.to(self.device))
                if isinstance(moved, Shortage):
                    self.module.to(CPU)
                    raise moved.error(
                        f"Out of memory: the model's {self._bytes / 1e9:.1f} GB do not fit on {self.device}. "
                        "Set `precision: bf16`, or use a larger device."
                    )
                _residents.add(self)
        return self.module

    @contextmanager
    def clocked(self) -> Iterator[None]:
        """Count the time that a GPU will spend on the work which the block queues, without waiting for it."""
        if self.device.type != "cuda":
            yield
            return
        stream = torch.cuda.current_stream(self.device)
        begun = stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        self._add_up_spans()
        self._spans.append((begun, stream.record_event(torch.cuda.Event(enable_timing=True))))

    def take_gpu_seconds(self) -> float:
        """Of the `clocked` work that has ended since the last call."""
        self._add_up_spans()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _add_up_spans(self) -> None:
        while self._spans and self._spans[0][1].query():
            begun, ended = self._spans.pop(0)
            self._seconds += begun.elapsed_time(ended) / 1000

    def evict_others(self, but: Sequence[Resident[Any]] = ()) -> bool:
        """Whether that freed anything."""
        with _moving:
            others = [each for each in _residents if each not in (self, *but) and each.device == self.device != CPU]
            for other in others:
                other.module.to(CPU)
                _residents.discard(other)
        return bool(others)


def vacate() -> None:
    """Move every model to the host, and hand torch's cache back, so that another process can have the device."""
    with _moving:
        leaving = [resident for resident in _residents if resident.device != CPU]
        for resident in leaving:
            resident.module.to(CPU)
            _residents.discard(resident)
    if leaving:
        torch.cuda.empty_cache()


_residents: weakref.WeakSet[Resident[Any]] = weakref.WeakSet()
_moving = threading.RLock()
