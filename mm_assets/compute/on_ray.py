"""Running stages on a Ray cluster: encoders in actors that last for the step, the other stages as tasks."""

from __future__ import annotations

import math
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mm_assets.compute.allocation import UNUSED_GPU, Allocation
from mm_assets.compute.cluster import connect
from mm_assets.compute.failures import Failure, lost_too_often
from mm_assets.compute.runner import ATTEMPTS, Runner
from mm_assets.engine.plan import PLAN_PATH
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall, output_of
from mm_assets.errors import BuildError
from mm_assets.recipe.model import Compute

_TASKS_IN_FLIGHT = 2048
_PATIENCE_SECONDS = 30
# The rest of a GPU node's cores are left for downloading and packing.
_ENCODERS_SHARE_OF_CORES = 0.75


@dataclass(frozen=True)
class _Order:
    """Ray leaves a reference inside an object alone, so a worker fetches the plan once and not with each shard."""

    name: str
    call: Any
    allocation: Allocation


_fetched: dict[str, StageCall] = {}


def run_order(order: _Order, shard: str) -> Receipt | Failure:
    """An error comes back as a value, which keeps its type and which Ray does not try again."""
    import ray

    try:
        if order.name not in _fetched:
            _fetched.clear()
            call = ray.get(order.call)
            if (storage := output_of(call.recipe)).stat(PLAN_PATH) is None:
                raise BuildError(
                    f"A node of the Ray cluster does not see {storage.url()}. "
                    "Put the output on object storage, or on a disk that every node has at that path."
                )
            _fetched[order.name] = order.allocation.place(call)
        return order.allocation.run(_fetched[order.name], shard)
    except Exception as error:
        return Failure.of(error)


class Encoder:
    """The actor. Its process holds the model from the first shard on."""

    def ready(self) -> None:
        """Answers once Ray has found it a place."""

    def run(self, order: _Order, shard: str) -> Receipt | Failure:
        return run_order(order, shard)


