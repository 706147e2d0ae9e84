"""Captions to what a diffusers pipeline conditions on, through its own `encode_prompt`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import diffusers
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from mm_assets.encoders import devices
from mm_assets.encoders.checkpoints import Part
from mm_assets.encoders.components import OnDemand, load_component, quiet
from mm_assets.encoders.devices import CPU, Shortage
from mm_assets.encoders.families import STATES
from mm_assets.encoders.loading import reading
from mm_assets.encoders.pipelines import NamedPipeline
from mm_assets.encoders.results import Embedding
from mm_assets.errors import BadSample, RecipeError
from mm_assets.recipe.model import TextEncoderSettings

_CPU_TOKENS, _GPU_TOKENS = 1024, 8192

Prompt = tuple[dict[str, Tensor], bool]
"""One caption's tensors on the host, by name, and whether it was cut."""


class PromptEncoder:
    def __init__(self, pipeline: NamedPipeline, parts: Mapping[str, Part], settings: TextEncoderSettings) -> None:
        self._settings, self._stored = settings, getattr(torch, pipeline.family.dtype)
        self._make = functools.partial(_TextPipeline, pipeline, parts, settings)
        self.device = devices.choose_device(settings.device)
        as_saved = settings.precision == "auto" and self.device != CPU and devices.has_native_bf16(self.device)
        dtype: torch.dtype | str = "auto" if as_saved else devices.DTYPES.get(settings.precision, torch.float32)
        self._pipeline = self._make(dtype, self.device)
        dtypes = (next(network.module.parameters()).dtype for network in self._pipeline.networks)
        self.dtype = min(dtypes, key=lambda dtype: dtype.itemsize)

    def encode(self, texts: Sequence[str]) -> Iterator[tuple[int, Embedding | BadSample]]:
        settings, networks = self._settings, self._pipeline.networks
        # Longest first, so that a batch that does not fit shows at once.
        waiting = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        tokens = _CPU_TOKENS if self.device == CPU else _GPU_TOKENS
        size = max(1, tokens // settings.max_tokens) if settings.batch_size == "auto" else settings.batch_size
        start = 0
        while batch := waiting[start : start + size]:
            prompts = devices.attempt(functools.partial(self._pipeline, [texts[index] for index in batch]))
            if not isinstance(prompts, Shortage):
                start += len(batch)
                yield from ((index, self._checked(texts[index], p)) for index, p in zip(batch, prompts, strict=True))
            elif self.device != CPU and not networks[0].alone:
                for network in networks:
                    network.alone = True
            elif (size := len(batch) // 2) == 0:
                raise prompts.error(
                    f"Out of memory on {self.device} for one caption. Set text_encoder.precision to bf16, "
                    "or use a larger device."
                )

    @functools.cached_property
    def _exact(self) -> _TextPipeline:
        # On the host: a model that was worth halving may not fit on its device at twice the size.
        return self._make(torch.float32, CPU)

    def _checked(self, text: str, prompt: Prompt | BadSample) -> Embedding | BadSample:
        if self.dtype != torch.float32 and not isinstance(prompt, BadSample) and not _is_finite(prompt[0]):
            (prompt,) = self._exact([text])
        if isinstance(prompt, BadSample):
            return prompt
        tensors, is_cut = prompt
        if not _is_finite(tensors):
            return BadSample("non_finite", "The text encoder gave NaN or Inf.")
        stored = {name: each.to(self._stored) if each.is_floating_point() else each for name, each in tensors.items()}
        if not _is_finite(stored):
            return BadSample("out_of_range", "The embedding overflows fp16.")
        arrays = {name: as_array(tensor) for name, tensor in stored.items()}
        return Embedding(arrays.pop(STATES), is_cut, [], arrays)


class _TextPipeline:
    """The pipeline with its text components alone. It is called with the defaults of its own `__call__`."""

    def __init__(
        self,
        pipeline: NamedPipeline,
        parts: Mapping[str, Part],
        settings: TextEncoderSettings,
        dtype: torch.dtype | str,
        device: torch.device,
    ) -> None:
        self._family, self._max_tokens = pipeline.family, settings.max_tokens
        with reading(settings.model), quiet(transformers.utils.logging), quiet(diffusers.utils.logging):
            loaded = {
                name: load_component(pipeline.components[name], part, dtype if "encoder" in name else None)
                for name, part in parts.items()
            }
            kind, given = getattr(diffusers, pipeline.class_name), pipeline.options | loaded
            parameters = inspect.signature(kind).parameters.items()
            self._pipeline = kind(**{name: given.get(name, _default(each)) for name, each in parameters})
        self.networks: list[OnDemand] = []
        self.networks += [OnDemand(each, device, self.networks) for name, each in loaded.items() if "encoder" in name]
        self._is_cut: list[bool] = []
        self._watch(loaded[self._family.encoders[0].replace("text_encoder", "tokenizer")])
        given = {name: _default(each) for name, each in inspect.signature(kind.__call__).parameters.items()}
        # Where the states are cut and not the tokens, one more state shows whether any were lost.
        length = settings.max_tokens + (not self._family.is_padded)
        given |= {"device": device, "do_classifier_free_guidance": False, "max_sequence_length": length}
        taken = inspect.signature(kind.encode_prompt).parameters
        self._arguments = {name: given[name] for name in taken if name in given and name not in ("self", "prompt")}
        self._markup_errors = (import_module("bs4").ParserRejectedMarkup,) if "bs4" in self._family.needs else ()

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> Sequence[Prompt | BadSample]:
        # Half of a surrogate pair, as JSON can hold, is no UTF-8.
        texts = [text.encode(errors="replace").decode() for text in texts]
        try:
            with quiet(transformers.utils.logging), quiet(diffusers.utils.logging):
                returned = self._pipeline.encode_prompt(prompt=texts, **self._arguments)
        except self._markup_errors:
            if len(texts) > 1:
                return [prompt for text in texts for prompt in self([text])]
            return [BadSample("no_caption", f"{self._family.name} reads a caption as HTML, and cannot parse this one.")]
        if len(returned) != len(self._family.returns) or len(self._is_cut) != len(texts):
            raise RecipeError(
                f"{self._family.name}'s `encode_prompt` has changed in diffusers {diffusers.__version__}. "
                "Install the version that mm-assets' constraints.txt names."
            )
        named = {name: tensor for name, tensor in zip(self._family.returns, returned, strict=True) if name}
        # Qwen-Image gives no mask where it would be all ones.
        ones = torch.ones(named[STATES].shape[:2], dtype=torch.int64)
        named = {name: ones if tensor is None else tensor.cpu() for name, tensor in named.items()}
        prompts = [({name: each[row] for name, each in named.items()}, cut) for row, cut in enumerate(self._is_cut)]
        return prompts if self._family.is_padded else [self._unpadded(*prompt) for prompt in prompts]

    def _unpadded(self, tensors: dict[str, Tensor], is_cut: bool) -> Prompt:
        """The caption's own states, and its mask at a length that does not depend on the batch."""
        states, (name, mask) = tensors.pop(STATES), tensors.popitem()
        length = int(mask.sum())
        mask = torch.nn.functional.pad(mask, (0, self._max_tokens - len(mask)))
        return {STATES: states[: min(length, self._max_tokens)], name: mask}, is_cut or length > self._max_tokens

    def _watch(self, tokenizer: Any) -> None:
        """Note which captions the tokenizer cuts. Only it sees them with the pipeline's cleaning and template."""
        kind = type(tokenizer)

        def call(tokenizer: Any, texts: Sequence[str], **options: Any) -> Any:
            if options.get("truncation"):
                whole = kind.__call__(tokenizer, texts)["input_ids"]
                self._is_cut = [len(ids) > options["max_length"] for ids in whole]
            return kind.__call__(tokenizer, texts, **options)

        tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": call})


def _default(parameter: inspect.Parameter) -> Any:
    return None if parameter.default is parameter.empty else parameter.default


def _is_finite(tensors: Mapping[str, Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors.values())


def as_array(tensor: Tensor) -> NDArray[Any]:
    """numpy has no bf16, which becomes its bit patterns in uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()
