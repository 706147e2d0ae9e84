"""FastVideo's Parquet files, in which each tensor is three columns: float32 bytes, shape and type."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mm_assets.encoders.normalization import raw_latent
from mm_assets.errors import UsageError
from mm_assets.exporting.samples import Split, StoredSample
from mm_assets.shards.tensors import as_numbers
from mm_assets.storage import Storage

# For each sample, FastVideo parses a file's footer and reads a whole row group. So a row group is one row.
_ROWS_PER_FILE = 256
_MAX_TOKENS = 512
_TENSOR_COLUMNS = {"bytes": pa.binary(), "shape": pa.list_(pa.int64()), "dtype": pa.string()}
_FIELDS = {
    **dict.fromkeys(("file_name", "caption", "media_type"), pa.string()),
    **dict.fromkeys(("width", "height", "num_frames"), pa.int64()),
    **dict.fromkeys(("duration_sec", "fps"), pa.float64()),
}


class FastVideo:
    name = "FastVideo"
    latents = "raw"
    tensors = ("condition", "image_embeds")

    def __init__(self, split: Split) -> None:
        self._split = split
        split.require_family(self.name, ("Wan",))
        if (longest := pc.max(split.index["num_tokens"]).as_py()) > _MAX_TOKENS:
            raise UsageError(
                f"FastVideo would cut embeddings at {_MAX_TOKENS} tokens, and {split.dataset.path} has up to "
                f"{longest:,}. Remove text_encoder.max_tokens, and build again."
            )
        self._columns = ["vae_latent", "text_embedding"]
        if split.has("condition"):
            self._columns += ["clip_feature", "first_frame_latent", "pil_image"]
            split.require_scaled("FastVideo takes scaled latents for the first frame")
            first = next(iter(split))
            if len(first.tensors["condition"]) == len(first.latent):
                raise UsageError(
                    f"The `condition` of {split.dataset.path} is the first frame alone, as in Wan 2.2's TI2V, and "
                    "FastVideo wants that of a whole clip. Name the model as a WanPipeline, and build again."
                )

    def warnings(self) -> Iterator[str]:
        if len(shapes := self._split.shapes) > 1:
            lengths = sorted(shape[1] for shape in shapes)
            yield (
                f"The latents have {len(shapes):,} shapes, and FastVideo does not group by shape. Train with a batch "
                "size of 1, or set media.size, set media.min_frames to media.frames, and build again."
            )
            if self._split.has("condition") and lengths[0] < lengths[-1]:
                yield (
                    "FastVideo's image-to-video trainer fails on a clip of fewer latent frames than its num_latent_t, "
                    f"and the shortest here has {lengths[0]:,}."
                )

    def write(self, storage: Storage, folder: Path) -> None:
        tensors = {f"{name}_{part}": kind for name in self._columns for part, kind in _TENSOR_COLUMNS.items()}
        schema = pa.schema({"id": pa.string()} | tensors | _FIELDS)
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        for file, samples in groupby(enumerate(self._split), lambda each: each[0] // _ROWS_PER_FILE):
            with storage.writer(f"{file:05d}.parquet") as stream, pq.ParquetWriter(stream, schema, **options) as writer:
                for _, sample in samples:
                    writer.write_table(pa.Table.from_pylist([self._row(sample)], schema))

    def _row(self, sample: StoredSample) -> dict[str, Any]:
        fields, latent = sample.fields, as_numbers(sample.latent)
        tensors = {"vae_latent": raw_latent(self._split.vae, latent), "text_embedding": sample.text}
        if self._split.has("condition"):
            # The trainer makes the mask channels itself, and does not scale this latent.
            tensors["first_frame_latent"] = sample.tensors["condition"][-len(latent) :]
        if self._split.has("image_embeds"):
            tensors["clip_feature"] = sample.tensors["image_embeds"]
        row = {
            "id": fields["member"],
            "file_name": fields["key"],
            "media_type": "video" if fields["num_frames"] > 1 else "image",
            "duration_sec": fields["num_frames"] / fields["framerate"] if fields["framerate"] else 0.0,
            "fps": fields["framerate"],
            **{name: fields[name] for name in ("caption", "width", "height", "num_frames")},
        }
        for name in self._columns:
            # FastVideo's own script leaves `pil_image` empty too, and `clip_feature` without a vision tower.
            array = as_numbers(tensors.get(name, np.empty(0))).astype("<f4", copy=False)
            row |= {f"{name}_bytes": array.tobytes(), f"{name}_shape": array.shape, f"{name}_dtype": "float32"}
        return row
