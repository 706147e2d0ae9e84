"""Processes that decode ahead of the encoder, and whose hangs and crashes cost one row."""

from __future__ import annotations

import _thread
import atexit
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, Self, TypeVar

from mm_assets.errors import BadSample, BuildError, UsageError
from mm_assets.media.channel import Part, pack, unpack
from mm_assets.media.lanes import Job, Lane, Ledger, Order, weight
from mm_assets.media.worker import FAILED, ITEM, describe_function

J = TypeVar("J")
R = TypeVar("R")

_DECODERS = ("mm_assets.media.decode", "mm_assets.media.jpeg", "mm_assets.media.probe")
_QUEUED_BYTES = 16 << 20


class DecodePool:
    """`workers` processes, which start at once in the background and import `preload`.

    Results run ahead of their consumer by `budget` bytes, and by about a quarter as much in shared memory.
    """

    def __init__(self, workers: int, budget: int = 768 << 20, preload: Sequence[str] = _DECODERS) -> None:
        if workers < 1:
            raise UsageError(f"a pool needs at least one worker, not {workers}")
        self._ledger, self._preload = Ledger(budget), preload
        self._lanes: list[Lane] = []
        self._orders: list[Order] = []
        self._owner = os.getpid()
        self._grow(workers)

    @property
    def workers(self) -> int:
        return len(self._lanes)

    def stream(self, function: Callable[[J], Iterator[R]], jobs: Iterable[J], seconds: float) -> Stream[R]:
        """Start on `jobs` now, and give each one's items as (job number, item), in job order.

        `function` is a generator function of an importable module, or a `partial` of one. A BadSample that it raises
        is the job's last item; so is one for a job that takes over `seconds` for an item, or kills its worker twice.
        Any other exception is raised by the stream. `jobs` is read by another thread. Earlier streams go first.
        """
        if getattr(getattr(function, "func", function), "__module__", None) == "__main__":
            raise UsageError("the workers cannot import a function from the main script; move it to a module")
        order = Order(describe_function(function), seconds, threading.Condition(self._ledger.lock))
        with self._ledger.lock:
            if self._ledger.closed:
                raise UsageError("the decoding pool is closed")
            self._orders.append(order)
        threading.Thread(target=self._feed, args=(order, jobs), name="decode-feeder", daemon=True).start()
        return Stream(self, order)

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._ledger.lock:
            self._ledger.closed = True
            for order in self._orders:
                order.arrival.notify_all()
            self._wake_all()
        for lane in self._lanes:
            lane.thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _grow(self, workers: int) -> None:
        ring_bytes = min(max(self._ledger.budget // 4 // workers, 1 << 20), 64 << 20)
        with self._ledger.lock:
            self._lanes += [Lane(self._ledger, ring_bytes, self._preload) for _ in range(workers - self.workers)]

    def _wake_all(self) -> None:
        self._ledger.room.notify_all()
        for lane in self._lanes:
            lane.wake.notify()

    def _feed(self, order: Order, jobs: Iterable[J]) -> None:
        try:
            for number, value in enumerate(jobs):
                # Copied, since the caller may reuse its arrays before they are sent.
                if not self._hand_out(order, number, [bytes(part) for part in pack(value)]):
                    break
        except BaseException as error:
            order.error = error
        with self._ledger.lock:
            order.all_handed_out = True
            order.arrival.notify()
            self._ledger.room.notify_all()

    def _hand_out(self, order: Order, number: int, parts: list[Part]) -> bool:
        with self._ledger.lock:
            while order.abandoned_at is None and not self._ledger.closed:
                if lane := self._lane_for(order):
                    job = Job(order, number, parts, lane)
                    order.jobs.append(job)
                    lane.add(job)
                    return True
                self._ledger.room.wait()
        return False

    def _lane_for(self, order: Order) -> Lane | None:
        first = next((other for other in self._orders if not other.all_handed_out), None)
        if not order.awaited and (order is not first or self._ledger.held >= self._ledger.budget):
            return None
        # A second of work keeps a worker busy while this process cannot feed it. More would share the end unevenly.
        depth = min(max(order.finished / max(order.cpu_seconds, 1e-3), 2), 128) if order.finished else 32
        lane = min(self._lanes, key=lambda lane: (lane.queued_bytes >= _QUEUED_BYTES, len(lane.jobs)))
        has_room = len(lane.jobs) < 2 or (len(lane.jobs) < depth and lane.queued_bytes < _QUEUED_BYTES)
        return lane if has_room or (order.awaited and not order.jobs) else None

    def _take(self, order: Order) -> tuple[int, int, list[Part]] | None:
        """The next (job number, kind, content), or None at the end."""
        ledger = self._ledger
        with ledger.lock:
            while not (order.jobs and order.jobs[0].messages):
                if order.abandoned_at is not None:
                    return None
                if ledger.closed:
                    raise BuildError("the decoding pool was closed while its results were being read")
                if order.all_handed_out and not order.jobs:
                    if order.error:
                        raise order.error
                    return None
                order.awaited = True
                ledger.room.notify_all()
                if order.jobs:
                    order.jobs[0].lane.wake.notify()
                try:
                    order.arrival.wait()
                finally:
                    order.awaited = False
            job = order.jobs[0]
            kind, parts = job.messages.popleft()
            if kind != ITEM:
                order.jobs.popleft()
            ledger.held -= weight(parts)
            if ledger.held < ledger.budget <= ledger.held + weight(parts):
                self._wake_all()
            return job.number, kind, parts

    def _abandon(self, order: Order) -> None:
        with self._ledger.lock:
            if order.abandoned_at is None:
                order.abandoned_at, order.awaited = time.monotonic(), False
                self._ledger.held -= sum(weight(parts) for job in order.jobs for _, parts in job.messages)
                for job in order.jobs:
                    job.messages.clear()
                order.jobs.clear()
                self._orders.remove(order)
                order.arrival.notify_all()
                self._wake_all()


class Stream(Generic[R]):
    """The results of one call. Closing it, or dropping it, cancels the jobs that are left."""

    def __init__(self, pool: DecodePool, order: Order) -> None:
        self._pool, self._order = pool, order

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, R | BadSample]:
        try:
            while message := self._pool._take(self._order):
                number, kind, parts = message
                if kind == ITEM:
                    return number, unpack(parts)
                if kind == FAILED:
                    raise unpack(parts)
            raise StopIteration
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._pool._abandon(self._order)

    def __del__(self) -> None:
        # The collector may run in a thread that holds the pool's lock and is half-way through a change.
        if self._order.abandoned_at is None and not self._pool._ledger.closed and os.getpid() == self._pool._owner:
            with suppress(RuntimeError):  # No thread can be started while Python exits.
                _thread.start_new_thread(self._pool._abandon, (self._order,))


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


_shared: dict[int, DecodePool] = {}
_shared_lock = threading.Lock()


def shared_pool(workers: int | None = None) -> DecodePool:
    """This process's pool, closed at exit. It grows to the most workers that any caller has asked for."""
    with _shared_lock:
        pool = _shared.get(os.getpid())
        if pool is None or pool._ledger.closed:
            pool = _shared[os.getpid()] = DecodePool(workers or usable_cores())
            atexit.register(pool.close)
        elif workers:
            pool._grow(workers)
        return pool
