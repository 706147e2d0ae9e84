"""A lane is a queue of jobs, the worker that does them in order, and the thread that looks after that worker."""

from __future__ import annotations

import signal
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from mm_assets.errors import BadSample, BuildError
from mm_assets.media.channel import TICK, Part, pack
from mm_assets.media.worker import DONE, FAILED, ITEM, LOADED, STATUS, Worker, seconds_computed, seconds_queued

_START_SECONDS = 300
_START_ATTEMPTS = 3
# An abandoned job gets about as long to end by itself as a new worker takes to start.
_GRACE_SECONDS = 0.3
_GATHER_SECONDS = 0.05
_BOOKKEEPING_BYTES = 1024
# Other signals come from outside: SIGKILL for want of memory, SIGBUS from a mount that has failed.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)


class Ledger:
    """What the threads of one pool share. `lock` guards it, and every Order, Job and Lane."""

    def __init__(self, budget: int) -> None:
        self.lock = threading.RLock()
        self.room = threading.Condition(self.lock)
        self.budget = budget
        self.held = 0
        self.closed = False


@dataclass(eq=False)
class Order:
    """One call of `stream`."""

    function: bytes
    seconds: float
    arrival: threading.Condition
    jobs: deque[Job] = field(default_factory=deque)
    """Handed out and not yet consumed."""
    all_handed_out: bool = False
    error: BaseException | None = None
    awaited: bool = False
    """Whether the consumer is waiting for it now."""
    abandoned_at: float | None = None
    finished: int = 0
    cpu_seconds: float = 0.0


@dataclass(eq=False)
class Job:
    order: Order
    number: int
    parts: list[Part]
    lane: Lane
    messages: deque[tuple[int, list[Part]]] = field(default_factory=deque)
    items: int = 0
    failures: list[bool] = field(default_factory=list)
    """For each worker that hung or died on it, whether the file was to blame."""


def weight(parts: Sequence[Part]) -> int:
    return _BOOKKEEPING_BYTES + sum(map(len, parts))


class _Overdue(Exception):
    pass


class _Unwanted(Exception):
    pass


