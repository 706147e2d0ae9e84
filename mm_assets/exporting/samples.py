"""One split of a version as an export reads it: which model it is for, and its samples, checked on the way."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from mm_assets.encoders.families import FAMILIES
from mm_assets.errors import DatasetError, UsageError
from mm_assets.shards.dataset import Dataset, NotFound
from mm_assets.shards.layouts import read_diffusion, read_more_tensors
from mm_assets.shards.manifest import ShardEntry
from mm_assets.shards.tar import sample_files
from mm_assets.shards.tensors import BFLOAT16
from mm_assets.shards.version import INDEX
from mm_assets.storage import sha256_of

_VAES = {"Wan": "AutoencoderKLWan", "FLUX": "AutoencoderKL"}
_COLUMNS = ["member", "size", "media", "source_width", "source_height", "latent_shape", "num_tokens"]


@dataclass(frozen=True)
class StoredSample:
    latent: NDArray[Any]
    """`BFLOAT16`, `[C, T, H, W]`."""
    text: NDArray[Any]
    """The first caption's states, `[L, D]`."""
    tensors: dict[str, NDArray[Any]]
    """All the others."""
    fields: dict[str, Any]
    """Its JSON, and some columns of the index."""


class Split:
    def __init__(self, dataset: Dataset, name: str) -> None:
        self.dataset, self.manifest, self.name = dataset, dataset.manifest, name
        if not self.manifest.has_latents:
            raise UsageError(f"{dataset.path} is a `{self.manifest.task}` dataset. Only latents can be exported.")
        if name not in self.manifest.splits:
            there = ", ".join(self.manifest.splits) or "none"
            raise NotFound(f"{dataset.path} has no samples in a split {name!r}. Its splits: {there}.")
        if sha256_of(dataset.storage, INDEX) != self.manifest.files.get(INDEX):
            raise self._damaged(INDEX)
        self.index = dataset.index(_COLUMNS, name)
        self.vae: dict[str, Any] = self.manifest.models["video"]["details"]
        self.max_tokens: int = self.manifest.models["text"]["details"]["max_tokens"]

    @cached_property
    def shapes(self) -> set[tuple[int, ...]]:
        """The latents' distinct `(C, T, H, W)`."""
        return {tuple(shape.as_py()) for shape in self.index["latent_shape"]}

    def has(self, name: str) -> bool:
        """Whether the VAE or the vision tower made a tensor of this name. No column is bf16."""
        return self.manifest.tensors.get(name) == "bfloat16"

    def require_family(self, trainer: str, known: Collection[str]) -> str:
        """The family's name. Other families' tensors have the same form, so a trainer would take them."""
        family, takes = self._family(), f"The export for {trainer} takes {' and '.join(known)}"
        if family is None:
            raise UsageError(
                f"{takes}, and the recipe of {self.dataset.path} does not say which model it is for. "
                "Name the pipeline under `model`, and build again."
            )
        if family not in known:
            raise UsageError(f"{takes}, and {self.dataset.path} is for {family}. Train on it with diffusion_loader.")
        if self.vae.get("architecture") != _VAES[family]:
            raise UsageError(
                f"The latents of {self.dataset.path} are from {self.manifest.models['video']['model']}, which is not "
                f"a VAE of {family}, so their scaling is not the one that {trainer} expects. "
                "Remove video_encoder.model, and build again."
            )
        if self.has("hint_latents"):
            raise UsageError(
                f"{trainer} would train without the `hint_latents` of {self.dataset.path}. "
                "Train on it with diffusion_loader, or remove source.hint and build again."
            )
        return family

    def require_scaled(self, needs: str) -> None:
        if not self.vae["normalized"]:
            raise UsageError(
                f"{needs}, but {self.dataset.path} holds raw ones, and its manifest lacks the VAE's statistics. "
                "Remove `video_encoder.normalize: false`, and build again."
            )

    def __iter__(self) -> Iterator[StoredSample]:
        start = 0
        for shard in self.manifest.shards:
            if shard.split == self.name:
                yield from self._read(shard, self.index.slice(start, shard.samples).to_pylist())
                start += shard.samples

    def _family(self) -> str | None:
        if prompt := self.manifest.prompt:
            return FAMILIES[prompt.pipeline].name if prompt.pipeline in FAMILIES else prompt.pipeline
        # Cosmos-Predict2 has Wan's VAE too, but neither its UMT5 nor its cleaning.
        is_umt5 = self.manifest.models["text"]["details"].get("architecture") == "umt5"
        is_cleaned = self.manifest.recipe.get("captions", {}).get("clean") == "wan"
        return "Wan" if self.vae.get("architecture") == _VAES["Wan"] and (is_umt5 or is_cleaned) else None

    def _read(self, shard: ShardEntry, rows: list[dict[str, Any]]) -> Iterator[StoredSample]:
        """The tar is hashed as it passes, so damage raises after its last sample at the latest."""
        self.dataset.tars[shard.name].check_size()
        digest = hashlib.sha256()
        with self.dataset.storage.open(shard.name) as stream:
            for row in rows:
                digest.update(data := stream.read(row["size"]))
                try:
                    files = sample_files(data)
                    found, tensors = read_diffusion(files), read_more_tensors(files)
                except MemoryError:
                    raise
                except Exception as error:
                    raise self._damaged(shard.name) from error
                yield StoredSample(found.latent.view(BFLOAT16), found.texts[0], tensors, found.info | row)
            digest.update(stream.read())
        if digest.hexdigest() != shard.sha256:
            raise self._damaged(shard.name)

    def _damaged(self, name: str) -> DatasetError:
        return DatasetError(
            f"{self.dataset.storage.url(name)} is damaged, so nothing was exported. "
            "`mm-assets verify` says what is wrong, and how to repair it."
        )
