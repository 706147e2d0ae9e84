"""Running stages in this process."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mm_assets.compute.allocation import Allocation
from mm_assets.compute.runner import Runner
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall


@dataclass(frozen=True)
class InlineRunner(Runner):
    allocation: Allocation

    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        placed = self.allocation.place(call)
        return (self.allocation.run(placed, shard) for shard in shards)

    def in_background(self, call: StageCall, stop: threading.Event) -> Runner | None:
        return self