@dataclass(frozen=True)
class RayRunner(Runner):
    settings: Compute
    stop: threading.Event = field(default_factory=threading.Event)
    """Ends a run from another thread."""

    def run(self, call: StageCall, shards: Sequence[str]) -> Iterator[Receipt]:
        if not shards:
            return
        ray = connect(self.settings.address)
        try:
            yield from (self._in_actors if call.model else self._in_tasks)(ray, call, deque(shards))
        except ray.exceptions.RayError as error:
            raise BuildError(
                f"Ray could not run {call.stage}: {_last_line(error)} Check that the cluster is up, and that every "
                "node has the same versions of Python, Ray and mm-assets. Finished shards are kept."
            ) from error

    def in_background(self, call: StageCall, stop: threading.Event) -> Runner | None:
        """Only downloads are worth the cores that they take from the encoders."""
        hides_downloads = call.stage == call.pipeline.first and call.plan.fetches and call.plan.models
        return RayRunner(self.settings, stop) if hides_downloads else None

    def _in_tasks(self, ray: Any, call: StageCall, waiting: deque[str]) -> Iterator[Receipt]:
        order = _Order(secrets.token_hex(8), ray.put(call), Allocation(decoders=1))
        task = ray.remote(num_cpus=1, max_retries=ATTEMPTS - 1)(run_order)
        running: dict[Any, str] = {}
        error: BaseException | None = None
        try:
            while (running or waiting) and not self.stop.is_set():
                while waiting and len(running) < (self.settings.workers or _TASKS_IN_FLIGHT):
                    shard = waiting.popleft()
                    running[task.options(name=f"{call.stage} {shard}").remote(order, shard)] = shard
                for reference in _finished(ray, list(running)):
                    shard = running.pop(reference)
                    try:
                        answer = ray.get(reference)
                    except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError) as death:
                        raise lost_too_often(call, shard, _last_line(death)) from None
                    if isinstance(answer, Failure):
                        error = error or answer.error()
                    else:
                        yield answer
                if error:
                    raise error
        finally:
            for reference in running:
                ray.cancel(reference, force=True)

    def _in_actors(self, ray: Any, call: StageCall, waiting: deque[str]) -> Iterator[Receipt]:
        """Only an actor that has just answered gets a shard, so one that waits for a node holds none up.

        For the same reason Ray restarts a dead actor but does not repeat its call, which would wait for that actor.
        """
        cpus, gpus, fit = _shape(ray.nodes(), self.settings, call)
        order = _Order(secrets.token_hex(8), ray.put(call), Allocation(_device(self.settings, gpus), cpus, cpus))
        kind = ray.remote(num_cpus=cpus, num_gpus=gpus, max_restarts=-1)(Encoder)
        actors: list[Any] = []
        idle: list[Any] = []
        asked: dict[Any, tuple[Any, str | None]] = {}
        deaths, left, heard = Counter[str](), len(waiting), time.monotonic()

        def await_ready(actor: Any) -> None:
            asked[actor.ready.options(max_task_retries=-1).remote()] = actor, None

        try:
            while left and not self.stop.is_set():
                while waiting and idle:
                    actor, next_shard = idle.pop(), waiting.popleft()
                    asked[actor.run.remote(order, next_shard)] = actor, next_shard
                # Actors that do not fit yet are what Ray's autoscaler adds nodes for.
                if waiting and all(shard for _, shard in asked.values()):
                    wanted = self.settings.workers or max(fit, 2 * len(actors), 1)
                    for _ in range(min(wanted - len(actors), len(waiting))):
                        actors.append(kind.remote())
                        await_ready(actors[-1])
                for reference in _finished(ray, list(asked)):
                    (actor, shard), heard = asked.pop(reference), time.monotonic()
                    try:
                        answer = ray.get(reference)
                    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as death:
                        if shard is None:
                            raise
                        deaths[shard] += 1
                        if deaths[shard] >= ATTEMPTS:
                            raise lost_too_often(call, shard, _last_line(death)) from None
                        call.listener.note(f"A worker died in {call.stage} of {shard}.")
                        waiting.appendleft(shard)
                        # Idle actors may have died with the same node, and must not use up the shard's attempts.
                        for doubtful in (actor, *idle):
                            await_ready(doubtful)
                        idle.clear()
                        continue
                    if isinstance(answer, Failure):
                        raise answer.error()
                    idle.append(actor)
                    if shard:
                        left -= 1
                        # No one hears an actor's notes.
                        if gpus and answer.facts.get("device") == "cpu":
                            call.listener.note(UNUSED_GPU)
                        yield answer
                if time.monotonic() - heard > _PATIENCE_SECONDS and not idle and len(waiting) == left:
                    call.listener.note(f"Waiting for Ray to find room for a worker with {cpus} CPU and {gpus:g} GPU.")
                    heard = time.monotonic()
        finally:
            for actor in actors:
                ray.kill(actor)


def _shape(nodes: list[dict[str, Any]], settings: Compute, call: StageCall) -> tuple[int, float, int]:
    """An actor's CPUs and GPUs, and how many such actors the nodes have room for."""
    assert call.model and call.definition.role
    sizes = [(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"]]
    if call.model.settings.device == "cpu" or call.plan.identity(call.definition.role).kind == "dct":
        gpus = 0.0
    else:
        gpus = float(any(gpu for _, gpu in sizes)) if settings.gpus_per_worker is None else settings.gpus_per_worker
    shares = [cpu * gpus / gpu * _ENCODERS_SHARE_OF_CORES for cpu, gpu in sizes if gpu]
    cpus = settings.cpus_per_worker or max(math.floor(min(shares, default=1)), 1)
    return cpus, gpus, sum(math.floor(min(cpu / cpus, gpu / gpus if gpus else math.inf)) for cpu, gpu in sizes)


def _device(settings: Compute, gpus: float) -> str | None:
    """A GPU that was asked for is insisted on. One that was only found is left to `auto`."""
    if not gpus:
        return "cpu"
    return "cuda" if settings.gpus_per_worker else None


def _finished(ray: Any, references: list[Any]) -> list[Any]:
    """All that are done, as soon as one is; none after half a second, so that Ctrl-C is not kept waiting."""
    done: list[Any] = ray.wait(references, timeout=0.5)[0]
    return done and ray.wait(references, num_returns=len(references), timeout=0)[0]


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()
