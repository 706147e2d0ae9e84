"""A build of clips through the real Cosmos and Wan architectures, beside the bare model on tensors that are ready.

The weights are random, which does not change the time. Our side is all of a build from 720p files to a published
version, with T5, the round trips and the report, in a process that has loaded its models. The bare side is the stock
module at its best batch size.
"""

from __future__ import annotations

import argparse
import shutil
import statistics
from pathlib import Path

import torch

from benchmarks import models
from benchmarks.bare import Bare
from benchmarks.inputs import caption, clips, write_project
from benchmarks.timing import WORK, alternate, print_ratio
from mm_assets.encoders import devices
from mm_assets.recipe import load_recipe
from mm_assets.training import open_dataset
from tests.driving import drive

_TOLERANCE = {"fp32": 0.004, "bf16": 0.05}
_ON_A_GPU = {"clips": 200, "side": 256, "frames": 33}
_ON_A_CPU = {"Cosmos": {"clips": 160, "side": 256, "frames": 9}, "Wan": {"clips": 160, "side": 64, "frames": 5}}


def compare(name: str, media: list[Path], side: int, frames: int, device: torch.device, repeats: int) -> None:
    folder, precision = WORK / "encoder-rate", "bf16" if device.type == "cuda" else "fp32"
    shutil.rmtree(folder, ignore_errors=True)
    path = write_project(
        folder,
        [(file, caption(number, (5, 30))) for number, file in enumerate(media)],
        media={"size": [side, side], "frames": frames},
        text_encoder={"model": str(models.t5_small())},
        video_encoder={"model": str(models.vae(name)), "precision": precision, "normalize": False},
        # With several GPUs, each build would start a worker for each and load the models anew.
        compute={"devices": [str(device)]},
    )
    recipe = load_recipe(path)
    bare, times = Bare(recipe, media, device), list[dict[str, float]]()

    def ours() -> float:
        shutil.rmtree(folder / "out", ignore_errors=True)
        times.append((result := drive(recipe)).time)
        return result.seconds

    best = bare.best_batch_size(64 if device.type == "cuda" else 4)
    torch.cuda.empty_cache()
    drive(recipe.trial(1))
    seconds = alternate({"ours": ours, "bare": lambda: bare.seconds(best)}, repeats)

    samples, expected = open_dataset(folder / "out"), torch.cat(bare.latents).float().cpu()
    found = torch.stack([samples[str(file)]["latent"].float() for file in media])
    if not (error := (found - expected).norm() / expected.norm()) <= _TOLERANCE[precision]:
        raise SystemExit(f"The latents differ by {error:.2g}.")
    label = f"{name}, {len(media)} clips of {frames}×{side}², {precision} on {device}, bare batch {best}"
    print_ratio(f"{label} (error {error:.1g})", seconds, peer="bare")
    print("  " + ", ".join(f"{key} {statistics.median(each[key] for each in times):.1f} s" for key in times[0]))


def main() -> None:
    device = devices.choose_device("auto")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(models.VAES), choices=list(models.VAES))
    for setting in _ON_A_GPU:
        parser.add_argument(f"--{setting}", type=int, help="by default, what suits the device and the model")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    given = {name: value for name, value in vars(options).items() if value is not None}
    for name in options.models:
        work = (_ON_A_GPU if device.type == "cuda" else _ON_A_CPU[name]) | given
        compare(name, clips(work["clips"]), work["side"], work["frames"], device, options.repeats)


if __name__ == "__main__":
    main()
