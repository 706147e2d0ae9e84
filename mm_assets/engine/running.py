"""Running one stage on one shard: lock, skip if fresh, work, write the receipt."""

from __future__ import annotations

import os
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mm_assets.encoders.models import Model
from mm_assets.engine.cleaning import discarding_damage
from mm_assets.engine.freshness import Freshness
from mm_assets.engine.lookup import part_path
from mm_assets.engine.pipeline import Pipeline
from mm_assets.engine.plan import Plan
from mm_assets.engine.progress import SILENT, Listener
from mm_assets.engine.receipts import (
    Receipt,
    folder_of,
    lock_name,
    read_receipt,
    read_rejects,
    write_receipt,
    write_rejects,
)
from mm_assets.engine.rows import is_doubtful, load_rows
from mm_assets.engine.shard import Outcome, ShardRun
from mm_assets.engine.stage import Stage
from mm_assets.errors import BuildError
from mm_assets.fingerprints import fingerprint
from mm_assets.recipe import Recipe
from mm_assets.storage import LockHeld, Storage, confirmed, open_storage

BUILD_LOCK = "build"
"""Held by a whole build from start to end, so that a second waits instead of planning under the first."""

_EXAMPLES = 20
_PLAN_AGAIN = "Materialize `plan` again, or run `mm-assets build`."


@dataclass(frozen=True)
class StageCall:
    """All that a process, on any machine, needs to run a stage. Picklable."""

    pipeline: Pipeline
    plan: Plan
    stage: str
    model: Model[Any] | None = None
    force: bool = False
    listener: Listener = SILENT
    decoders: int | None = None
    """Decoder processes. By default one for each core."""

    @property
    def recipe(self) -> Recipe:
        return self.pipeline.recipe

    @property
    def definition(self) -> Stage:
        return self.pipeline.stages[self.stage]


def output_of(recipe: Recipe) -> Storage:
    return open_storage(recipe.resolve(recipe.output))


def is_building(storage: Storage) -> bool:
    try:
        with storage.lock(BUILD_LOCK, wait=False):
            return False
    except LockHeld:
        return True


def planned_alike(pipeline: Pipeline, plan: Plan, stage: str) -> bool:
    """Whether the recipe still asks of the stage, and of those before it, what it did when the plan was made."""
    return (plan.task, list(plan.settings)) == (pipeline.recipe.task, list(pipeline.stages)) and all(
        plan.settings[name] == fingerprint(pipeline.stages[name].settings(plan))
        for name in (*pipeline.inputs[stage], stage)
    )


def require_planned(call: StageCall) -> None:
    """Refuse a call whose recipe or model is no longer the one that was planned with."""
    if call.plan.withdrawn:
        raise BuildError(f"Rows have been forgotten since the plan was made. {_PLAN_AGAIN}")
    if not planned_alike(call.pipeline, call.plan, call.stage):
        raise BuildError(f"The recipe's settings for {call.stage} have changed since the plan was made. {_PLAN_AGAIN}")
    if call.model:
        planned = call.plan.identity(call.definition.role)
        if call.model.identify(planned).fingerprint != planned.fingerprint:
            raise BuildError(f"The model, precision or code of {call.stage} is not the plan's. {_PLAN_AGAIN}")


def run_shard(call: StageCall, shard: str) -> Receipt:
    """Bring one stage of one shard up to date."""
    if shard not in call.plan.by_name:
        raise BuildError(f"The plan has no shard {shard}. {_PLAN_AGAIN}")
    storage, stage = output_of(call.recipe), call.definition
    with storage.lock(lock_name(stage.name, shard)):
        receipt = _up_to_date(call, storage, shard)
        if stage.uses_up:
            storage.remove(folder_of(stage.uses_up, shard))
        return receipt


