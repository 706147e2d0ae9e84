"""Which GPUs this process may use, found without importing torch or starting CUDA."""

from __future__ import annotations

import itertools
import os
import re
import subprocess

from mm_assets.errors import RecipeError
from mm_assets.recipe.model import Compute

_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")


def visible_gpus() -> list[str]:
    """What `CUDA_VISIBLE_DEVICES` must say to show `cuda:0` alone, `cuda:1` alone, and so on."""
    count, listed = _installed(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(number) for number in range(count or 0)]

    def exists(name: str) -> bool:
        return (count is None or int(name) < count) if name.isdecimal() else name.startswith(("GPU-", "MIG-"))

    # CUDA ignores all from the first entry that names no device.
    return list(itertools.takewhile(exists, map(str.strip, listed.split(","))))


def _installed() -> int | None:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return len(re.findall(r"^GPU \d+:", listing, re.MULTILINE))


def local_devices(settings: Compute) -> list[str]:
    """One for each worker: those named, or else each visible GPU."""
    for device in settings.devices:
        if not _DEVICE.fullmatch(device):
            raise RecipeError(f"compute.devices has {device!r}. Name devices as cpu, cuda:0, cuda:1 or mps.")
    return list(settings.devices) or [f"cuda:{number}" for number in range(len(visible_gpus()))]


def gpu_for(device: str) -> str:
    """`CUDA_VISIBLE_DEVICES` for a worker that is to use `device` and see no other."""
    if not device.startswith("cuda"):
        return ""
    visible, number = visible_gpus(), int(device.partition(":")[2] or 0)
    if number >= len(visible):
        raise RecipeError(
            f"compute.devices has {device}, and the visible GPUs number {len(visible)}. "
            "Remove it, or check CUDA_VISIBLE_DEVICES and that nvidia-smi runs."
        )
    return visible[number]
