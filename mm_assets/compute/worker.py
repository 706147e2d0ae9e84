"""A local worker process: the handle that its parent holds, and what runs in it."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe

from mm_assets.compute.allocation import Allocation, vacate_gpu
from mm_assets.compute.failures import Failure
from mm_assets.compute.gpus import gpu_for
from mm_assets.engine.progress import Listener
from mm_assets.engine.running import StageCall
from mm_assets.errors import UsageError
from mm_assets.media.worker import die_with

# Not `multiprocessing`, whose children import the user's main script again.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from mm_assets.compute.worker import serve; serve(*sys.argv[1:3])"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_PROGRESS_SECONDS = 0.2


class Worker:
    """Answers each shard with any number of `("advanced" | "note", ...)`, then a `Receipt` or a `Failure`."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self._call: bytes | None = None
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(allocation.threads))
        environment["CUDA_VISIBLE_DEVICES"] = gpu_for(allocation.device or "cpu")
        self.line, theirs = Pipe()
        with theirs:
            # A process group of its own keeps the terminal's Ctrl-C away. Prints go to standard error.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(os.getpid()), str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,
            )

    def begin(self, call: bytes, shard: str) -> None:
        """A call holds the whole plan, so it is sent only with its first shard."""
        self._send((self.allocation, None if call is self._call else call, shard))
        self._call = call

    def vacate(self) -> None:
        """Returns once its models have left the GPU."""
        self._send(None)
        with suppress(EOFError, OSError):
            self.line.recv()

    def stop(self) -> str:
        """Says how it ended."""
        self.process.kill()
        self.line.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        status = self.process.returncode or 0
        return f"{signal.strsignal(-status)}, signal {-status}" if status < 0 else f"exit status {status}"

    def _send(self, message: object) -> None:
        with suppress(OSError):  # Reading the answer shows that it has died.
            self.line.send(message)


def pickled_call(call: StageCall) -> bytes:
    try:
        return pickle.dumps(call)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _cannot_travel(error) from None


def _cannot_travel(error: Exception) -> UsageError:
    return UsageError(
        f"The encoder cannot be sent to a worker process ({error}). Define its class in a module, not in the main "
        "script or in a function; or name one device in compute.devices, to run it in this process."
    )


class _Forwarder(Listener):
    def __init__(self, line: Connection) -> None:
        self._line, self._sent = line, 0.0

    def note(self, message: str) -> None:
        self._line.send(("note", message))

    def advanced(self, stage: str, shard: str, share: float) -> None:
        if time.monotonic() - self._sent > _PROGRESS_SECONDS:
            self._line.send(("advanced", stage, shard, share))
            self._sent = time.monotonic()


def serve(parent: str, descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with(int(parent))
    os.set_inheritable(int(descriptor), False)
    line = Connection(int(descriptor))
    with suppress(EOFError, ConnectionError):
        while True:
            if (message := line.recv()) is None:
                vacate_gpu()
                line.send(None)
                continue
            allocation, pickled, shard = message
            answer: object
            try:
                if pickled:
                    placed = _placed(allocation, pickled, _Forwarder(line))
                answer = allocation.run(placed, shard)
            except Exception as error:
                answer = Failure.of(error)
            line.send(answer)


def _placed(allocation: Allocation, pickled: bytes, listener: Listener) -> StageCall:
    try:
        call = pickle.loads(pickled)
    except (AttributeError, ImportError) as error:
        raise _cannot_travel(error) from None
    if str(allocation.device).startswith("cuda"):
        # Its GPU is the only one that this process sees. `cuda` insists on it, where `auto` gives a note.
        allocation = replace(allocation, device=None if allocation.found else "cuda")
    return allocation.place(replace(call, listener=listener))
