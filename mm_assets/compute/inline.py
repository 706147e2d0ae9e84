"""Running stages in this process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mm_assets.stages.receipts import Receipt
from mm_assets.stages.running import StageCall, run_shard


class InlineRunner:
    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        return (run_shard(call, shard) for shard in shards)
