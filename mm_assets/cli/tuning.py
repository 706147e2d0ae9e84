"""Settings of the whole process that make a build faster. Only the command line has a process to itself."""

from __future__ import annotations

import ctypes
import gc
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Call it before torch is imported."""
    # At Python's own pace, the collector walks all of Dagster's and torch's objects every few shards.
    gc.set_threshold(20_000, 4, 2)
    # By default torch's idle threads spin for milliseconds, on cores that the decoders need.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # A VAE's large tensors are new memory in each layer. In huge pages, they cost far fewer page faults.
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # By default glibc gives each batch's buffers back to the kernel, and pays page faults for the next.
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 128 << 20)
