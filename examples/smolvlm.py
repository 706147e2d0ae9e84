"""Fine-tune the last layers of SmolVLM for a few steps on conversations.

python examples/smolvlm.py demo/out/current
python examples/smolvlm.py llava.json --steps 100 --layers 30 --device cuda
"""

from __future__ import annotations

import argparse
from itertools import chain, islice, repeat

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets.training import conversation_loader

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def train(path: str, steps: int = 10, batch_size: int = 2, layers: int = 2, device: str = "cpu") -> list[float]:
    # Without splitting, a picture is 64 tokens and not about a thousand.
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    loader = conversation_loader(path, batch_size, processor=processor, frames=2, seq_length=1024)

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).to(device)
    model.requires_grad_(False).train()
    trained = model.get_decoder().layers[-layers:].requires_grad_(True)
    optimizer = torch.optim.AdamW(trained.parameters(), lr=1e-4)

    losses = []
    # Each pass over the loader is the next epoch.
    for batch in islice(chain.from_iterable(repeat(loader)), steps):
        inputs = {name: tensor.to(device) for name, tensor in batch["inputs"].items()}
        loss = model(**inputs, labels=batch["labels"].to(device)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {len(losses)}  samples {batch['consumed_samples']}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="a `conversation` dataset, or its .json, .jsonl or .parquet")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--layers", type=int, default=2, help="how many of the language model's last layers to train")
    parser.add_argument("--device", default="cpu")
    train(**vars(parser.parse_args()))
