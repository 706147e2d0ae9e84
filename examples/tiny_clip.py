"""Train transformers' CLIP architecture, tiny and from random weights, on a `clip` dataset.

python examples/tiny_clip.py demo/out/current
"""

from __future__ import annotations

import argparse
from itertools import chain, islice, repeat

import torch
from transformers import AutoTokenizer, CLIPConfig, CLIPModel

from mm_assets.training import clip_loader

IMAGE_SIZE, CONTEXT_LENGTH = 32, 24
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def train(path: str, steps: int = 100, tokenizer: str = "google-t5/t5-small") -> list[float]:
    words = AutoTokenizer.from_pretrained(tokenizer)
    loader = clip_loader(
        path, batch_size=16, tokenizer=words, image_size=IMAGE_SIZE, context_length=CONTEXT_LENGTH, seed=0
    )

    torch.manual_seed(0)
    # The text tower is causal and reads its result at the end token, so the padding after it needs no mask.
    special = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text = TOWER | special | {"vocab_size": len(words), "max_position_embeddings": CONTEXT_LENGTH}
    vision = TOWER | {"image_size": IMAGE_SIZE, "patch_size": 8}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    losses = []
    # Each pass over the loader is the next epoch.
    for batch in islice(chain.from_iterable(repeat(loader)), steps):
        loss = model(input_ids=batch["captions"], pixel_values=batch["images"], return_loss=True).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {len(losses)}  samples {batch['consumed_samples']}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="a `clip` dataset, or WebDataset tars of pictures and captions")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokenizer", default="google-t5/t5-small", help="hub name or folder")
    train(**vars(parser.parse_args()))
