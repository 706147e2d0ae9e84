"""From a recipe's `compute` section to the runner that it asks for."""

from __future__ import annotations

from mm_assets.compute.allocation import share_of_machine
from mm_assets.compute.gpus import gpu_for, local_devices
from mm_assets.compute.local import LocalRunner
from mm_assets.compute.on_ray import RayRunner
from mm_assets.compute.runner import Runner
from mm_assets.compute.spreading import SpreadingRunner
from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Compute

_ASSUMED_RAY_WORKERS = 256


def runner_for(settings: Compute) -> Runner:
    """Starts nothing and connects to nothing until there is a shard to run."""
    if settings.kind == "ray":
        if settings.devices:
            raise RecipeError("compute.devices is for `kind: local`. On Ray, set gpus_per_worker and workers.")
        if (gpus := settings.gpus_per_worker or 0) > 1 and gpus % 1:
            raise RecipeError(f"compute.gpus_per_worker is {gpus:g}. Ray takes a share of one GPU, or whole GPUs.")
        return RayRunner(settings)
    devices = local_devices(settings)
    if len(devices) <= 1:
        return runner_here(settings, next(iter(settings.devices), None), 1)
    for device in set(settings.devices):
        gpu_for(device)
    return LocalRunner([share_of_machine(settings, device, len(devices)) for device in devices])


def runner_here(settings: Compute, device: str | None, sharers: int) -> Runner:
    """This process, as one of `sharers` on its machine."""
    return SpreadingRunner(share_of_machine(settings, device, sharers))


def width_of(settings: Compute) -> int:
    """How many shards may be at work at once. It does not ask a cluster, which may also grow."""
    if settings.kind == "ray":
        return settings.workers or _ASSUMED_RAY_WORKERS
    return max(len(local_devices(settings)), 1)
