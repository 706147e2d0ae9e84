"""Running stages in this process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mm_assets.compute.seat import Seat, vacate_gpu
from mm_assets.compute.session import current_session
from mm_assets.stages.receipts import Receipt
from mm_assets.stages.running import StageCall


@dataclass(frozen=True)
class InlineRunner:
    seat: Seat = field(default_factory=Seat)

    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        placed, keeps_gpu = self.seat.place(call), current_session().keeps_gpu
        try:
            for shard in shards:
                yield self.seat.run(placed, shard)
        finally:
            if call.model and not keeps_gpu:
                vacate_gpu()
