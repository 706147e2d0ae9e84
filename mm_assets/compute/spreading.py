"""Running in this process, but with the later stages of a large build without a model in processes of their own.

Such a build is limited by one interpreter lock from about four cores on. The first stage stays here, so that each host
still sees one client with one pace.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mm_assets.compute.allocation import Allocation
from mm_assets.compute.inline import InlineRunner
from mm_assets.compute.local import LocalRunner
from mm_assets.compute.runner import Runner
from mm_assets.engine.running import StageCall, output_of
from mm_assets.media.pool import usable_cores
from mm_assets.urls import is_url

_LEAST_CORES = 4
# Starting a worker costs about as much as this many rows save.
_LEAST_ROWS = 4000


@dataclass(frozen=True)
class SpreadingRunner(InlineRunner):
    def for_thread(self, call: StageCall, shards: Sequence[str]) -> Runner:
        stage, cores = call.definition, self.allocation.decoders or usable_cores()
        is_large = cores >= _LEAST_CORES and sum(call.plan.by_name[shard].rows for shard in shards) >= _LEAST_ROWS
        # How this process reaches a remote output may be set in its memory alone.
        is_remote = any(map(is_url, (output_of(call.recipe).root, *call.recipe.reused_outputs)))
        if call.plan.models or not stage.follows or not is_large or is_remote:
            return self
        return LocalRunner([Allocation("cpu", 1, cores // min(stage.shards_at_once, len(shards)))])
