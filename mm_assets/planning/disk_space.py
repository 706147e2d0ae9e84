"""How much a build would write, and whether the disk has that much."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from mm_assets.engine.cleaning import remove_leftovers
from mm_assets.engine.freshness import WAITING, ShardState, pending_in
from mm_assets.engine.plan import Plan
from mm_assets.errors import BuildError
from mm_assets.planning.drafting import Draft
from mm_assets.planning.forecast import Forecaster, ShardForecast
from mm_assets.planning.sizes import bytes_per_row
from mm_assets.words import readable_size


def rewritten_stages(draft: Draft, state: ShardState, forecast: ShardForecast) -> set[str]:
    """The shard's stale stages that would write their result again."""
    same_settings = draft.previous is not None and draft.previous.settings == draft.plan.settings
    if (
        forecast.same_rows
        and same_settings
        and all(name == draft.pipeline.first or why == WAITING for name, why in state.stale.items())
    ):
        return set()
    return set(state.stale) - forecast.same_parts


def plan_bytes(draft: Draft) -> int:
    scan, unwritten = draft.scan, sum(shard.rows for shard in draft.plan.shards if not shard.files)
    return round(scan.table_bytes * unwritten / len(scan)) if scan else 0


def stage_bytes(plan: Plan, due: Mapping[str, Collection[str]], rates: Mapping[str, float]) -> int:
    return round(sum(plan.by_name[name].rows * rates[stage] for name, stages in due.items() for stage in stages))


def require_room(draft: Draft, states: Mapping[str, ShardState]) -> None:
    pending = pending_in(states)
    if not pending or draft.storage.free_bytes() is None:
        return
    remove_leftovers(draft.storage, draft.previous, pending)
    free = draft.storage.free_bytes() or 0
    rates = bytes_per_row(draft, states)
    if plan_bytes(draft) + stage_bytes(draft.plan, pending, rates) <= free:
        return
    # Only now is it worth reading files to learn which parts and shards would stay.
    forecaster = Forecaster(draft)
    rewritten = {name: rewritten_stages(draft, states[name], forecaster.shard(name)) for name in pending}
    needed = plan_bytes(draft) + stage_bytes(draft.plan, rewritten, rates)
    if needed > free:
        raise BuildError(
            f"Not enough disk space: the build needs about {readable_size(needed)}, and {draft.storage.url()} has "
            f"{readable_size(free)} free. Free some space, or set `output` to a larger disk. Nothing was changed."
        )