def _up_to_date(call: StageCall, storage: Storage, shard: str) -> Receipt:
    start, plan, stage = time.perf_counter(), call.plan, call.definition
    freshness = Freshness(storage, call.pipeline, plan)
    state = freshness.state(shard, until=stage.name, retries=False)
    if (fresh := state.fresh.get(stage.name)) and not call.force:
        return replace(fresh, skipped=True, reused=fresh.reused + fresh.encoded, encoded=0, seconds=0.0, timings={})
    needs, planned = call.pipeline.inputs[stage.name], plan.by_name[shard]
    if behind := [name for name in needs if name in state.stale]:
        raise BuildError(
            f"{stage.name} of {shard} needs {behind[0]}, which is out of date ({state.stale[behind[0]]}). "
            f"Materialize {behind[0]} for this shard first, or run `mm-assets build`."
        )
    if not needs and not all(confirmed(storage, file) for file in planned.files.values()):
        raise BuildError(f"The plan's rows for {shard} are lost or have been replaced. {_PLAN_AGAIN}")
    with discarding_damage(storage), shard_run(call, freshness, shard, state.fresh) as run:
        receipt = receipt_of(run, stage, stage.run(run), freshness.expected(stage.name, shard, state.fresh), start)
    # A part that stays in the catalog still needs its tar.
    if (before := run.previous) and before.catalogued and before.files["part"].path == part_path(receipt):
        borrowed = {role: file for role, file in before.files.items() if role == "tar"}
        receipt = replace(receipt, files=receipt.files | borrowed, published_bytes=before.published_bytes)
        receipt = replace(receipt, catalogued=before.catalogued)
    write_receipt(storage, receipt)
    return receipt


@contextmanager
def shard_run(
    call: StageCall, freshness: Freshness, shard: str, fresh: Mapping[str, Receipt], with_rows: bool = True
) -> Iterator[ShardRun]:
    """The shard as the stage sees it. `fresh` has the receipts of the stages before."""
    storage, stage = freshness.storage, call.definition
    previous = read_receipt(storage, stage.name, shard)
    tar = previous.files.get("tar") if previous else None
    with ExitStack() as resources:
        run = ShardRun(
            recipe=call.recipe,
            storage=storage,
            plan=call.plan,
            stage=stage.name,
            shard=call.plan.by_name[shard],
            inputs={name: fresh[name] for name in call.pipeline.inputs[stage.name]},
            previous=previous,
            has_its_tar=lambda: tar is None or freshness.tar(tar) is not None,
            force=call.force,
            load=partial(call.model.load, call.plan.identity(stage.role)) if call.model else None,
            decoders=call.decoders,
            advance=partial(call.listener.advanced, stage.name, shard),
            resources=resources,
        )
        if with_rows:
            _load_rows(call.pipeline, run)
        yield run


def _load_rows(pipeline: Pipeline, run: ShardRun) -> None:
    """The first stage gets the plan's rows. Any other gets them as each stage before it hands them on."""
    rows = [] if run.inputs else load_rows(run.storage, run.shard.files["rows"])
    # A stage that cuts hands on only good clips, and a clip's key must not be taken for a row's.
    judges = pipeline.after(pipeline.cutter) if pipeline.cutter in run.inputs else run.inputs
    receipts = (receipt for name, receipt in run.inputs.items() if name in judges)
    run.rejected = {reject["key"] for receipt in receipts for reject in read_rejects(run.storage, receipt)}
    for name in run.inputs:
        rows = pipeline.stages[name].hand_on(run, rows)
    for row in rows:
        (run.set_aside if row.key in run.rejected else run.rows).append(row)


def receipt_of(run: ShardRun, stage: Stage, outcome: Outcome, inputs: str, start: float) -> Receipt:
    files, rejects = dict(outcome.files), outcome.rejects
    if rejects:
        files["rejects"] = write_rejects(run.storage, f"{run.new_stem()}.rejects.parquet", rejects)
    counts: Counter[str] = Counter()
    examples = []
    for key, fault in rejects.items():
        counts[fault.reason] += 1
        if counts[fault.reason] <= _EXAMPLES:
            examples.append((key, str(fault.reason), fault.detail))
    passing = sum(not fault.lasting for fault in rejects.values())
    return Receipt(
        stage=stage.name,
        shard=run.shard.name,
        fingerprint=inputs,
        digest=outcome.digest,
        follows={name: run.inputs[name].digest for name in stage.follows},
        files=files,
        rows=outcome.rows,
        reused=outcome.reused,
        encoded=outcome.encoded,
        rejected=dict(counts),
        examples=examples,
        retry_after=run.plan.token if passing or outcome.provisional else None,
        seconds=time.perf_counter() - start,
        timings=dict(run.timings),
        worker=f"{socket.gethostname()}:{os.getpid()}",
        facts=outcome.facts,
        plan=run.plan.token,
        passing=passing,
        doubts_downloads=any(
            is_doubtful(run.recipe, row, rejects[row.key].reason)
            for row in run.rows
            if row.key in rejects and row.clip is None
        ),
    )
