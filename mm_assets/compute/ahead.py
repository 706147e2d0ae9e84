"""Running the stages that have no encoder ahead of their steps, so that the encoders do not wait for them.

Each such stage gets a thread, which takes a shard as soon as its inputs are there. The stage's step then only collects
that thread's receipts. Where there are downloads, the build also takes its shards in waves, each through all stages,
so that the first are encoded while the later ones arrive.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from mm_assets.compute.protocol import Runner
from mm_assets.errors import BuildError
from mm_assets.stages.ledger import Pending
from mm_assets.stages.plans import Plan
from mm_assets.stages.progress import Listener, listeners, listening
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.running import StageCall
from mm_assets.stages.stage import RAW
from mm_assets.stages.tasks import TASKS, inputs_of

_MOST_WAVES = 32
# At the end of each step the workers wait for the last shard, so a wave has several for each.
_SHARDS_PER_WORKER = 4
_PATIENCE_SECONDS, _INTERRUPTED_SECONDS = 30, 2


@dataclass(frozen=True)
class AheadRunner:
    """Outside `in_waves`, this runs just as `runner` does."""

    runner: Runner
    beside: Callable[[threading.Event], Runner]
    """Gives a runner for the threads, which may end early once the event is set."""
    takes: Callable[[Plan, str], bool]
    """Whether a stage that has no encoder is to run ahead."""

    def start(self, call: StageCall) -> None:
        """Set the threads going now, rather than with the first step."""
        if pipeline := _pipeline.get():
            pipeline.start(call, self)

    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        pipeline = _pipeline.get()
        if pipeline is None or call.force:
            yield from self.runner.run(call, shards)
            return
        pipeline.start(call, self)
        ahead = pipeline.taken.get(call.stage, {})
        yield from (pipeline.collect(call.stage, shard) for shard in shards if shard in ahead)
        for receipt in self.runner.run(call, [shard for shard in shards if shard not in ahead]):
            pipeline.record(receipt)
            yield receipt


class _Stopped(Exception):
    pass


class _Pipeline(Listener):
    def __init__(self, pending: Pending) -> None:
        self.taken: dict[str, dict[str, None]] = {}
        """The shards of each stage that has a thread, in order."""
        self._pending, self._listeners = pending, listeners()
        self._undone = {(stage, shard) for shard, stale in pending.items() for stage in stale}
        self._receipts: dict[tuple[str, str], Receipt] = {}
        self._shares: dict[tuple[str, str], float] = {}
        self._needs: dict[str, list[str]] = {}
        self._errors: dict[str, BaseException] = {}
        self._change, self._stop = threading.Condition(), threading.Event()
        self._threads: list[threading.Thread] | None = None

    def note(self, message: str) -> None:
        for listener in self._listeners:
            listener.note(message)

    def advanced(self, stage: str, shard: str, share: float) -> None:
        """Called in a thread after each result, which makes it the place to give up."""
        self._shares[stage, shard] = share
        if self._stop.is_set():
            raise _Stopped

    def start(self, call: StageCall, owner: AheadRunner) -> None:
        if self._threads is not None:
            return
        self._threads = []
        for name, stage in TASKS[call.plan.task].items():
            shards = [shard for shard, stale in self._pending.items() if name in stale]
            if shards and not stage.encoder and owner.takes(call.plan, name):
                self.taken[name], self._needs[name] = dict.fromkeys(shards), inputs_of(call.plan.task, name)
                batches = iter([[shard] for shard in shards] if self._needs[name] else [shards])
                for _ in range(stage.shards_at_once):
                    arguments = replace(call, stage=name, model=None), batches, owner.beside(self._stop)
                    self._threads.append(threading.Thread(target=self._run, args=arguments, name=name, daemon=True))
                    self._threads[-1].start()

    def is_done(self, stage: str, shard: str) -> bool:
        return (stage, shard) not in self._undone

    def record(self, receipt: Receipt) -> None:
        with self._change:
            self._undone.discard((receipt.stage, receipt.shard))
            self._change.notify_all()

    def collect(self, stage: str, shard: str) -> Receipt:
        while True:
            with self._change:
                self._change.wait_for(lambda: self.is_done(stage, shard) or stage in self._errors, 0.2)
            if self.is_done(stage, shard):
                return self._receipts[stage, shard]
            if stage in self._errors:
                raise self._errors[stage]
            # The steps before this one have ended. A shard that they passed over would be waited for in vain.
            first = next((name for name in self.taken[stage] if not self.is_done(stage, name)), shard)
            passed_over = not all(name in self.taken or self.is_done(name, first) for name in self._needs[stage])
            # If the thread has just finished `shard`, `first` may be of the next wave, whose steps are yet to come.
            if passed_over and not self.is_done(stage, shard):
                raise BuildError(f"{first} was taken out of the plan by someone else during the build. Build again.")
            for listener in listeners():
                listener.advanced(stage, shard, self._shares.get((stage, shard), 0.0))

    def close(self, seconds: float) -> None:
        """A thread that is still busy after `seconds` is left to end by itself, or with the process."""
        with self._change:
            self._stop.set()
            self._change.notify_all()
        deadline = time.monotonic() + seconds
        for thread in self._threads or ():
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, call: StageCall, batches: Iterator[list[str]], runner: Runner) -> None:
        try:
            with listening(self):
                for batch in batches:
                    self._await(self._needs[call.stage], batch[0])
                    for receipt in runner.run(call, batch):
                        self._receipts[receipt.stage, receipt.shard] = receipt
                        self.record(receipt)
                        self.advanced(receipt.stage, receipt.shard, 1.0)
        except BaseException as error:
            with self._change:
                self._errors[call.stage] = error
                self._change.notify_all()

    def _await(self, stages: list[str], shard: str) -> None:
        with self._change:
            self._change.wait_for(lambda: self._stop.is_set() or all(self.is_done(name, shard) for name in stages))
        if self._stop.is_set():
            raise _Stopped


_pipeline: ContextVar[_Pipeline | None] = ContextVar("pipeline", default=None)


def downloads_to_hide(plan: Plan) -> bool:
    return plan.fetches and bool(plan.models)


@contextmanager
def in_waves(
    plan: Plan, order: Sequence[str], pending: Pending, width: Callable[[], int]
) -> Iterator[Iterator[Pending]]:
    """`pending` in `order`, in parts to be built one after another. `width` gives the number of workers."""
    due = [shard for shard in order if shard in pending]
    pipeline, least = _Pipeline({shard: pending[shard] for shard in due}), len(due)
    if downloads_to_hide(plan) and any(RAW in stale for stale in pending.values()):
        workers = width()
        least = max(len(due) // _MOST_WAVES, workers * _SHARDS_PER_WORKER if workers > 1 else 1)

    def waves() -> Iterator[Pending]:
        start = 0
        while start < len(due):
            end = start + least
            # A runner of the user's own has no threads, and nothing to gain from more waves.
            while end < len(due) and (pipeline.is_done(RAW, due[end]) or (start and RAW not in pipeline.taken)):
                end += 1
            yield {shard: pending[shard] for shard in due[start:end]}
            start = end

    token, patience = _pipeline.set(pipeline), _PATIENCE_SECONDS
    try:
        yield waves()
    except KeyboardInterrupt:
        patience = _INTERRUPTED_SECONDS
        raise
    finally:
        _pipeline.reset(token)
        pipeline.close(patience)
