"""The first few rows of each reason that a build has set aside, and where that happened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from mm_assets.engine.checks import Table
from mm_assets.engine.documents import read_table
from mm_assets.engine.freshness import ShardState
from mm_assets.engine.plan import Plan
from mm_assets.report.excerpts import excerpt
from mm_assets.storage import Storage

_OF_EACH_REASON = 50


def set_aside_table(storage: Storage, plan: Plan, states: Mapping[str, ShardState]) -> Table:
    """The plan's own rejects, and those of the stages in `states`. The rarest reason comes first."""
    # Two stages may set the same row aside.
    in_stages = {
        (key, shard): (key, reason, detail, f"{stage}, {shard}")
        for shard, state in states.items()
        for stage, receipt in state.fresh.items()
        for key, reason, detail in receipt.examples
    }
    counts, rows = Counter[str](), []
    for key, reason, detail, where in (*_in_plan(storage, plan), *in_stages.values()):
        counts[reason] += 1
        if counts[reason] <= _OF_EACH_REASON:
            rows.append((excerpt(key), reason, excerpt(detail, 1000), where))
    return Table(("key", "reason", "detail", "where"), sorted(rows, key=lambda row: (counts[row[1]], row[1])))


def _in_plan(storage: Storage, plan: Plan) -> Iterator[tuple[str, str, str, str]]:
    wanted = Counter({reason: min(count, _OF_EACH_REASON) for reason, count in plan.rejected.items()})
    for reject in read_table(storage, plan.files["rejects"]) if plan.rejected else ():
        if wanted[reject["reason"]]:
            wanted[reject["reason"]] -= 1
            yield reject["key"], reject["reason"], reject["detail"], f"plan, row {reject['row']}"
            if not wanted.total():
                return
