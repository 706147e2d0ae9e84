"""Fine-tune the transformer of a recipe's `model`, Wan or FLUX, by flow matching. Needs the `diffusers` extra.

python examples/finetune.py recipe.yaml --save tuned

To try it with no download, first write a tiny random pipeline, `wan_i2v` or `flux`, with three rows and a recipe:

python -m tests.families.builds wan_i2v trial
python examples/finetune.py trial/recipe.yaml --learning-rate 0.003
"""

from __future__ import annotations

import argparse
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from diffusers import AutoModel, FluxTransformer2DModel, WanTransformer3DModel
from torch.nn.functional import mse_loss, pixel_shuffle, pixel_unshuffle

import mm_assets
from mm_assets.training import diffusion_loader

Tensors = dict[str, torch.Tensor]


def wan(transformer: WanTransformer3DModel, noisy: torch.Tensor, time: torch.Tensor, batch: Tensors) -> torch.Tensor:
    """The velocity at `noisy`, `[B, C, T, H, W]`. Image-to-video has a `condition`, and in Wan 2.1 `image_embeds`."""
    inputs = torch.cat([noisy, batch["condition"]], dim=1) if "condition" in batch else noisy
    return transformer(inputs, 1000 * time, batch["prompt_embeds"], batch.get("image_embeds")).sample


def flux(transformer: FluxTransformer2DModel, noisy: torch.Tensor, time: torch.Tensor, batch: Tensors) -> torch.Tensor:
    """The velocity at `noisy`, `[B, C, 1, H, W]`. FLUX takes a sequence of 2×2 patches, and the position of each."""
    patches = pixel_unshuffle(noisy[:, :, 0], 2)  # [B, 4C, H/2, W/2]
    positions = torch.cartesian_prod(*map(torch.arange, (1, *patches.shape[2:]))).to(noisy)
    tokens = transformer(
        patches.flatten(2).mT,
        encoder_hidden_states=batch["prompt_embeds"],
        pooled_projections=batch["pooled_prompt_embeds"],
        timestep=time,
        img_ids=positions,
        txt_ids=positions.new_zeros(batch["prompt_embeds"].shape[1], 3),
        guidance=torch.ones_like(time) if transformer.config.guidance_embeds else None,
    ).sample
    return pixel_shuffle(tokens.mT.reshape(patches.shape), 2)[:, :, None]


VELOCITY = {WanTransformer3DModel: wan, FluxTransformer2DModel: flux}


def finetune(path: str | Path, steps: int, learning_rate: float, save: str | Path | None = None) -> list[float]:
    recipe = mm_assets.load_recipe(path)
    if not recipe.model:
        raise SystemExit(f"{path} has no `model`. Name the pipeline to fine-tune.")
    # Only the first run encodes. Training loads no text encoder and no VAE.
    loader = diffusion_loader(mm_assets.build(recipe).path, batch_size=2, caption_dropout=0.1)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = str(folder) if (folder := recipe.folder / recipe.model).is_dir() else recipe.model
    transformer = AutoModel.from_pretrained(model, subfolder="transformer", revision=recipe.revision).to(device).train()
    if not (velocity := VELOCITY.get(type(transformer))):
        raise SystemExit(f"Add a function for {type(transformer).__name__} to VELOCITY.")
    optimizer = torch.optim.AdamW(transformer.parameters(), lr=learning_rate)

    torch.manual_seed(0)
    losses = []
    # Each pass over the loader is the next epoch.
    for loaded in islice(chain.from_iterable(repeat(loader)), steps):
        batch = {name: value.to(device, torch.float32) for name, value in loaded.items() if torch.is_tensor(value)}
        clean = batch["latents"]  # [B, C, T, H, W], already scaled
        noise, time = torch.randn_like(clean), torch.rand(len(clean), device=device)
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1, 1, 1))
        loss = mse_loss(velocity(transformer, noisy, time, batch), noise - clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {len(losses)}  latents {list(clean.shape)}  loss {losses[-1]:.4f}")
    if save:
        transformer.save_pretrained(save)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", metavar="RECIPE", help="a recipe with `model`")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--save", metavar="FOLDER", help="where to save the transformer")
    finetune(**vars(parser.parse_args()))
