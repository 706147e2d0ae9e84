"""One worker's part of a machine: its device, and its cores for torch's threads and for the decoders."""

from __future__ import annotations

import dataclasses
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from mm_assets.compute.gpus import visible_gpus
from mm_assets.encoders.column import unload_from_gpus
from mm_assets.encoders.identity import Identity
from mm_assets.encoders.models import Model
from mm_assets.encoders.results import placement
from mm_assets.engine.progress import Listener
from mm_assets.engine.receipts import Receipt
from mm_assets.engine.running import StageCall, run_shard
from mm_assets.media.pool import usable_cores
from mm_assets.recipe.model import Compute, EncoderSettings

UNUSED_GPU = (
    "Encoding on the CPU: there is a GPU, but torch cannot use it. "
    "Install a build of torch with CUDA, and check that the NVIDIA driver is new enough for it."
)


@dataclass(frozen=True)
class Allocation:
    """None leaves the choice to the encoder's settings, to torch, and to the decoding pool."""

    device: str | None = None
    threads: int | None = None
    decoders: int | None = None
    found: bool = False
    """The device was found and not asked for, so a worker whose torch cannot use it may take the CPU."""

    def place(self, call: StageCall) -> StageCall:
        """The call with its model on this allocation. An encoder that names its own device keeps it."""
        model: Any = call.model
        call = dataclasses.replace(call, decoders=self.decoders)
        if model is None:
            return call
        open_choice = model.settings.device == "auto" or (model.settings.device == "cuda" and self.device != "cpu")
        if self.device and open_choice and _has_settings_field(model):
            model = dataclasses.replace(model, settings=model.settings.model_copy(update={"device": self.device}))
        return dataclasses.replace(call, model=_Allocated(model, self.threads, call.listener))

    def run(self, placed: StageCall, shard: str) -> Receipt:
        if not self.threads or not isinstance(placed.model, _Allocated):
            return run_shard(placed, shard)
        try:
            with threadpool_limits(self.threads, "blas"):
                return run_shard(placed, shard)
        finally:
            # The process may be a trainer's, which gets its own number of threads back.
            placed.model.restore()


def share_of_machine(settings: Compute, device: str | None, sharers: int) -> Allocation:
    """The allocation of one of `sharers` workers of this machine."""
    found = not settings.devices
    if settings.cpus_per_worker or sharers == 1:
        return Allocation(device, settings.cpus_per_worker, settings.cpus_per_worker, found)
    cores, asked = max(usable_cores() // sharers, 1), os.environ.get("OMP_NUM_THREADS", "")
    return Allocation(device, min(int(asked), cores) if asked.isdecimal() and int(asked) else cores, cores, found)


def vacate_gpu() -> None:
    """Move this process's models to the host. They return when they are next used."""
    if devices := sys.modules.get("mm_assets.encoders.devices"):
        # After a CUDA error every call fails, and that first error is the one to show.
        with suppress(RuntimeError):
            unload_from_gpus()
            devices.vacate()


def _has_settings_field(model: Any) -> bool:
    return dataclasses.is_dataclass(model) and any(field.name == "settings" for field in dataclasses.fields(model))


def _set_threads(threads: int | None) -> int | None:
    """Gives the number that it replaces. Torch is left unimported, since `dct` does without it."""
    torch = sys.modules.get("torch")
    if torch is None or threads is None:
        return None
    before: int = torch.get_num_threads()
    torch.set_num_threads(threads)
    return before


@dataclass
class _Allocated:
    """A model that sets torch's threads as it loads, since only then is torch imported. Rounding depends on them."""

    model: Model[Any]
    threads: int | None
    listener: Listener
    replaced: int | None = None
    looked_for_gpus: bool = False

    @property
    def settings(self) -> EncoderSettings:
        return self.model.settings

    def identify(self, previous: Identity | None) -> Identity:
        return self.model.identify(previous)

    def load(self, identity: Identity) -> Any:
        self.replaced = self.replaced or _set_threads(self.threads)
        encoder = self.model.load(identity)
        self.replaced = self.replaced or _set_threads(self.threads)
        if self.settings.device == "auto" and placement(encoder).get("device") == "cpu" and not self.looked_for_gpus:
            self.looked_for_gpus = True
            if visible_gpus():
                self.listener.note(UNUSED_GPU)
        return encoder

    def restore(self) -> None:
        _set_threads(self.replaced)
        self.replaced = None
