"""Taking a range of shards through the stages. The command line, Dagster's runs and the ranks all do it with this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from mm_assets.compute.allocation import UNUSED_GPU
from mm_assets.compute.background import Background
from mm_assets.compute.runner import Runner
from mm_assets.encoders.models import Model
from mm_assets.engine.freshness import Freshness, pending_in
from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import Due, Listener, spending
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall, output_of, require_planned
from mm_assets.engine.stage import Stage
from mm_assets.engine.whole import decision_of, is_whole_due, next_phase

_MOST_WAVES = 32
# At the end of each step the workers wait for the last shard, so a wave has several for each.
_SHARDS_PER_WORKER = 4
_SHARDS_WITH_SHARED_FRAMES = 8
_PATIENCE_SECONDS, _INTERRUPTED_SECONDS = 30, 2


class Driver:
    """Runs one step at a time: a stage on some shards. The `due` stages without a model run in the background.

    Workers and loaded models stay until it is closed. Without `keeps_gpu`, the models leave their GPUs after each step,
    since a step that ends gives up Dagster's `gpu` pool.
    """

    def __init__(self, pipeline: Pipeline, plan: Plan, due: Due, listener: Listener, keeps_gpu: bool = True) -> None:
        self.plan = plan
        self._pipeline, self._due, self._keeps_gpu = pipeline, due, keeps_gpu
        self._listener = _WithoutRepeats(listener)
        self._background = Background(pipeline, plan, due, self._listener)
        self._runner: Runner | None = None
        self._on_gpu: Stage | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        # A run of assets that ends with work in the background has failed or been cancelled, and may hold the pool.
        is_hurried = (kind is not None and not issubclass(kind, Exception)) or not self._keeps_gpu
        self._background.close(_INTERRUPTED_SECONDS if is_hurried else _PATIENCE_SECONDS)
        if self._runner:
            self._runner.close()

    def start(self, runner: Runner) -> None:
        """Set the background going. The first runner that is given serves every step."""
        if self._runner is None:
            self._runner = runner
            self._background.start(runner)

    def run_phase(self, runner: Runner, models: Models, workers: int) -> None:
        for _ in self.receipts(runner, models, workers):
            pass

    def receipts(self, runner: Runner, models: Models, workers: int) -> Iterator[Receipt]:
        """Do all that is due now, wave by wave."""
        self.start(runner)
        for wave in self.waves(workers):
            for stage in self._pipeline:
                if shards := [shard for shard, stages in wave.items() if stage.name in stages]:
                    yield from self.step(stage.name, shards, models.get(stage.role))

    def phases(self, decide: Callable[[], object]) -> Iterator[Due]:
        """The caller runs each phase's steps. There is one phase, unless a stage sees the whole dataset.

        `decide` runs that stage. What is due after it is known only then, and may make it due again.
        """
        pipeline, pending, decisions = self._pipeline, self._due, list[set[str]]()
        self._listener.planned(self.plan, pending)
        if not pipeline.whole:
            yield pending
            return
        freshness = Freshness(output_of(pipeline.recipe), pipeline, self.plan)
        while phase := next_phase(pipeline, pending):
            if is_whole := is_whole_due(pipeline, phase):
                self._listener.note(f"{pipeline.whole.name}: looking at all shards.")
                with spending(self._listener, "compare"):
                    decide()
            else:
                self.take(phase)
                yield phase
            before, states = pending, replace(freshness).states()
            pending, decision = pending_in(states), decision_of(pipeline, states)
            # Someone else is at work on the output. Publishing will say so.
            if decision in decisions if is_whole else pending == before:
                return
            if is_whole:
                decisions.append(decision)

    def take(self, due: Due) -> None:
        """Turn to other work, with the same workers."""
        self._background.close(_PATIENCE_SECONDS)
        self._due, self._background = due, Background(self._pipeline, self.plan, due, self._listener)
        self._listener.planned(self.plan, due)
        if self._runner:
            self._background.start(self._runner)

    def step(
        self, stage: str, shards: Sequence[str], model: Model[Any] | None, force: bool = False
    ) -> Iterator[Receipt]:
        """Each shard's receipt, as it finishes. A stage may be forced only if nothing is due in the background."""
        assert self._runner
        call = StageCall(self._pipeline, self.plan, stage, model, force, self._listener)
        require_planned(call)
        if call.definition.takes_gpu:
            before, self._on_gpu = self._on_gpu, call.definition
            if before and before is not self._on_gpu and not (before.shares_gpu and self._on_gpu.shares_gpu):
                self._runner.vacate()
        self._listener.started(stage)
        taken = self._background.taken.get(stage, {})
        try:
            for receipt in (self._background.collect(stage, shard) for shard in shards if shard in taken):
                yield receipt
                self._listener.finished(receipt)
            for receipt in self._runner.run(call, [shard for shard in shards if shard not in taken]):
                self._background.record(receipt)
                yield receipt
                self._listener.finished(receipt)
        finally:
            if model and not self._keeps_gpu:
                self._runner.vacate()

    def waves(self, workers: int) -> Iterator[Due]:
        """What is due, in parts that each go through all the stages before the next begins.

        With downloads, the first shards are so encoded while the later ones arrive. With frames that columns share,
        only one wave's lie on the disk.
        """
        shards, first, background = list(self._due), self._pipeline.first, self._background
        least = most = len(shards)
        busy = workers * _SHARDS_PER_WORKER if workers > 1 else 1
        if self.plan.fetches and self.plan.models and any(first in stages for stages in self._due.values()):
            least = max(len(shards) // _MOST_WAVES, busy)
        if any(stage.uses_up and stage.name in stages for stage in self._pipeline for stages in self._due.values()):
            most = max(_SHARDS_WITH_SHARED_FRAMES, busy)
        start = 0
        while start < len(shards):
            end = start + least
            # A runner without a background has nothing to gain from more waves.
            while end < len(shards) and (
                background.is_done(first, shards[end]) or (start and first not in background.taken)
            ):
                end += 1
            end = min(end, start + most)
            yield {shard: self._due[shard] for shard in shards[start:end]}
            start = end


class _WithoutRepeats(Listener):
    """Every worker, in every step, may find that it cannot use the GPU."""

    _told = False

    def note(self, message: str) -> None:
        if not (message == UNUSED_GPU and self._told):
            super().note(message)
        self._told |= message == UNUSED_GPU
