"""Step a tiny, randomly initialised WanTransformer3DModel on buckets of equal shape. Needs the `diffusers` extra.

python examples/tiny_wan.py demo/out/current
"""

from __future__ import annotations

import argparse
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel

from mm_assets.training import diffusion_loader, open_dataset


def train(path: str | Path, steps: int) -> list[float]:
    # With neither seq_length nor max_seq_length, a batch is unpatched latents of one shape.
    loader = diffusion_loader(path, batch_size=2, max_frames=3, text_embedding_padding_size=32, caption_dropout=0.1)
    first = open_dataset(loader.sources[0].path)[0]

    torch.manual_seed(0)
    model = WanTransformer3DModel(
        in_channels=len(first["latent"]),
        out_channels=len(first["latent"]),
        text_dim=first["text"].shape[1],
        num_attention_heads=2,
        attention_head_dim=48,
        freq_dim=32,
        ffn_dim=128,
        num_layers=1,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    losses = []
    for batch in islice(chain.from_iterable(repeat(loader)), steps):
        clean = batch["latents"].float()  # [B, C, T, H, W]
        noise, time = torch.randn_like(clean), torch.rand(len(clean))
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1, 1, 1))
        # Wan takes no text mask: it expects zeros after the caption, as the loader gives.
        velocity = model(noisy, 1000 * time, batch["t5_text_embeddings"].float()).sample
        loss = (velocity - (noise - clean)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {len(losses)}  latents {list(clean.shape)}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="a diffusion dataset of small samples, such as the demo's")
    parser.add_argument("--steps", type=int, default=50)
    train(**vars(parser.parse_args()))
