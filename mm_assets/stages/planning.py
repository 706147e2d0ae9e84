"""Planning from start to end: lock, read the source, see that the build fits, store the plan."""

from __future__ import annotations

import time
from dataclasses import dataclass

from mm_assets.recipe import Recipe
from mm_assets.stages.ledger import Ledger, Pending, ShardState, pending_in
from mm_assets.stages.plan import Models, drafting, store_plan
from mm_assets.stages.plans import PLAN_LOCK, Plan
from mm_assets.stages.refusals import require_own_output
from mm_assets.stages.room import require_room
from mm_assets.stages.running import output_of


@dataclass(frozen=True)
class Planned:
    plan: Plan
    states: dict[str, ShardState]
    seconds: float

    @property
    def pending(self) -> Pending:
        return pending_in(self.states)


def make_plan(recipe: Recipe, models: Models) -> Planned:
    """Read the source and store the plan, unless the build that it asks for cannot fit on the disk."""
    start, storage = time.perf_counter(), output_of(recipe)
    require_own_output(recipe)
    with storage.lock(PLAN_LOCK), drafting(recipe, storage, models) as draft:
        states = Ledger(storage, draft.plan, restamp=True).states()
        require_room(recipe, draft, states)
        return Planned(store_plan(draft), states, time.perf_counter() - start)
