"""A task encoder for trainers that read through Megatron-Energon, 5.2 to 7. Needs the `energon` extra."""

from __future__ import annotations

import io
import json
import pickle
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mm_assets.errors import UsageError
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.layouts import LOG_VARIANCE, PROMPT_TENSORS, as_score, read_diffusion
from mm_assets.training.blend import Paths, read_blend
from mm_assets.training.diffusion_batch import Batching, make_batch
from mm_assets.training.items import Chooser, shared_prompt
from mm_assets.training.loader import Batch
from mm_assets.training.members import decode_diffusion
from mm_assets.training.more_tensors import Tensors, decode_tensors, dtypes_of, require_same_tensors
from mm_assets.training.packing import plan_packs

try:
    from megatron.energon import Cooker, SkipSample, TaskEncoder, basic_sample_keys, stateless
    from megatron.energon.errors import FatalSampleError
except ImportError as error:
    raise ImportError("The task encoder needs Megatron-Energon: pip install megatron-energon") from error

# Energon's `Sample` class has other fields in each version, while every version takes a dict.
Sample = dict[str, Any]


@stateless  # type: ignore[untyped-decorator]
def cook(crude: Sample) -> Sample:
    files = {name.lstrip("."): _undecoded(name, value) for name, value in crude.items() if not name.startswith("__")}
    return {**basic_sample_keys(crude), "files": files}


def _undecoded(name: str, value: Any) -> bytes:
    """Before version 7, Energon decodes members itself unless it is given `auto_decode=False`."""
    if isinstance(value, bytes):
        return value
    if name.endswith("json"):
        return json.dumps(value).encode()
    if name.endswith("pth"):
        torch.save(value, buffer := io.BytesIO())
        return buffer.getvalue()
    return pickle.dumps(value, protocol=4)


class DiffusionTaskEncoder(TaskEncoder):  # type: ignore[misc]
    """The batches of `diffusion_loader`, from any layout, in Energon's order and with Energon's resume.

    `options` are that loader's `seq_length`, `max_seq_length`, `pad_to_multiple_of`, `max_frames`, `patch_spatial`,
    `patch_temporal` and `text_embedding_padding_size`. Packing needs Energon's `packing_buffer_size`. Without
    `training`, a sample gets its first caption and no dropout. `left_out` counts what this process has skipped.

    Energon shows no manifest. So `dataset` is the path that Energon reads, or a list of those that it blends: it is
    needed where the recipe has `model`, `source.hint` or `log_variance`, and it supplies the empty prompt.
    """

    cookers = (Cooker(cook),)
    decoder = None  # members stay bytes, for our restricted readers

    def __init__(
        self,
        *,
        dataset: Paths | None = None,
        aesthetic_score: float | None = 0.0,
        caption_dropout: float = 0.0,
        empty_prompt: torch.Tensor | NDArray[Any] | None = None,
        sample_latents: bool = True,
        training: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if caption_dropout and empty_prompt is None and dataset is None:
            raise UsageError("caption_dropout needs `dataset`, whose empty prompt is then used, or `empty_prompt`.")
        self.batching = Batching(**options)
        self._chooser = chooser = Chooser.from_options(caption_dropout, empty_prompt, sample_latents)
        datasets = [] if dataset is None else [Dataset(path) for path in read_blend(dataset, None)[0]]
        self._choosers = [(each.manifest.more_tensors, chooser.of(each, training)) for each in datasets]
        self._prompt = shared_prompt({each.path: each.manifest for each in datasets}) if datasets else None
        self.aesthetic_score = aesthetic_score
        self.training = training
        self.left_out: Counter[str] = Counter()

    @stateless(restore_seeds=True)  # type: ignore[untyped-decorator]
    def encode_sample(self, sample: Sample) -> Sample:
        found = read_diffusion(sample["files"])
        tokens = int(self.batching.tokens(np.array(found.latent.shape))[0])
        reason: str | None = found.fault()
        if self.aesthetic_score is not None and as_score(found.info.get("aesthetic_score")) < self.aesthetic_score:
            reason = reason or "low_score"
        if tokens > self.batching.longest:
            reason = reason or "too_long"
        if reason:
            self.left_out[reason] += 1
            raise SkipSample
        decoded = decode_diffusion(found) | {
            "key": str(found.info.get("key", sample["__key__"])),
            "caption": found.info.get("caption", ""),
        }
        tensors = decode_tensors(sample["files"])
        item = self._chooser_of(decoded, tensors).choose(decoded, tensors, _seeded if self.training else None)
        return {**basic_sample_keys(sample), "items": [item], "tokens": tokens}

    def select_samples_to_pack(self, samples: list[Sample]) -> list[list[Sample]]:
        if self.batching.max_seq_length is None:
            return [[sample] for sample in samples]
        lengths = self.batching.pack_share(np.array([sample["tokens"] for sample in samples]))
        # Seeded by the buffer's content, so that a restored state packs it as before.
        order, bounds = plan_packs(lengths, self.batching.pack_capacity, np.random.default_rng(lengths))
        return [[samples[number] for number in pack] for pack in np.split(order, bounds[1:-1])]

    @stateless  # type: ignore[untyped-decorator]
    def pack_selected_samples(self, samples: list[Sample]) -> Sample:
        items = [item for sample in samples for item in sample["items"]]
        return {"__key__": ",".join(sample["__key__"] for sample in samples), "__restore_key__": (), "items": items}

    def batch_group_criterion(self, sample: Sample) -> tuple[Hashable, None]:
        latent = sample["items"][0].latent[:, : self.batching.max_frames]
        return str(list(latent.shape)) if self.batching.bucketed else "all", None

    @stateless  # type: ignore[untyped-decorator]
    def batch(self, samples: list[Sample]) -> Batch:
        rows = [sample["items"] for sample in samples]
        # Energon blends datasets itself, and shows none of their manifests.
        require_same_tensors(
            [(f"sample {item.key!r}", dtypes_of({**item.tensors, **item.on_grid})) for row in rows for item in row]
        )
        return make_batch(rows, self.batching, self._prompt)

    def _chooser_of(self, sample: Sample, tensors: Tensors) -> Chooser:
        """Energon would log any error but `FatalSampleError`, and go on without the sample."""
        found = dtypes_of(tensors)
        for listed, chooser in self._choosers:
            if found == listed:
                return chooser
        if self._choosers:
            raise FatalSampleError(
                f"Sample {sample['key']!r} has the tensors {found}, so it is not of the task encoder's `dataset`. "
                "Give the path that Energon reads, or a list of all that it blends."
            )
        if names := [name for name, tensor in tensors.items() if _needs_manifest(name, tensor, sample)]:
            raise FatalSampleError(
                f"Sample {sample['key']!r} has `{names[0]}`, which cannot be batched without the dataset's manifest. "
                "Pass the path that Energon reads: DiffusionTaskEncoder(dataset=path)."
            )
        return self._chooser


def _needs_manifest(name: str, tensor: torch.Tensor, sample: Sample) -> bool:
    """Whether an encoder may have made this tensor. A column may have any name, but no column is bf16."""
    if name == LOG_VARIANCE:
        return tensor.dtype == torch.float16 and tensor.shape == sample["latent"].shape
    for_each_caption = name in PROMPT_TENSORS and tensor.ndim == 2 and len(tensor) == len(sample["texts"])
    return for_each_caption or tensor.dtype == torch.bfloat16


def _seeded() -> np.random.Generator:
    """From torch's generator, which Energon seeds for each sample."""
    return np.random.default_rng(int(torch.randint(2**62, ())))
