"""A picture's caption for one use, and captions as the tokens of a CLIP text tower."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mm_assets.errors import DatasetError, UsageError
from mm_assets.training.loader import whole_number


def pick_caption(files: Mapping[str, bytes], name: str, rng: np.random.Generator | None) -> str:
    """One of a sample's captions at random, or without `rng` the first."""
    if "txt" in files and rng is None:
        return files["txt"].decode(errors="replace")
    try:
        info = json.loads(files.get("json", b"{}"))
    except ValueError:
        raise DatasetError(f"The .json member of {name} is not JSON.") from None
    info = info if isinstance(info, dict) else {}
    several = info.get("captions")
    if isinstance(several, list) and several and all(isinstance(caption, str) for caption in several):
        return str(several[0 if rng is None else rng.integers(len(several))])
    if "txt" in files:
        return files["txt"].decode(errors="replace")
    if not isinstance(info.get("caption"), str):
        raise DatasetError(f"{name} has no caption: there is no .txt, and no `caption` in its JSON.")
    return str(info["caption"])


class CaptionTokens:
    """Captions as int64 `[B, context_length]`: start, tokens, end, padding. With no tokenizer they stay strings."""

    def __init__(self, tokenizer: Any, context_length: int) -> None:
        self.tokenizer = tokenizer
        self.context_length = whole_number("context_length", context_length, 3)
        if tokenizer is None:
            return
        if not hasattr(tokenizer, "eos_token_id"):
            raise UsageError("`tokenizer` should be a Hugging Face tokenizer, from AutoTokenizer.from_pretrained.")
        self.start = _first_id(tokenizer, "bos", "cls")
        self.end = _first_id(tokenizer, "eos", "sep")
        self.padding = (_first_id(tokenizer, "pad") or self.end or [0])[0]

    def __call__(self, captions: Sequence[str]) -> torch.Tensor | list[str]:
        if self.tokenizer is None:
            return list(captions)
        room = self.context_length - len(self.start) - len(self.end)
        rows = np.full((len(captions), self.context_length), self.padding, np.int64)
        for row, caption, ids in zip(rows, captions, self._encode(list(captions)), strict=True):
            if self.end and self.end[0] in ids:
                # T5 has its end token among its ordinary pieces too, and a text tower pools at the first one.
                end = self.tokenizer.convert_ids_to_tokens(self.end[0])
                ids = self._encode([caption.replace(end, f"{end[0]} {end[1:]}")])[0]
            tokens = self.start + ids[:room] + self.end
            row[: len(tokens)] = tokens
        return torch.from_numpy(rows)

    def _encode(self, captions: list[str]) -> list[list[int]]:
        result = self.tokenizer(
            captions, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False, verbose=False
        )
        ids: list[list[int]] = result["input_ids"]
        return ids


def _first_id(tokenizer: Any, *names: str) -> list[int]:
    """The first of these special tokens that the tokenizer has, in a list that is empty if it has none."""
    ids = (getattr(tokenizer, f"{name}_token_id", None) for name in names)
    return [number for number in ids if number is not None][:1]
