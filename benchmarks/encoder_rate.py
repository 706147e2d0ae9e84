"""A build through the real Cosmos and Wan architectures, beside the bare model on tensors that are ready.

The weights are random, which does not change the time. Our side is all of a build from files to a published version,
T5 included, in a process that has loaded its models; the bare side is the stock module at its best batch size.

A build also decodes four latents again for its report, and from 2,000 rows on one in 500. On the few rows that a CPU
allows, that would be most of the time, so the rate once started counts the round trips at their share of a large build.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
import time
from pathlib import Path

import diffusers
import numpy as np
import torch

from benchmarks.inputs import caption, clips, photographs, write_project
from benchmarks.timing import WORK, alternate, print_ratio
from mm_assets.encoders import devices
from mm_assets.grid import Grid
from mm_assets.media.decode import decode
from mm_assets.recipe import load_recipe
from mm_assets.training import open_dataset
from tests.driving import drive

_ARCHITECTURES = {"Cosmos": diffusers.AutoencoderKLCosmos, "Wan": diffusers.AutoencoderKLWan}
_TOLERANCE = {"fp32": 0.004, "bf16": 0.05}
_ON_A_GPU = {"pictures": 2000, "clips": 100, "side": 256, "frames": 33}
_ON_A_CPU = {
    "Cosmos": {"pictures": 32, "clips": 16, "side": 256, "frames": 9},
    "Wan": {"pictures": 16, "clips": 6, "side": 128, "frames": 5},
}
_ROUND_TRIPS, _ROWS_PER_ROUND_TRIP = 4, 500


def compare(
    name: str, kind: str, media: list[Path], side: int, frames: int, device: torch.device, repeats: int
) -> None:
    folder, model = WORK / "encoder-rate", WORK / "models" / name
    if not (model / "config.json").exists():
        torch.manual_seed(0)
        _ARCHITECTURES[name]().save_pretrained(model)
    shutil.rmtree(folder, ignore_errors=True)
    precision = "bf16" if device.type == "cuda" else "fp32"
    path = write_project(
        folder,
        [(file, caption(number, (5, 30))) for number, file in enumerate(media)],
        media={"size": [side, side], "frames": frames},
        video_encoder={"model": str(model), "precision": precision, "normalize": False},
        # With several GPUs, each build would start a worker for each and load the models anew.
        compute={"devices": [str(device)]},
    )
    recipe, dtype = load_recipe(path), devices.DTYPES[precision]
    stock = torch.nn.Module.to(_ARCHITECTURES[name].from_pretrained(model), device, dtype)
    decoded = np.stack([next(decode(file, recipe.media, Grid(), recipe.limits))[1].frames for file in media])
    ready = (torch.from_numpy(decoded).permute(0, 4, 1, 2, 3).contiguous() / 127.5 - 1).to(device, dtype)
    latents: list[torch.Tensor] = []
    started: list[float] = []
    shares: list[float] = []

    @torch.inference_mode()
    def bare(batch_size: int, count: int) -> float:
        start = time.perf_counter()
        latents[:] = [stock.encode(batch).latent_dist.mode() for batch in ready[:count].split(batch_size)]
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def ours() -> float:
        shutil.rmtree(folder / "out", ignore_errors=True)
        result = drive(recipe)
        # On a GPU the time of a round trip includes that of the batch queued before it, so none is taken off.
        owed = 1 if device.type == "cuda" else min(1, max(len(media) / _ROUND_TRIPS, 1) / _ROWS_PER_ROUND_TRIP)
        started.append(result.seconds - (1 - owed) * result.time["preview"])
        shares.append(result.time["encode"] / started[-1])
        return result.seconds

    largest = 64 if device.type == "cuda" else 8 if kind == "pictures" else 2
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 64) if size <= min(largest, len(media))]
    bare(1, 1)
    tried = {size: devices.attempt(lambda size=size: bare(size, sizes[-1])) for size in sizes}
    trials = {size: None if isinstance(result, devices.Shortage) else result for size, result in tried.items()}
    best = min((size for size in sizes if trials[size]), key=trials.get)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    drive(recipe.trial(1))
    seconds = alternate({"ours": ours, "bare": lambda: bare(best, len(media))}, repeats)

    samples, expected = open_dataset(folder / "out"), torch.cat(latents).float().cpu()
    found = torch.stack([samples[str(file)]["latent"].float() for file in media])
    if not (error := (found - expected).norm() / expected.norm()) <= _TOLERANCE[precision]:
        raise SystemExit(f"The latents differ by {error:.2g}.")
    label = f"{name}, {len(media)} {kind} of {decoded.shape[1]}×{side}², {precision} on {device}, bare batch {best}"
    print_ratio(f"{label}, once started", seconds | {"ours": started}, peer="bare")
    print_ratio("  with all of its round trips", seconds, peer="bare")
    print(f"  the encoders were at work for {statistics.median(shares):.0%} of the time once started", flush=True)


def main() -> None:
    device = devices.choose_device("auto")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(_ARCHITECTURES), choices=list(_ARCHITECTURES))
    for setting in _ON_A_GPU:
        parser.add_argument(f"--{setting}", type=int, help="by default, what suits the device and the model")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    given = {name: value for name, value in vars(options).items() if value is not None}
    for name in options.models:
        work = (_ON_A_GPU if device.type == "cuda" else _ON_A_CPU[name]) | given
        for kind, media in (("pictures", photographs(work["pictures"], (1024, 768))), ("clips", clips(work["clips"]))):
            if media:
                compare(name, kind, media, work["side"], work["frames"], device, options.repeats)


if __name__ == "__main__":
    main()
