"""Pictures through Wan's architecture: our encoder beside the stock diffusers module at the same precision.

The weights are random, which does not change the time. Both sides start from uint8 pictures in memory.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan

from benchmarks.timing import alternate, print_ratio
from mm_assets.encoders import devices
from mm_assets.encoders.models import VideoModel
from mm_assets.recipe.model import VideoEncoderSettings

# Relative error. Storing a latent in bf16 costs 0.002 by itself.
TOLERANCE = {"fp32": 0.004, "bf16": 0.05}


def compare(folder: Path, pictures: np.ndarray, precision: str, device: torch.device, repeats: int) -> None:
    settings = VideoEncoderSettings(model=str(folder), precision=precision, device=str(device), normalize=False)
    model = VideoModel(settings, folder)
    encoder = model.load(model.identify())
    dtype = devices.DTYPES[precision]
    stock = torch.nn.Module.to(AutoencoderKLWan.from_pretrained(folder), device, dtype)
    batch_size = encoder.batch_size(pictures.shape[1:4])

    def ours() -> np.ndarray:
        return np.stack([latent.floats() for latent in encoder.encode(list(pictures))])

    @torch.inference_mode()
    def peer() -> np.ndarray:
        latents = []
        for batch in torch.from_numpy(pictures).split(batch_size):
            pixels = (batch.to(device).permute(0, 4, 1, 2, 3).contiguous() / 127.5 - 1).to(dtype)
            latents.append(stock.encode(pixels).latent_dist.mode().float().cpu())
        return torch.cat(latents).numpy()

    found, expected = ours(), peer()
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not error <= TOLERANCE[precision]:
        raise SystemExit(f"The latents differ by {error:.2g}, above {TOLERANCE[precision]}.")
    label = f"Wan, {len(pictures)} pictures of {pictures.shape[2]}², {precision} on {device} (error {error:.1g})"
    print_ratio(label, alternate({"ours": ours, "peer": peer}, repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, help="2 on a CPU, 64 on a GPU")
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--base-dim", type=int, default=96, help="96 is Wan 2.1")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    device = devices.choose_device(options.device)
    count = options.pictures or (64 if device.type == "cuda" else 2)
    pictures = np.random.default_rng(0).integers(0, 256, (count, 1, options.side, options.side, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoencoderKLWan(base_dim=options.base_dim).save_pretrained(folder)
        for precision in ["fp32", "bf16"] if devices.has_native_bf16(device) else ["fp32"]:
            compare(Path(folder), pictures, precision, device, options.repeats)


if __name__ == "__main__":
    main()
