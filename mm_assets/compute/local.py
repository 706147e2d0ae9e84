"""Running stages in one long-lived process for each device of this machine."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait

from mm_assets.compute.failures import Failure, lost_too_often
from mm_assets.compute.inline import InlineRunner
from mm_assets.compute.protocol import ATTEMPTS
from mm_assets.compute.seat import Seat
from mm_assets.compute.session import Session, current_session
from mm_assets.compute.worker import Worker, pickled_call
from mm_assets.stages.progress import listeners
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.running import StageCall


@dataclass(frozen=True)
class LocalRunner:
    """A worker starts when there is a shard for it, and takes the next shard when it has finished one."""

    seats: Sequence[Seat]

    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        if call.model and call.model.settings.device not in ("auto", "cpu", "cuda"):
            # The encoder names one device of its own, so there is nothing to share out.
            return InlineRunner(Seat(threads=self.seats[0].threads)).run(call, shards)
        return self._run(call, shards, current_session())

    def _run(self, call: StageCall, shards: Sequence[str], session: Session) -> Iterator[Receipt]:
        pickled, waiting, free = pickled_call(call), deque(shards), deque(self.seats)
        busy: dict[Worker, str] = {}
        deaths = Counter[str]()
        error: BaseException | None = None
        try:
            # After an error the shards in flight are still finished, since that work is kept.
            while busy or (waiting and not error):
                while waiting and free and not error:
                    worker = _worker_for(free.popleft(), session)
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
                    _tell("note", f"A worker died in {call.stage} of {shard} ({how}).")
                    waiting.appendleft(shard)
                    free.append(worker.seat)
                    continue
                if isinstance(answer, tuple):
                    _tell(*answer)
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
                    session.idle.append(worker)
                    free.append(worker.seat)
                yield answer
            if error:
                raise error
        finally:
            for worker in busy:
                worker.stop()
            for worker in session.idle if call.model and not session.keeps_gpu else ():
                worker.vacate()


def _worker_for(seat: Seat, session: Session) -> Worker:
    for worker in [worker for worker in session.idle if worker.seat == seat]:
        session.idle.remove(worker)
        if worker.process.poll() is None:
            return worker
        worker.stop()
    return Worker(seat)


def _tell(event: str, *arguments: object) -> None:
    for listener in listeners():
        getattr(listener, event)(*arguments)
