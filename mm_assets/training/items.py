"""What one use of a diffusion sample holds: one of its captions or the empty prompt, and a draw of its latent."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mm_assets.errors import UsageError
from mm_assets.shards.dataset import Dataset
from mm_assets.shards.layouts import LOG_VARIANCE
from mm_assets.shards.manifest import Manifest, Prompt
from mm_assets.training.more_tensors import Tensors, as_tensor

logger = logging.getLogger(__name__)

# The tensors that lie on the latent's grid. A column may have such a name, but no column is bf16.
_ON_GRID = ("condition", "hint_latents")


@dataclass(frozen=True)
class Item:
    """One sample, with its caption chosen."""

    key: str
    latent: torch.Tensor  # bf16 [C, T, H, W]
    text: torch.Tensor  # [L, D]
    caption: str
    info: Mapping[str, Any]  # its JSON
    beside: Tensors  # the caption's pooled embedding [D] and mask [tokens], where the pipeline has them
    on_grid: Tensors  # bf16 [C', T, H, W], with the latent's T, H and W
    tensors: Tensors  # all others, which a batch takes as they are
    dropped: bool  # `text` and `beside` are the empty prompt's


@dataclass(frozen=True)
class Chooser:
    """Turns the samples of a dataset into `Item`s."""

    dropout: float = 0.0
    empty_prompt: Tensors | None = None  # `text` [L, D], and each of `prompt.tensors` [1, ...]
    sample_latents: bool = True
    prompt: Prompt | None = None
    has_log_variance: bool = False

    @classmethod
    def from_options(cls, caption_dropout: float, empty_prompt: Any, sample_latents: bool) -> Chooser:
        if not 0 <= caption_dropout <= 1:
            raise UsageError(f"caption_dropout is a probability, from 0 to 1, not {caption_dropout!r}.")
        if empty_prompt is None:
            return cls(caption_dropout, None, sample_latents)
        if (text := torch.as_tensor(empty_prompt)).ndim != 2:
            raise UsageError(f"empty_prompt must be [L, D], not {list(text.shape)}.")
        return cls(caption_dropout, {"text": text}, sample_latents)

    def of(self, dataset: Dataset, training: bool) -> Chooser:
        """With what the dataset's manifest says, and its empty prompt where one is needed and none was given."""
        prompt, empty = dataset.manifest.prompt, self.empty_prompt
        if training and self.dropout:
            if empty is None:
                empty = {name: as_tensor(array) for name, array in dataset.empty_prompt_tensors().items()}
            elif prompt and prompt.tensors:
                raise UsageError(
                    f"empty_prompt is only the states, but a prompt of {prompt.pipeline} also has "
                    f"{' and '.join(prompt.tensors)}. Leave it out: {dataset.path} stores the whole empty prompt."
                )
            elif prompt and prompt.padded_to and len(empty["text"]) > prompt.padded_to:
                raise UsageError(
                    f"empty_prompt has {len(empty['text'])} tokens, but {prompt.pipeline} takes {prompt.padded_to}."
                )
            elif prompt and not prompt.padded_to and len(empty["text"]) != (length := len(dataset.empty_prompt())):
                raise UsageError(
                    f"empty_prompt has {len(empty['text'])} tokens, but {prompt.pipeline} takes exactly {length}, "
                    "with the padding's states. Give it as the pipeline's `encode_prompt` does, or leave it out."
                )
        return replace(self, empty_prompt=empty, prompt=prompt, has_log_variance=dataset.manifest.has_log_variance)

    def choose(
        self, sample: Mapping[str, Any], tensors: Tensors, rng: Callable[[], np.random.Generator] | None
    ) -> Item:
        """Without `rng`, as in evaluation, the first caption and the stored latent, which is the posterior's mean."""
        texts, info, latent, rest = sample["texts"], sample["json"], sample["latent"], dict(tensors)
        log_variance = rest.pop(LOG_VARIANCE) if self.has_log_variance else None
        log_variance = log_variance if self.sample_latents else None
        number, empty = 0, None
        if rng is not None and (self.dropout or len(texts) > 1 or log_variance is not None):
            generator = rng()
            # Drawn before the noise, so that the captions are the same with and without it.
            drop, pick = generator.random(2)
            number, empty = int(pick * len(texts)), self.empty_prompt if drop < self.dropout else None
            if log_variance is not None:
                latent = _drawn(latent, log_variance, generator)

        text, caption = texts[number], info["captions"][number] if number else sample["caption"]
        beside = {name: rest.pop(name)[number] for name in (self.prompt.tensors if self.prompt else ())}
        if empty is not None:
            text, caption, beside = empty["text"], "", {name: empty[name][0] for name in beside}
        names = [name for name in _ON_GRID if name in rest and rest[name].dtype == torch.bfloat16]
        on_grid = {name: _followed_by_zeros(rest.pop(name), latent.shape[1]) for name in names}
        return Item(sample["key"], latent, text, caption, info, beside, on_grid, rest, dropped=empty is not None)


def shared_prompt(manifests: Mapping[str, Manifest | None]) -> Prompt | None:
    """The one prompt of datasets that are read together. `manifests` is by path, and others' tars have none."""
    (first, expected), *others = manifests.items()
    for other, found in others:
        if _built(found) != _built(expected):
            raise UsageError(
                f"{first} was built {_built(expected)}, but {other} {_built(found)}. Datasets that are read together "
                "must be built with the same `model`, text_encoder.max_tokens and video_encoder.normalize."
            )
        # Only a warning, since the same weights may have been saved or run in another precision.
        if roles := [role for role, content in _contents(found).items() if content != _contents(expected).get(role)]:
            logger.warning(
                "%s and %s differ in the files or the precision of their %s encoder. "
                "Unless the weights are the same, build both with one `model`.",
                first,
                other,
                " and ".join(roles),
            )
    return expected.prompt if expected else None


def _built(manifest: Manifest | None) -> str:
    if manifest is None or manifest.prompt is None:
        return "without `model`"
    text, video = (manifest.models[role]["details"] for role in ("text", "video"))
    scaling = "" if video.get("normalized") else " with unscaled latents"
    return f"for {manifest.prompt.pipeline} at {text['max_tokens']} tokens{scaling}"


def _contents(manifest: Manifest | None) -> dict[str, str]:
    """What identifies each encoder of a pipeline, wherever its files lay."""
    models = manifest.models if manifest and manifest.prompt else {}
    return {role: model["details"].get("content", model["fingerprint"]) for role, model in models.items()}


def _drawn(mean: torch.Tensor, log_variance: torch.Tensor, generator: np.random.Generator) -> torch.Tensor:
    """Computed in fp32 by numpy, whose result cannot depend on a worker's number of threads."""
    values = generator.standard_normal(mean.shape, np.float32)
    values *= np.exp(log_variance.float().numpy() / 2)
    values += mean.float().numpy()
    return torch.from_numpy(values).bfloat16()


def _followed_by_zeros(tensor: torch.Tensor, frames: int) -> torch.Tensor:
    """A condition that is stored as its first frame, `[C, 1, H, W]`, with all of its `frames`."""
    missing = frames - tensor.shape[1]
    return torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, missing)) if missing else tensor
