"""Running the stage that sees the whole dataset, and what has to be done before and after it."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping

from mm_assets.engine.cleaning import discarding_damage
from mm_assets.engine.documents import across
from mm_assets.engine.freshness import Freshness, ShardState
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import Due
from mm_assets.engine.receipts import DECISION, SEEN, Receipt, lock_name, write_receipt
from mm_assets.engine.running import StageCall, output_of, receipt_of, require_planned, shard_run
from mm_assets.engine.shard import ShardRun
from mm_assets.engine.stage import Aftermath
from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.words import some


class NotReady(BuildError):
    """Some shards have not been through the stages before."""


def next_phase(pipeline: Pipeline, pending: Due) -> Due:
    """What of `pending` can be done now: all that comes before the whole stage; else that stage; else the rest."""
    whole = pipeline.whole
    return (whole and (only(pending, pipeline.inputs[whole.name]) or only(pending, [whole.name]))) or pending


def only(due: Due, stages: Collection[str]) -> Due:
    found = {shard: [name for name in names if name in stages] for shard, names in due.items()}
    return {shard: names for shard, names in found.items() if names}


def is_whole_due(pipeline: Pipeline, due: Due) -> bool:
    return pipeline.whole is not None and any(pipeline.whole.name in stages for stages in due.values())


def decision_of(pipeline: Pipeline, states: Mapping[str, ShardState]) -> set[str]:
    """Equal for two states in which the whole stage has decided alike."""
    receipts = (state.fresh.get(pipeline.whole.name) for state in states.values() if pipeline.whole)
    return {receipt.facts[DECISION] for receipt in receipts if receipt}


def run_whole(pipeline: Pipeline, plan: Plan, force: bool = False, hindsight: bool = True) -> list[Receipt]:
    """Bring the whole stage up to date, with a receipt for each shard. For `hindsight`, see `Freshness.states`."""
    stage, storage, start = pipeline.whole, output_of(pipeline.recipe), time.perf_counter()
    assert stage
    call, freshness = StageCall(pipeline, plan, stage.name), Freshness(storage, pipeline, plan)
    require_planned(call)
    with storage.lock(lock_name(stage.name, "all")), discarding_damage(storage):
        states, before = freshness.states(hindsight), stage.follows
        if behind := [shard for shard, state in states.items() if not state.fresh.keys() >= set(before)]:
            raise NotReady(f"{stage.name} waits for {some(behind)}, whose {before[0]} is out of date.")
        if all(stage.name in state.fresh for state in states.values()) and not force:
            return [state.fresh[stage.name] for state in states.values()]

        def shards() -> Iterator[tuple[ShardRun, Aftermath]]:
            for shard, state in states.items():
                with shard_run(call, freshness, shard, state.fresh) as run:
                    yield run, freshness.aftermath(shard, state)

        verdict = stage.judge(shards())
        share = (time.perf_counter() - start) / max(len(states), 1)
        seen = freshness.seen_by_whole(states)
        # A kill may leave receipts of two decisions on the same inputs, and those must not pass for one.
        marks = {SEEN: seen, DECISION: fingerprint(seen, verdict.digest)}

        def written(shard: str) -> Receipt:
            fresh = states[shard].fresh
            with storage.lock(lock_name(stage.name, shard)), shard_run(call, freshness, shard, fresh, False) as run:
                inputs, began = freshness.expected(stage.name, shard, fresh), time.perf_counter() - share
                receipt = receipt_of(run, stage, verdict.outcome(run), inputs, began)
                receipt.facts.update(marks)
                write_receipt(storage, receipt)
            return receipt

        return across(storage, written, states)
