"""Train a tiny LLaVA (CLIP vision tower, projector, Llama) from random weights on conversations.

python examples/tiny_llava.py demo/out/current
python examples/tiny_llava.py llava.json --packed
"""

from __future__ import annotations

import argparse
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, CLIPVisionConfig, CLIPVisionModel, LlamaConfig, LlamaModel

from mm_assets.training import conversation_loader

WIDTH, IMAGE_SIZE, PATCH = 32, 32, 16
IMAGE_EMBEDDINGS = (IMAGE_SIZE // PATCH) ** 2
TOWER = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


class TinyLlava(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vision = CLIPVisionModel(CLIPVisionConfig(**TOWER, image_size=IMAGE_SIZE, patch_size=PATCH))
        self.projector = nn.Linear(WIDTH, WIDTH)
        self.language = LlamaModel(LlamaConfig(**TOWER, vocab_size=vocabulary))
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """The loss of a padded or a packed batch."""
        rows, labels = self.with_media(batch)
        allowed = torch.ones(rows.shape[1], rows.shape[1], dtype=torch.bool).tril()
        if params := batch.get("packed_seq_params"):
            # What a variable-length attention kernel does with these: no sample sees another.
            sample = torch.bucketize(torch.arange(rows.shape[1]), params.cu_seqlens_q_padded, right=True)
            allowed &= sample[:, None] == sample
        mask = allowed.expand(len(rows), 1, -1, -1)
        states = self.language(inputs_embeds=rows, attention_mask=mask, use_cache=False).last_hidden_state
        # The labels are shifted already, so a position's state is scored against the label at that position.
        learned = labels != -100
        return nn.functional.cross_entropy(self.head(states[learned]), labels[learned])

    def with_media(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Embeddings `[B, L, D]` and labels `[B, L]`, with each media token replaced by its pictures' patches."""
        tokens = batch["tokens"]
        is_media = tokens < 0
        widths = torch.ones_like(tokens)
        widths[is_media] = batch["num_media_tiles"].long() * IMAGE_EMBEDDINGS
        wide = pad_sequence([row.repeat_interleave(width) for row, width in zip(tokens, widths, strict=True)], True)
        # A media token's label is the token that follows it, and so belongs to its last patch.
        labels = torch.full_like(wide, -100).scatter(1, widths.cumsum(1) - 1, batch["labels"])
        rows = self.language.embed_tokens(wide.clamp(min=0))
        if is_media.any():
            patches = self.projector(self.vision(batch["media"]).last_hidden_state[:, 1:])
            rows = rows.masked_scatter((wide < 0)[..., None], patches)
        return rows, labels


def train(path: str, steps: int = 100, packed: bool = False, tokenizer: str = "google-t5/t5-small") -> list[float]:
    words = AutoTokenizer.from_pretrained(tokenizer)
    loader = conversation_loader(
        path,
        batch_size=4,
        tokenizer=words,
        template="v1",
        packed=packed,
        seq_length=256,
        image_size=IMAGE_SIZE,
        num_image_embeddings=IMAGE_EMBEDDINGS,
        frames=2,
    )

    torch.manual_seed(0)
    model = TinyLlava(len(words))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    losses = []
    # Each pass over the loader is the next epoch.
    for batch in islice(chain.from_iterable(repeat(loader)), steps):
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {len(losses)}  samples {batch['consumed_samples']}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="a `conversation` dataset, or a LLaVA .json or SteerLM .jsonl")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--packed", action="store_true")
    parser.add_argument("--tokenizer", default="google-t5/t5-small", help="hub name or folder")
    train(**vars(parser.parse_args()))
