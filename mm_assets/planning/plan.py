"""`plan`, from start to end: lock, read the source, see that the build fits, store the plan."""

from __future__ import annotations

import time
from dataclasses import dataclass

from mm_assets.engine.cleaning import discarding_damage
from mm_assets.engine.freshness import Freshness, Pending, ShardState, pending_in
from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.engine.plan import PLAN_LOCK, Plan
from mm_assets.engine.progress import SILENT, Listener
from mm_assets.engine.running import output_of
from mm_assets.planning.disk_space import require_room
from mm_assets.planning.drafting import drafting, store_plan
from mm_assets.planning.refusals import require_links, require_own_output
from mm_assets.publishing.forgetting import finish_forgetting
from mm_assets.publishing.mending import distrust_damaged_tars
from mm_assets.publishing.record import changed_versions

_NOTABLE_WAIT_SECONDS = 1


@dataclass(frozen=True)
class Planned:
    plan: Plan
    states: dict[str, ShardState]
    seconds: float

    @property
    def pending(self) -> Pending:
        return pending_in(self.states)


def make_plan(pipeline: Pipeline, models: Models, retry: bool = False, listener: Listener = SILENT) -> Planned:
    """Read the source and store the plan, unless the build that it asks for cannot fit on the disk.

    With `retry`, the plan has every row tried again that was set aside as faulty.
    """
    start, storage = time.perf_counter(), output_of(pipeline.recipe)
    require_own_output(pipeline)
    require_links(pipeline.recipe)
    with storage.lock(PLAN_LOCK), discarding_damage(storage):
        locked = time.perf_counter()
        finish_forgetting(pipeline, storage)
        distrust_damaged_tars(storage, changed_versions(storage))
        tidied = time.perf_counter()
        with drafting(pipeline, storage, models, retry=retry) as draft:
            states = Freshness(storage, pipeline, draft.plan, restamp=True).states()
            require_room(draft, states)
            plan = store_plan(draft, bool(pending_in(states)))
    end = time.perf_counter()
    waited = {"wait": locked - start} if locked - start > _NOTABLE_WAIT_SECONDS else {}
    for activity, spent in {**waited, "plan": end - tidied - sum(draft.timings.values()), **draft.timings}.items():
        listener.spent(activity, spent)
    return Planned(plan, states, end - start)