class Lane:
    def __init__(self, ledger: Ledger, ring_bytes: int, preload: Sequence[str]) -> None:
        self._ledger, self._ring_bytes, self._preload = ledger, ring_bytes, preload
        self.wake = threading.Condition(ledger.lock)
        self.jobs: deque[Job] = deque()
        self.queued_bytes = 0
        self.worker: Worker | None = None
        self._loaded: bytes | None = None
        self._silence = self._queued_before = self._computed_before = 0.0
        self._failed_starts = 0
        self.thread = threading.Thread(target=self._run, name="decode-lane", daemon=True)
        self.thread.start()

    def add(self, job: Job) -> None:
        """Call with the lock held."""
        self.jobs.append(job)
        self.queued_bytes += weight(job.parts)
        if self.worker:
            self.worker.send(job.order.function, job.parts)
        self.wake.notify()

    def _run(self) -> None:
        while not self._ledger.closed:
            try:
                self._run_worker()
            except Exception as error:
                # Such as no memory to start a process: it fails the jobs that are here, and the next ones try again.
                with self.wake:
                    while self.jobs:
                        self._finish(FAILED, pack(error))
                    self.wake.wait_for(lambda: self.jobs or self._ledger.closed)

    def _run_worker(self) -> None:
        """One worker's life."""
        worker = Worker(self._ring_bytes, self._preload, self._on_silence)
        self._loaded = None
        try:
            with self.wake:
                self.jobs = deque(job for job in self.jobs if job.order.abandoned_at is None)
                self.queued_bytes = sum(weight(job.parts) for job in self.jobs)
                self.worker = worker
                for job in self.jobs:
                    worker.send(job.order.function, job.parts)
                self._ledger.room.notify_all()
            self._collect(worker)
        except _Unwanted:
            pass
        except _Overdue:
            if self._loaded != self.jobs[0].order.function:
                raise BuildError(f"a decoding process did not start within {_START_SECONDS} s") from None
            seconds = self.jobs[0].order.seconds
            # A worker that was waiting, as for a hung mount, says nothing about the file.
            was_busy = seconds_computed(worker.process.pid) - self._computed_before > seconds / 2
            self._on_failure(f"Decoding took longer than limits.decode_seconds ({seconds:g}).", was_busy)
        except ConnectionError:
            self._on_death(worker.stop(patience=1))
        finally:
            with self.wake:
                self.worker = None
            worker.stop()

    def _collect(self, worker: Worker) -> None:
        seen = 0
        while True:
            with self.wake:
                self.wake.wait_for(self._may_read)
                self._check_wanted()
                pause = self._pause() if worker.results.drained else 0
            if pause:
                time.sleep(pause)
            self._silence = 0.0
            status, *parts = worker.results.receive()
            kind, cpu_seconds = STATUS.unpack(status)
            with self.wake:
                job = self.jobs[0]
                job.order.cpu_seconds += cpu_seconds
                if kind == LOADED:
                    self._loaded, self._failed_starts = job.order.function, 0
                elif kind == ITEM:
                    seen += 1
                    if seen > job.items:  # A job that is redone makes its first items again.
                        job.items = seen
                        self._deliver(job, kind, parts)
                else:
                    seen = 0
                    self._finish(kind, parts)

    def _pause(self) -> float:
        """How long to let quick jobs' results gather. Waking three threads for each costs half as much as the job."""
        order = self.jobs[0].order
        each = order.cpu_seconds / order.finished if order.finished else _GATHER_SECONDS
        pause = min(len(self.jobs) * each / 2, _GATHER_SECONDS)
        return pause if pause > 2 * each else 0

    def _may_read(self) -> bool:
        """Over the budget, only a lane that a consumer is waiting for goes on."""
        if self._ledger.closed or not self.jobs:
            return self._ledger.closed
        return (
            self._ledger.held < self._ledger.budget
            or self.jobs[0].order.abandoned_at is not None
            or any(job.order.awaited and job.order.jobs[0] is job and not job.messages for job in self.jobs)
        )

    def _check_wanted(self) -> None:
        if self._ledger.closed:
            raise _Unwanted
        abandoned_at = self.jobs[0].order.abandoned_at
        if abandoned_at is not None and time.monotonic() - abandoned_at > _GRACE_SECONDS:
            raise _Unwanted

    def _on_silence(self) -> None:
        """Only time spent listening counts: not a full budget, a busy parent, or the worker's wait for a core."""
        self._check_wanted()
        assert self.worker
        queued = seconds_queued(self.worker.process.pid) or 0.0
        if not self._silence:
            self._queued_before, self._computed_before = queued, seconds_computed(self.worker.process.pid)
        self._silence += TICK
        order, spent = self.jobs[0].order, self._silence - max(queued - self._queued_before, 0)
        if spent > (order.seconds if self._loaded == order.function else _START_SECONDS):
            raise _Overdue

    def _on_death(self, status: int) -> None:
        job = self.jobs[0]
        cause = (signal.strsignal(-status) or f"signal {-status}") if status < 0 else f"exit status {status}"
        if self._loaded != job.order.function:
            self._failed_starts += 1
            if self._failed_starts >= _START_ATTEMPTS:
                raise BuildError(f"the decoding processes die as they start ({cause}); see their messages above")
            return
        self._on_failure(f"The decoder crashed twice on this file ({cause}).", status >= 0 or -status in _CRASHES)

    def _on_failure(self, detail: str, blames_file: bool) -> None:
        """The next worker redoes the job. A second failure sets it aside: for good, only if both were the file's."""
        with self.wake:
            job = self.jobs[0]
            job.failures.append(blames_file)
            if len(job.failures) == 2:
                self._deliver(job, ITEM, pack(BadSample("unreadable", detail, lasting=all(job.failures))))
                self._finish(DONE, [])

    def _finish(self, kind: int, parts: list[Part]) -> None:
        job = self.jobs.popleft()
        self.queued_bytes -= weight(job.parts)
        job.parts = []
        job.order.finished += 1
        self._deliver(job, kind, parts)
        self._ledger.room.notify_all()

    def _deliver(self, job: Job, kind: int, parts: list[Part]) -> None:
        if job.order.abandoned_at is None:
            job.messages.append((kind, parts))
            self._ledger.held += weight(parts)
            if job.order.jobs[0] is job:
                job.order.arrival.notify()
