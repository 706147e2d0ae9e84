"""A decoding process: what runs in it, and the handle that its parent holds."""

from __future__ import annotations

import ctypes
import os
import pickle
import queue
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from mm_assets.errors import BadSample
from mm_assets.media.channel import Part, Reader, Writer, new_ring, pack, unpack

LOADED, ITEM, DONE, FAILED = range(4)
STATUS = struct.Struct("=Bd")
"""The first part of each message to the parent: its kind, and the CPU seconds spent since the last."""

_PR_SET_PDEATHSIG = 1
_NICENESS = 10
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from mm_assets.media.worker import serve; serve(*sys.argv[1:3])"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Without these glibc gives each picture's buffers back to the kernel, and pays page faults for the next.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


class Worker:
    """Linux kills the process when the thread that made it ends, so make it in one that lasts."""

    def __init__(self, ring_bytes: int, preload: Sequence[str], on_silence: Callable[[], None]) -> None:
        rings = new_ring(ring_bytes // 4), new_ring(ring_bytes)
        (jobs, their_jobs), (results, their_results) = socket.socketpair(), socket.socketpair()
        self._lines = jobs, results
        descriptors = (rings[0], their_jobs.fileno(), rings[1], their_results.fileno())
        numbers = ",".join(map(str, (os.getpid(), *descriptors)))
        try:
            jobs.settimeout(None)
            writer = Writer(rings[0], jobs)
            self.results = Reader(rings[1], results, on_silence)
            # A process group of its own keeps the terminal's Ctrl-C away, even while Python is starting.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, numbers, ",".join(preload), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**_KEEP_MEMORY, **os.environ, **_ONE_THREAD},
                process_group=0,
            )
        finally:
            their_jobs.close()
            their_results.close()
            for ring in rings:
                os.close(ring)
        self._outbox: queue.SimpleQueue[list[Part] | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, args=(writer,), name="decode-sender", daemon=True)
        self._sender.start()

    def send(self, function: bytes, job: Sequence[Part]) -> None:
        """Never blocks."""
        self._outbox.put([function, *job])

    def _send_all(self, writer: Writer) -> None:
        with suppress(OSError):  # Whoever receives will see that the process has died.
            while (message := self._outbox.get()) is not None:
                writer.send(message)

    def stop(self, patience: float = 0) -> int:
        """Kill it unless it ends within `patience` seconds, and give its exit status."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self._outbox.put(None)
        with suppress(OSError):
            self._lines[0].shutdown(socket.SHUT_RDWR)
        self._sender.join()
        for line in self._lines:
            line.close()
        # A process that waits for a dead network disk cannot even be killed.
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(5)
        return -signal.SIGKILL


def seconds_queued(pid: int) -> float | None:
    """How long a process has waited for a core. None where the system does not say."""
    try:
        _, waited, turns = map(int, Path(f"/proc/{pid}/schedstat").read_text().split())
    except (OSError, ValueError):
        return None
    return waited / 1e9 if turns else None


def seconds_computed(pid: int) -> float:
    """A process's CPU time outside the kernel. 0 where the system does not say."""
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11]) / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, IndexError):
        return 0.0


def describe_function(function: Callable[..., Any]) -> bytes:
    """The function, with what a worker needs to find it and its files as the parent would."""
    return pickle.dumps((sys.path, os.getcwd(), pickle.dumps(function)))


def serve(numbers: str, preload: str) -> None:
    parent, job_ring, job_line, result_ring, result_line = map(int, numbers.split(","))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # In a script's background job, Dagster ignores SIGTERM, and that is inherited.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with(parent)
    # A thread of the parent that waits for a core keeps the GIL from all the others, the encoder's among them.
    # Yielding is safe only where the wait can be kept out of `limits.decode_seconds`.
    if seconds_queued(os.getpid()) is not None:
        os.nice(_NICENESS)
    # Remarks on a file's metadata, which name no file and would break up the progress bar.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    for descriptor in (job_ring, job_line, result_ring, result_line):
        os.set_inheritable(descriptor, False)
    reader = Reader(job_ring, socket.socket(fileno=job_line))
    writer = Writer(result_ring, socket.socket(fileno=result_line))
    for module in filter(None, preload.split(",")):
        import_module(module)
    counted = time.process_time()
    with suppress(ConnectionError):
        for kind, parts in _answers(reader):
            now = time.process_time()
            writer.send([STATUS.pack(kind, now - counted), *parts])
            counted = now


def _answers(reader: Reader) -> Iterator[tuple[int, list[Part]]]:
    loaded = None
    while True:
        described, *job = reader.receive()
        try:
            if described != loaded:
                sys.path[:], folder, pickled = pickle.loads(described)
                os.chdir(folder)
                function, loaded = pickle.loads(pickled), described
                yield LOADED, []
            for item in function(unpack(job)):
                yield ITEM, pack(item)
        except BadSample as fault:
            yield ITEM, pack(fault)
        except Exception as error:
            yield FAILED, _portable(error)
            continue
        yield DONE, []


def _portable(error: Exception) -> list[Part]:
    """The error with its traceback as a note, or a stand-in if it does not survive pickling."""
    note = "In a decoding process:\n" + "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = (MemoryError if isinstance(error, MemoryError) else RuntimeError)(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return pack(copy)


def die_with(parent: int) -> None:
    """End this process when its parent ends, however that does."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # The kernel's signal also ends a process that is stuck in C code, where no Python thread would get to run.
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0):
        threading.Thread(target=watch, daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)
