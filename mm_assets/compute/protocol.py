"""What every place that runs stages offers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from mm_assets.stages.receipts import Receipt
from mm_assets.stages.running import StageCall

ATTEMPTS = 3
"""How often a shard is begun before the deaths of its workers fail the step."""


class Runner(Protocol):
    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        """Each shard's receipt, as it finishes. Closing the iterator ends the work."""
