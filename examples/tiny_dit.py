"""Train a tiny DiT by flow matching on a diffusion dataset, padded or packed.

    python examples/tiny_dit.py demo/out/current
    python examples/tiny_dit.py demo/out/current --packed --checkpoint dit.pt

With --checkpoint, a second run with more --steps goes on where the first stopped, as if it had never stopped.
"""

from __future__ import annotations

import argparse
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mm_assets.training import diffusion_loader, open_dataset

WIDTH, HEADS = 96, 3


def waves(values: Tensor, count: int) -> Tensor:
    """`[..., k]` numbers as `[..., k * count]` sines and cosines."""
    angles = values[..., None] * torch.logspace(0, -2, count // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.query, self.key_value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, tokens: Tensor, allowed: Tensor, context: Tensor | None = None) -> Tensor:
        tokens = self.norm(tokens)
        parts = self.query(tokens), *self.key_value(tokens if context is None else context).chunk(2, dim=-1)
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, allowed[:, None])
        return self.out(mixed.transpose(1, 2).flatten(2))


class TinyDiT(nn.Module):
    """One block. A token attends to the tokens and the words of its own sample, so packing changes no result."""

    def __init__(self, patch_width: int, text_width: int) -> None:
        super().__init__()
        self.patches, self.words = nn.Linear(patch_width, WIDTH), nn.Linear(text_width, WIDTH)
        self.time = nn.Linear(WIDTH, WIDTH)
        self.self_attention, self.cross_attention = Attention(), Attention()
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.head = nn.Linear(WIDTH, patch_width)

    def forward(self, noisy: Tensor, time: Tensor, batch: dict[str, Any]) -> Tensor:
        """`noisy` is `[B, S, P]` and `time` `[B, S, 1]`; the velocity is `[B, S, P]`."""
        own, own_words = segments(batch)
        tokens = self.patches(noisy) + 0.2 * waves(batch["pos_ids"], WIDTH // 3) + self.time(waves(10 * time, WIDTH))
        tokens = tokens + self.self_attention(tokens, own[:, :, None] == own[:, None])
        words = self.words(batch["t5_text_embeddings"].float())
        tokens = tokens + self.cross_attention(tokens, own[:, :, None] == own_words[:, None], words)
        return self.head(tokens + self.mlp(tokens))


def segments(batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """For each token and each word, its sample's number in the batch, from 1; 0 on padding."""
    if "segment_ids" in batch:
        return batch["segment_ids"].long(), batch["text_segment_ids"].long()
    numbers = torch.arange(1, len(batch["keys"]) + 1)[:, None]
    return batch["loss_mask"].long() * numbers, batch["t5_text_mask"].long() * numbers


def flow_loss(model: TinyDiT, batch: dict[str, Any], scale: Tensor) -> Tensor:
    # Seeded by the position in the data, so a resumed run draws the same noise.
    generator = torch.Generator().manual_seed(batch["consumed_samples"])
    clean = batch["video"].float() / scale
    noise = torch.randn(clean.shape, generator=generator)
    time = torch.rand(len(batch["keys"]) + 1, 1, generator=generator)[segments(batch)[0]]
    velocity = model(torch.lerp(clean, noise, time), time, batch)
    return (velocity - (noise - clean))[batch["loss_mask"].bool()].square().mean()


def train(path: str | Path, steps: int, packed: bool = False, checkpoint: Path | None = None) -> list[float]:
    """The loss of every step up to `steps`, those before a resume included."""
    saved = torch.load(checkpoint) if checkpoint and checkpoint.exists() else {}
    loader = diffusion_loader(
        path,
        **({"batch_size": 1, "max_seq_length": 768} if packed else {"batch_size": 3, "seq_length": 256}),
        max_frames=2,
        text_embedding_padding_size=32,
        caption_dropout=0.1,
        state=saved.get("loader"),
    )
    samples = list(islice(open_dataset(loader.sources[0].path), 16))
    channels = torch.cat([sample["latent"].flatten(1).float() for sample in samples], dim=1)
    scale = channels.square().mean(dim=1).sqrt().clamp(min=1e-2).repeat(4)  # a token is 2 × 2 places of C channels

    torch.manual_seed(0)
    model = TinyDiT(len(scale), samples[0]["text"].shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    losses = saved.get("losses", [])

    # Each pass over the loader is the next epoch.
    for batch in islice(chain.from_iterable(repeat(loader)), max(steps - len(losses), 0)):
        loss = flow_loss(model, batch, scale)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {len(losses)}  samples {batch['consumed_samples']}  loss {losses[-1]:.4f}")

    if checkpoint:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        torch.save({name: part.state_dict() for name, part in parts.items()} | {"losses": losses}, checkpoint)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="a diffusion dataset of small samples, such as the demo's")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--packed", action="store_true")
    parser.add_argument("--checkpoint", type=Path, help="resumed from if it is there, and written at the end")
    train(**vars(parser.parse_args()))
