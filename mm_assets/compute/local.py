"""Running stages in one long-lived process for each device of this machine."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait

from mm_assets.compute.allocation import Allocation
from mm_assets.compute.failures import Failure, lost_too_often
from mm_assets.compute.inline import InlineRunner
from mm_assets.compute.runner import ATTEMPTS, Runner
from mm_assets.compute.worker import Worker, pickled_call
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall


class LocalRunner(Runner):
    """A worker starts when there is a shard for it, and takes the next shard when it has finished one."""

    def __init__(self, allocations: Sequence[Allocation]) -> None:
        self.allocations = allocations
        self._idle: list[Worker] = []
        self._pickled: tuple[StageCall, bytes] | None = None
        weakref.finalize(self, _stop_all, self._idle)

    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        if call.model and call.model.settings.device not in ("auto", "cpu", "cuda"):
            # The encoder names one device of its own, so there is nothing to share out.
            return InlineRunner(Allocation(threads=self.allocations[0].threads)).run(call, shards)
        return self._run(call, shards)

    def in_background(self, call: StageCall, stop: threading.Event) -> Runner | None:
        # Without encoders to keep busy, the workers themselves are the quicker way through the stages.
        has_encoders = any(stage.takes_gpu for stage in call.pipeline)
        return InlineRunner(Allocation(decoders=self.allocations[0].decoders)) if has_encoders else None

    def vacate(self) -> None:
        super().vacate()
        for worker in self._idle:
            worker.vacate()

    def close(self) -> None:
        _stop_all(self._idle)
        super().close()

    def _run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        # A background thread comes with the same call for each shard, and a call holds the whole plan.
        if self._pickled is None or self._pickled[0] is not call:
            self._pickled = call, pickled_call(call)
        pickled, waiting, free = self._pickled[1], deque(shards), deque(self.allocations)
        busy: dict[Worker, str] = {}
        deaths = Counter[str]()
        error: BaseException | None = None
        try:
            # After an error the shards in flight are still finished, since that work is kept.
            while busy or (waiting and not error):
                while waiting and free and not error:
                    worker = self._worker_for(free.popleft())
                    busy[worker] = waiting.popleft()
                    worker.begin(pickled, busy[worker])
                ready = wait([worker.line for worker in busy])
                worker = next(worker for worker in busy if worker.line in ready)
                try:
                    answer = worker.line.recv()
                except (EOFError, OSError):
                    shard, how = busy.pop(worker), worker.stop()
                    deaths[shard] += 1
                    if deaths[shard] >= ATTEMPTS:
                        error = error or lost_too_often(call, shard, how)
                    call.listener.note(f"A worker died in {call.stage} of {shard} ({how}).")
                    waiting.appendleft(shard)
                    free.append(worker.allocation)
                    continue
                if isinstance(answer, tuple):
                    getattr(call.listener, answer[0])(*answer[1:])
                    continue
                del busy[worker]
                if isinstance(answer, Failure):
                    # A CUDA error spoils its process for good.
                    worker.stop()
                    error = error or answer.error()
                    continue
                # It gets its next shard before the caller spends time on this receipt.
                if waiting and not error:
                    busy[worker] = waiting.popleft()
                    worker.begin(pickled, busy[worker])
                else:
                    self._idle.append(worker)
                    free.append(worker.allocation)
                yield answer
            if error:
                raise error
        finally:
            for worker in busy:
                worker.stop()

    def _worker_for(self, allocation: Allocation) -> Worker:
        for worker in [worker for worker in self._idle if worker.allocation == allocation]:
            self._idle.remove(worker)
            if worker.process.poll() is None:
                return worker
            worker.stop()
        return Worker(allocation)


def _stop_all(workers: list[Worker]) -> None:
    while workers:
        workers.pop().stop()
