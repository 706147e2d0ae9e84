"""The built-in column `embedding`."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoImageProcessor, AutoModel

from mm_assets.items import Item, Reject


class Embedding:
    """A transformers vision model's vector: the mean over the frames, of length 1."""

    def __init__(self, model: str, revision: str | None, device: str) -> None:
        place = {"revision": revision, "trust_remote_code": False}
        self._processor = AutoImageProcessor.from_pretrained(model, **place)
        network, loaded = AutoModel.from_pretrained(model, dtype=torch.float32, output_loading_info=True, **place)
        # Most checkpoints of ViT lack its pooler, which is then random.
        self._has_pooler = not any(name.startswith("pooler.") for name in loaded["missing_keys"])
        if lacking := sorted(name for name in loaded["missing_keys"] if not name.startswith("pooler.")):
            raise ValueError(f"the model lacks weights such as {lacking[0]}")
        self._model = network.to(device).eval()

    def __call__(self, items: list[Item]) -> list[NDArray[np.float32] | Reject]:
        return [self._of(item) if len(item.frames) else Reject("it has no picture") for item in items]

    @torch.inference_mode()
    def _of(self, item: Item) -> NDArray[np.float32]:
        inputs = self._processor(list(item.frames), input_data_format="channels_last", return_tensors="pt")
        # A model with a text tower too, such as CLIP, has a method for its pictures alone.
        output = getattr(self._model, "get_image_features", self._model)(**inputs.to(self._model.device))
        if not isinstance(output, torch.Tensor):
            pooled = output.get("pooler_output") if self._has_pooler else None
            output = output.last_hidden_state.mean(1) if pooled is None else pooled
        vectors = torch.nn.functional.normalize(output.flatten(1), dim=1)
        return np.asarray(torch.nn.functional.normalize(vectors.mean(0), dim=0).cpu(), np.float32)
