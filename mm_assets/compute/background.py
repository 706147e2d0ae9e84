"""Running the stages that have no model ahead of their steps, so that the models do not wait for them.

Each such stage gets a thread, which takes a shard as soon as its inputs are there. The stage's step then only collects
that thread's receipts.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator

from mm_assets.compute.runner import Runner
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import Due, Listener
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall, require_planned
from mm_assets.errors import BuildError


class _Stopped(Exception):
    pass


class Background(Listener):
    def __init__(self, pipeline: Pipeline, plan: Plan, due: Due, listener: Listener) -> None:
        self.taken: dict[str, dict[str, None]] = {}
        """The shards of each stage that has a thread, in order."""
        self._pipeline, self._plan, self._due, self._listener = pipeline, plan, due, listener
        self._undone = {(stage, shard) for shard, stages in due.items() for stage in stages}
        self._receipts: dict[tuple[str, str], Receipt] = {}
        self._shares: dict[tuple[str, str], float] = {}
        self._errors: dict[str, BaseException] = {}
        self._change, self._stop = threading.Condition(), threading.Event()
        self._threads: list[threading.Thread] = []

    def note(self, message: str) -> None:
        self._listener.note(message)

    def advanced(self, stage: str, shard: str, share: float) -> None:
        """Called in a thread after each result, which makes it the place to give up."""
        self._shares[stage, shard] = share
        if self._stop.is_set():
            raise _Stopped

    def start(self, runner: Runner) -> None:
        for stage in self._pipeline:
            call = StageCall(self._pipeline, self._plan, stage.name, listener=self)
            shards = [shard for shard, stages in self._due.items() if stage.name in stages]
            if shards and not stage.role and (beside := runner.in_background(call, self._stop)):
                self.taken[stage.name] = dict.fromkeys(shards)
                batches = iter([[shard] for shard in shards] if stage.follows else [shards])
                for _ in range(stage.shards_at_once):
                    thread = threading.Thread(None, self._run, stage.name, (call, batches, beside), daemon=True)
                    self._threads.append(thread)
                    thread.start()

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
            for name in (stage, *self._pipeline.inputs[stage]):
                if name in self._errors and not self.is_done(name, shard):
                    raise self._errors[name]
            # The steps before this one have ended. A shard that they passed over would be waited for in vain.
            first = next((name for name in self.taken[stage] if not self.is_done(stage, name)), shard)
            passed_over = not all(
                name in self.taken or self.is_done(name, first) for name in self._pipeline.inputs[stage]
            )
            # If the thread has just finished `shard`, `first` may be of the next wave, whose steps are yet to come.
            if passed_over and not self.is_done(stage, shard):
                raise BuildError(f"{first} was taken out of the plan by someone else during the build. Build again.")
            self._listener.advanced(stage, shard, self._shares.get((stage, shard), 0.0))

    def close(self, seconds: float) -> None:
        """A thread that is still busy after `seconds` is left to end by itself, or with the process."""
        with self._change:
            self._stop.set()
            self._change.notify_all()
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, call: StageCall, batches: Iterator[list[str]], shared: Runner) -> None:
        runner = shared
        try:
            require_planned(call)
            runner = shared.for_thread(call, list(self.taken[call.stage]))
            for batch in batches:
                self._await(self._pipeline.inputs[call.stage], batch[0])
                for receipt in runner.run(call, batch):
                    self._receipts[receipt.stage, receipt.shard] = receipt
                    self.record(receipt)
                    self.advanced(receipt.stage, receipt.shard, 1.0)
        except BaseException as error:
            with self._change:
                self._errors[call.stage] = error
                self._change.notify_all()
        finally:
            if runner is not shared:
                runner.close()

    def _await(self, stages: list[str], shard: str) -> None:
        with self._change:
            self._change.wait_for(lambda: self._stop.is_set() or all(self.is_done(name, shard) for name in stages))
        if self._stop.is_set():
            raise _Stopped
