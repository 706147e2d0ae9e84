"""One rank's part of a build, under torchrun or in a Slurm array. Ranks share only the output, and never publish."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from mm_assets.compute.choice import runner_for, runner_here, width_of
from mm_assets.compute.driver import Driver
from mm_assets.compute.gpus import local_devices
from mm_assets.engine.documents import across, read_document, write_document
from mm_assets.engine.freshness import Freshness, pending_in
from mm_assets.engine.pipeline import Models, Pipeline
from mm_assets.engine.plan import Plan, read_plan
from mm_assets.engine.progress import SILENT, Due, Listener
from mm_assets.engine.running import output_of
from mm_assets.engine.whole import NotReady, only, run_whole
from mm_assets.errors import UsageError
from mm_assets.fingerprints import fingerprint
from mm_assets.planning.plan import make_plan
from mm_assets.planning.refusals import check_recipe
from mm_assets.recipe import Recipe
from mm_assets.report.summary import Tally
from mm_assets.stages import graph
from mm_assets.storage import Storage

_LAUNCH = "work/ranks.json"
_LAUNCH_LOCK = "ranks"


@dataclass(frozen=True)
class Rank:
    number: int
    world_size: int
    local: int | None = None
    """Its number among the ranks of its machine, which picks its GPU. Without one it uses all that it sees."""
    sharers: int = 1
    launch: str = ""


@dataclass(frozen=True)
class RankResult:
    rank: int
    world_size: int
    shards_taken: int
    texts_encoded: int
    media_encoded: int
    shards_written: int
    seconds: float
    published: bool = False
    tiled: int = 0
    computed: dict[str, int] = field(default_factory=dict)
    waits: bool = False
    """It stopped before `duplicates`, since other ranks had not brought their shards so far."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class _Launch:
    identity: str
    plan: str
    joined: list[int]


def rank_in(environment: Mapping[str, str]) -> Rank | None:
    """None for a process that is on its own, as the only rank of a launch is."""

    def number(name: str, default: int | None = None) -> int:
        text = environment.get(name, "").strip()
        if text.isdecimal():
            return int(text)
        if text or default is None:
            raise UsageError(f"{name} must be a whole number for a rank, and is {text!r}. Set it, or pass --no-ranks.")
        return default

    launch = " ".join(environment.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "SLURM_ARRAY_JOB_ID"))
    if environment.get("RANK") and environment.get("WORLD_SIZE"):
        local = number("LOCAL_RANK") if environment.get("LOCAL_RANK") else None
        rank = Rank(number("RANK"), number("WORLD_SIZE"), local, max(number("LOCAL_WORLD_SIZE", 1), 1), launch)
    elif environment.get("SLURM_ARRAY_TASK_ID"):
        first, last, count = (number(f"SLURM_ARRAY_TASK_{name}") for name in ("MIN", "MAX", "COUNT"))
        step = max(number("SLURM_ARRAY_TASK_STEP", 1), 1)
        if last - first != (count - 1) * step:
            raise UsageError("The Slurm array has gaps. Use one such as --array=0-7, or set RANK and WORLD_SIZE.")
        rank = Rank((number("SLURM_ARRAY_TASK_ID") - first) // step, count, launch=launch)
    else:
        return None
    if not 0 <= rank.number < rank.world_size:
        raise UsageError(f"RANK is {rank.number} and WORLD_SIZE is {rank.world_size}. Ranks count from 0.")
    return rank if rank.world_size > 1 else None


def build_rank(recipe: Recipe, rank: Rank, listener: Listener = SILENT, retry: bool = False) -> RankResult:
    """Bring every `world_size`th shard of the plan up to date, with no Dagster instance."""
    start, pipeline = time.perf_counter(), graph.pipeline(recipe)
    storage, models, settings = output_of(recipe), pipeline.models(), recipe.compute
    if settings.kind == "ray":
        raise UsageError("Ranks and `compute.kind: ray` both share out the shards. Run one build, with --no-ranks.")
    if rank.local is None:
        runner, width = runner_for(settings), width_of(settings)
    else:
        devices = local_devices(settings)
        runner, width = runner_here(settings, devices[rank.local % len(devices)] if devices else None, rank.sharers), 1
    check_recipe(pipeline, models)
    with storage.lock(_LAUNCH_LOCK):
        plan = _plan_of_launch(pipeline, storage, models, rank, retry)

    # Split by place in the plan, not among the shards that are due: those are fewer for a rank that starts late.
    taken = list(plan.by_name)[rank.number :: rank.world_size]

    def pending() -> Due:
        states = across(storage, Freshness(storage, pipeline, plan).state, taken)
        return pending_in(dict(zip(taken, states, strict=True)))

    tally, due, waits = Tally(pipeline), pending(), False
    with Driver(pipeline, plan, due, Listener(tally, listener)) as driver:
        if pipeline.whole:
            with storage.lock(f"{_LAUNCH_LOCK}.{rank.number}"):
                driver.take(only(due, pipeline.inputs[pipeline.whole.name]))
                driver.run_phase(runner, models, width)
            waits = not _decided(pipeline, plan, rank)
        if not waits:
            driver.take(pending() if pipeline.whole else due)
            driver.run_phase(runner, models, width)
    seconds = round(time.perf_counter() - start, 3)
    return RankResult(rank.number, rank.world_size, len(taken), seconds=seconds, waits=waits, **tally.work())


def _decided(pipeline: Pipeline, plan: Plan, rank: Rank) -> bool:
    """Wait for the ranks that are at work before the whole stage, then run it. False if some rank has yet to come."""
    for number in range(rank.world_size):
        with output_of(pipeline.recipe).lock(f"{_LAUNCH_LOCK}.{number}"):
            pass
    with suppress(NotReady):
        # What a quick rank's later stages have found must not change the decision under the others.
        run_whole(pipeline, plan, hindsight=False)
        return True
    return False


def _plan_of_launch(pipeline: Pipeline, storage: Storage, models: Models, rank: Rank, retry: bool) -> Plan:
    """The first rank to arrive plans, and the others join it. A rank that comes a second time begins a new launch."""
    identity = fingerprint(rank.launch, rank.world_size, pipeline.recipe.public(), retry)
    launch, plan = read_document(storage, _LAUNCH, _Launch), read_plan(storage)
    if (
        launch
        and plan
        and (launch.identity, launch.plan) == (identity, plan.token)
        and rank.number not in launch.joined
    ):
        joined = launch.joined
    else:
        plan, joined = make_plan(pipeline, models, retry).plan, []
    write_document(storage, _LAUNCH, _Launch(identity, plan.token, [*joined, rank.number]))
    return plan
