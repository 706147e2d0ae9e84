"""NeMo Automodel's cache: a `torch.save`d dict for each sample, and JSON lists that name those files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mm_assets.errors import UsageError
from mm_assets.exporting.samples import Split, StoredSample
from mm_assets.shards.layouts import POOLED
from mm_assets.shards.tensors import as_numbers, dtype_name
from mm_assets.storage import Storage

if TYPE_CHECKING:
    import torch

_FILES_PER_FOLDER = 1000
# Its collator of pictures pads the text to a multiple of this, and its FLUX attends to the padding.
_TOKEN_MULTIPLE = 8


class Automodel:
    name = "Automodel"
    latents = "scaled"
    tensors = (POOLED,)

    def __init__(self, split: Split) -> None:
        self._split = split
        self._is_flux = split.require_family(self.name, ("Wan", "FLUX")) == "FLUX"
        split.require_scaled("Automodel takes scaled latents")
        if split.has("condition"):
            raise UsageError(
                f"Automodel's Wan is text-to-video, and would train without the `condition` of {split.dataset.path}. "
                "Export it for fastvideo, or set `model` to a text-to-video pipeline and build again."
            )
        if self._is_flux and (split.max_tokens % _TOKEN_MULTIPLE or any(shape[1] > 1 for shape in split.shapes)):
            raise UsageError(
                f"Automodel's FLUX takes one frame, and a multiple of {_TOKEN_MULTIPLE} tokens. "
                "Remove media.frames and text_encoder.max_tokens, and build again."
            )

    def warnings(self) -> Iterator[str]:
        if len({shape[2:] for shape in self._split.shapes}) < len(self._split.shapes):
            yield (
                "Clips of one size have several lengths, and Automodel groups by size alone. Train with a batch size "
                "of 1, or set media.min_frames to media.frames and build again."
            )

    def write(self, storage: Storage, folder: Path) -> None:
        import torch

        buckets: dict[tuple[int, int], int] = {}
        lists = []
        for group, samples in groupby(enumerate(self._split), lambda each: each[0] // _FILES_PER_FOLDER):
            entries = []
            for number, sample in samples:
                fields, name = sample.fields, f"{group:05d}/{number:08d}.meta"
                with storage.writer(name) as stream:
                    torch.save(self._content(sample), stream)
                size = fields["width"], fields["height"]
                entries.append(
                    {
                        "cache_file": str(folder / name),
                        "bucket_resolution": size,
                        "bucket_id": buckets.setdefault(size, len(buckets)),
                        "aspect_ratio": size[0] / size[1],
                        "original_resolution": (fields["source_width"], fields["source_height"]),
                        "prompt": fields["caption"],
                        **{field: fields[field] for field in ("num_frames", "key", "clip")},
                    }
                )
            lists.append(f"metadata-{group:05d}.json")
            storage.write(lists[-1], json.dumps(entries).encode())
        storage.write("metadata.json", json.dumps({"shards": lists}).encode())

    def _content(self, sample: StoredSample) -> dict[str, Any]:
        text = _tensor(np.pad(sample.text, ((0, self._split.max_tokens - len(sample.text)), (0, 0)))[None])
        if not self._is_flux:
            return {"video_latents": _tensor(sample.latent[None]), "text_embeddings": text}
        return {
            "latent": _tensor(sample.latent[:, 0]),
            "prompt_embeds": text,
            POOLED: _tensor(sample.tensors[POOLED][:1]),
            "prompt": sample.fields["caption"],
            "image_path": sample.fields["media"],
            # The reader wants the field, and FLUX is not conditioned on it.
            "crop_offset": (0, 0),
        }


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    import torch

    return torch.tensor(as_numbers(array), dtype=getattr(torch, dtype_name(array)))
