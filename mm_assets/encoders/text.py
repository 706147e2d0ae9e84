"""Captions to T5 states: tokenized, sorted by length, and batched to a budget of tokens."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, pre_tokenizers

from mm_assets.encoders import devices, t5
from mm_assets.encoders.checkpoints import Part, require_tested_pipeline
from mm_assets.encoders.devices import CPU, Resident, Shortage
from mm_assets.encoders.loading import reading
from mm_assets.encoders.results import Embedding
from mm_assets.errors import BadSample, RecipeError
from mm_assets.recipe.model import TextEncoderSettings

# Enough rows for matrix products to reach their full rate on a CPU, and few enough to stay in its cache.
_CPU_TOKENS = 1024
_MOST_TOKENS = 32768
_TEXTS_TOKENIZED_AT_ONCE = 256

# `auto` takes bf16 only if every token of this caption keeps such a cosine to fp32. Long captions suffer most.
_LEAST_COSINE = 0.999
_TRIAL_CAPTION = (
    "A slow aerial shot follows a red fishing boat as it leaves a narrow harbour at dawn. Gulls circle the mast, and "
    "two people in yellow coats haul a net over the stern. Behind them, 14 white houses climb a green hill towards a "
    "ruined tower; smoke rises from one chimney. The camera tilts up, the fog thins, and warm light spreads over the "
    "waves, while a sign on the pier reads 'Ferry: 7:45, Mondays only' in peeling blue paint."
)

Network = Resident[torch.nn.Module]
Maker = Callable[[torch.dtype], torch.nn.Module]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokens:
    index: int
    ids: NDArray[np.int64]
    offsets: NDArray[np.int32]
    truncated: bool


def load_text_encoder(model: Part, tokenizer: Part, settings: TextEncoderSettings) -> BatchedTextEncoder:
    require_tested_pipeline(settings.model, model.repository.pipeline_index(model.subfolder))
    device = devices.choose_device(settings.device)
    with reading(settings.tokenizer or settings.model):
        vocabulary = load_tokenizer(tokenizer, settings.max_tokens)
    if (size := vocabulary.get_vocab_size()) > model.config.get("vocab_size", size):
        raise RecipeError(
            f"The tokenizer has {size} tokens and {settings.model} knows {model.config['vocab_size']}. "
            "Set text_encoder.tokenizer to the model's own."
        )
    with reading(settings.model):
        read = functools.partial(_read_network, model)
        return BatchedTextEncoder(vocabulary, read, settings, device, _token_bytes(model, settings))


def load_tokenizer(part: Part, max_tokens: int) -> Tokenizer:
    *_, vocabulary = (part.repository.path(file) for file in part.files)
    if vocabulary.name == "tokenizer.json":
        tokenizer = Tokenizer.from_file(str(vocabulary))
        if (part.config["tokenizer_class"] or "T5").startswith(("T5", "MT5")):
            # As SentencePiece and transformers do; some published files would make a token of a trailing space.
            steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        from transformers import T5Tokenizer

        tokenizer = T5Tokenizer.from_pretrained(vocabulary.parent, local_files_only=True).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    if not tokenizer.encode("").ids:
        raise ValueError("it adds no end token, so it is not a T5 tokenizer")
    return tokenizer


def _read_network(model: Part) -> Maker:
    """Read the model's files. The result holds their weights, and makes the network in any dtype from them."""
    files = [model.repository.path(file) for file in model.files]
    is_covered = t5.is_covered(model.config)
    if is_covered and t5.has_usual_names(weights := t5.read_weights(files)):
        return functools.partial(t5.T5Encoder, weights, model.config)
    unusual = "names for its tensors" if is_covered else "activations or quantized weights"
    _log.warning("%s has unusual %s, so transformers runs it, which is slower.", model.repository.name, unusual)
    if model.files[1].endswith(".index.json"):
        # transformers opens the decoder's shards too.
        for shard in sorted(set(model.repository.read_json(model.files[1])["weight_map"].values())):
            model.repository.path(model.file(shard))
    return functools.partial(t5.TransformersEncoder, files[0].parent, model.config)


def _token_bytes(model: Part, settings: TextEncoderSettings) -> int:
    """An upper estimate of the memory that one token takes in a batch, attention scores included."""
    size = {"d_model": 512, "d_ff": 2048, "num_heads": 8, "d_kv": 64, **model.config}
    attention = size["num_heads"] * (5 * size["d_kv"] + 2 * settings.max_tokens)
    return int(4 * (4 * size["d_model"] + 3 * size["d_ff"] + attention))


class BatchedTextEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        read: Callable[[], Maker],
        settings: TextEncoderSettings,
        device: torch.device,
        token_bytes: int,
    ) -> None:
        self._tokenizer, self._read, self._settings, self._token_bytes = tokenizer, read, settings, token_bytes
        # `make` is not kept, since t5-11b's weights would take 19 GB of the host in every worker.
        self.device, make = device, read()
        on_trial = settings.precision == "auto" and device != CPU and devices.has_native_bf16(device)
        self.dtype = torch.bfloat16 if on_trial else devices.DTYPES.get(settings.precision, torch.float32)
        self._network: Network = Resident(make(self.dtype), device)
        if on_trial:
            trial = list(self._tokenize([_TRIAL_CAPTION]))
            exact = make(torch.float32)
            rough, fine = (_run(network, trial).cpu() for network in (self._network, Resident(exact, CPU)))
            if not torch.cosine_similarity(rough, fine).min() >= _LEAST_COSINE:
                self.dtype, self._network = torch.float32, Resident(exact, device)

    def encode(self, texts: Sequence[str]) -> Iterator[tuple[int, Embedding | BadSample]]:
        # Longest first, so that a batch that does not fit shows at once.
        waiting = sorted(self._tokenize(texts), key=lambda tokens: -len(tokens.ids))
        start, most_tokens = 0, None
        before: Iterable[tuple[int, Embedding | BadSample]] = ()
        while start < len(waiting):
            batch = self._next_batch(waiting, start, most_tokens)
            states = devices.attempt(functools.partial(_run, self._network, batch, torch.float16))
            if isinstance(states, Shortage):
                most_tokens = most_tokens if self._network.evict_others() else self._halved(batch, states)
                continue
            # A GPU works on this batch while the one before is checked and written.
            yield from before
            states = states.cpu()
            start, before = start + len(batch), self._checked(batch, states)
        yield from before

    def take_gpu_seconds(self) -> float:
        return self._network.take_gpu_seconds()

    def _checked(self, batch: Sequence[Tokens], rows: torch.Tensor) -> Iterator[tuple[int, Embedding | BadSample]]:
        sound = bool(rows.sum(dtype=torch.float32).isfinite())
        for tokens, own in zip(batch, rows.split([len(tokens.ids) for tokens in batch]), strict=True):
            yield tokens.index, _embedding(tokens, own) if sound or own.isfinite().all() else self._retry(tokens)

    def _tokenize(self, texts: Sequence[str]) -> Iterator[Tokens]:
        for start in range(0, len(texts), _TEXTS_TOKENIZED_AT_ONCE):
            # Half of a surrogate pair, as JSON can hold, is no UTF-8. It becomes one "?", which keeps the offsets.
            chunk = [text.encode(errors="replace").decode() for text in texts[start : start + _TEXTS_TOKENIZED_AT_ONCE]]
            for index, found in enumerate(self._tokenizer.encode_batch(chunk), start):
                ids, offsets = np.array(found.ids, np.int64), np.array(found.offsets, np.int32)
                yield Tokens(index, ids, offsets, truncated=bool(found.overflowing))

    def _next_batch(self, waiting: Sequence[Tokens], start: int, most_tokens: int | None) -> Sequence[Tokens]:
        if self._settings.batch_size == "auto":
            self._network.on_device()
            room = devices.memory(self._network.device)
            budget = min(_MOST_TOKENS, devices.power_of_two(room[0] / 2 / self._token_bytes)) if room else _CPU_TOKENS
            candidates = waiting[start : start + budget]
        else:
            candidates = waiting[start : start + self._settings.batch_size]
            budget = len(candidates) * self._settings.max_tokens
        budget = min(budget, most_tokens or budget)
        totals = itertools.accumulate(len(tokens.ids) for tokens in candidates)
        return candidates[: max(1, sum(1 for _ in itertools.takewhile(lambda total: total <= budget, totals)))]

    def _halved(self, batch: Sequence[Tokens], shortage: Shortage) -> int:
        if len(batch) == 1:
            raise shortage.error(
                f"Out of memory on {self._network.device} for one caption of {len(batch[0].ids)} tokens. "
                "Lower text_encoder.max_tokens, set `precision: bf16`, or use a larger device."
            )
        return sum(len(tokens.ids) for tokens in batch) // 2

    @functools.cached_property
    def _exact(self) -> Network:
        # On the host: a model that was worth halving may not fit on its device a second time, at twice the size.
        return self._network if self.dtype == torch.float32 else Resident(self._read()(torch.float32), CPU)

    def _retry(self, tokens: Tokens) -> Embedding | BadSample:
        states = _run(self._exact, [tokens]).cpu()
        if not states.isfinite().all():
            return BadSample("non_finite", "The text encoder gave NaN or Inf.")
        if not states.half().isfinite().all():
            return BadSample("out_of_range", f"The embedding reaches {states.abs().max():.2g}, which overflows fp16.")
        return _embedding(tokens, states.half())


@torch.inference_mode()
def _run(network: Network, batch: Sequence[Tokens], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """`[N, D]` on the device, which may still be at work on it: the states of all the batch's tokens."""
    module = network.on_device()
    ids = devices.send([np.concatenate([tokens.ids for tokens in batch])], network.device)[0]
    with network.clocked():
        states: torch.Tensor = module(ids, [len(tokens.ids) for tokens in batch])
    return states.to(dtype)


def _embedding(tokens: Tokens, states: torch.Tensor) -> Embedding:
    offsets = [(start, end) for start, end in tokens.offsets.tolist()]
    return Embedding(states.numpy().copy(), tokens.truncated, offsets)
