"""Running one stage on one shard: lock, skip if fresh, work, write the receipt."""

from __future__ import annotations

import os
import socket
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from mm_assets.encoders.models import Model
from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.stages.ledger import Ledger
from mm_assets.stages.parts import DamagedPart
from mm_assets.stages.plans import Plan, require_plan
from mm_assets.stages.receipts import Receipt, lock_name, read_receipt, write_receipt, write_rejects
from mm_assets.stages.stage import RAW, Outcome, ShardRun, Stage
from mm_assets.stages.tasks import TASKS, inputs_of
from mm_assets.storage import LockHeld, Storage, confirmed, open_storage

BUILD_LOCK = "build"
"""Held by `mm-assets build` from start to end, so that a second waits instead of planning under the first."""

_EXAMPLES = 20
_PLAN_AGAIN = "Materialize `plan` again, or run `mm-assets build`."


@dataclass(frozen=True)
class StageCall:
    """All that a process, on any machine, needs to run a stage. Picklable."""

    recipe: Recipe
    plan: Plan
    stage: str
    model: Model[Any] | None = None
    force: bool = False

    @property
    def definition(self) -> Stage:
        return TASKS[self.plan.task][self.stage]


def output_of(recipe: Recipe) -> Storage:
    return open_storage(recipe.resolve(recipe.output))


def is_building(storage: Storage) -> bool:
    try:
        with storage.lock(BUILD_LOCK, wait=False):
            return False
    except LockHeld:
        return True


def planned_alike(recipe: Recipe, plan: Plan, stage: Stage) -> bool:
    """Whether the recipe still asks of the stage what it did when the plan was made."""
    return plan.task == recipe.task and plan.settings[stage.name] == fingerprint(stage.settings(recipe, plan))


def stage_call(recipe: Recipe, stage: Stage, model: Model[Any] | None = None, force: bool = False) -> StageCall:
    """A call under the stored plan. Refused if the recipe or the model is no longer the one that was planned with."""
    plan = require_plan(output_of(recipe))
    if not planned_alike(recipe, plan, stage):
        raise BuildError(f"The recipe's settings for {stage.name} have changed since the plan was made. {_PLAN_AGAIN}")
    if model and stage.encoder:
        planned = plan.identity(stage.encoder)
        if model.identify(planned).fingerprint != planned.fingerprint:
            raise BuildError(f"The {stage.encoder} encoder or its precision is not the plan's. {_PLAN_AGAIN}")
    return StageCall(recipe, plan, stage.name, model, force)


def run_shard(call: StageCall, shard: str) -> Receipt:
    """Bring one stage of one shard up to date."""
    storage, plan, stage = output_of(call.recipe), call.plan, call.definition
    if shard not in plan.by_name:
        raise BuildError(f"The plan has no shard {shard}. {_PLAN_AGAIN}")
    ledger = Ledger(storage, plan)
    with storage.lock(lock_name(stage.name, shard)), ExitStack() as resources:
        start = time.perf_counter()
        state = ledger.state(shard, until=stage.name, retries=False)
        if (fresh := state.fresh.get(stage.name)) and not call.force:
            return replace(fresh, skipped=True, reused=fresh.reused + fresh.encoded, encoded=0, seconds=0.0, timings={})
        needs = inputs_of(plan.task, stage.name)
        if behind := [name for name in needs if name in state.stale]:
            raise BuildError(
                f"{stage.name} of {shard} needs {behind[0]}, which is out of date ({state.stale[behind[0]]}). "
                f"Materialize {behind[0]} for this shard first, or run `mm-assets build`."
            )
        planned = plan.by_name[shard]
        if stage.name == RAW and not all(confirmed(storage, file) for file in planned.files.values()):
            raise BuildError(f"The plan's rows for {shard} are lost or have been replaced. {_PLAN_AGAIN}")
        inputs = {name: state.fresh[name] for name in needs}
        previous = read_receipt(storage, stage.name, shard)
        run = ShardRun(call.recipe, storage, plan, stage, planned, inputs, previous, call.model, call.force, resources)
        try:
            outcome = stage.run(run)
        except DamagedPart as damage:
            # Its size and stamp may look right, so only its absence makes the next build replace it.
            storage.remove(damage.path)
            raise
        receipt = _receipt(run, outcome, ledger.expected(stage, shard, state.fresh), start)
        write_receipt(storage, receipt)
        return receipt


def _receipt(run: ShardRun, outcome: Outcome, inputs: str, start: float) -> Receipt:
    files, rejects = dict(outcome.files), outcome.rejects
    if rejects:
        files["rejects"] = write_rejects(run.storage, f"{run.new_stem()}.rejects.parquet", rejects)
    counts: Counter[str] = Counter()
    examples = []
    for key, fault in rejects.items():
        counts[fault.reason] += 1
        if counts[fault.reason] <= _EXAMPLES:
            examples.append((key, str(fault.reason), fault.detail))
    return Receipt(
        stage=run.stage.name,
        shard=run.shard.name,
        fingerprint=inputs,
        digest=outcome.digest,
        follows={name: run.inputs[name].digest for name in run.stage.follows},
        files=files,
        rows=outcome.rows,
        reused=outcome.reused,
        encoded=outcome.encoded,
        rejected=dict(counts),
        examples=examples,
        retry_after=None if all(fault.lasting for fault in rejects.values()) else run.plan.token,
        seconds=time.perf_counter() - start,
        timings=dict(run.timings),
        worker=f"{socket.gethostname()}:{os.getpid()}",
        facts=outcome.facts,
    )
