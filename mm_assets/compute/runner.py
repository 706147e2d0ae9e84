"""What every place that runs stages offers."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from mm_assets.compute.allocation import vacate_gpu
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall

ATTEMPTS = 3
"""How often a shard is begun before the deaths of its workers fail the step."""


class Runner(ABC):
    @abstractmethod
    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        """Each shard's receipt, as it finishes. Closing the iterator ends the work."""

    def in_background(self, call: StageCall, stop: threading.Event) -> Runner | None:
        """A runner for a stage without a model to use beside the steps. It may end early once `stop` is set."""
        return None

    def for_thread(self, call: StageCall, shards: Sequence[str]) -> Runner:
        """What one background thread runs its part of `shards` with. The thread closes any but this runner."""
        return self

    def vacate(self) -> None:
        """Take the models off their GPUs, for another process to use those."""
        vacate_gpu()

    def close(self) -> None:
        """Leave no worker, and hold no GPU."""
        vacate_gpu()
